# The chart's values for the local cluster, where dev/images loads these.
operator:
  image: {repository: localhost/diffusion-operator, tag: dev}
worker:
  image: {repository: localhost/diffusion-worker, tag: dev}
