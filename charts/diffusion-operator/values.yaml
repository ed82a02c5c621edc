# No image is published: build both targets of the Dockerfile and name them here.
# An empty tag means the chart's appVersion.
operator:
  image: {repository: diffusion-operator, tag: "", pullPolicy: IfNotPresent}
  # One holds the Lease and works. The others stand by.
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

worker:
  # For resources that name no image. A change reaches one serving resource at a time.
  image: {repository: diffusion-worker, tag: ""}

# Watch only these, with a Role in each. Empty: the whole cluster.
namespaces: []

crd:
  install: true
  # Leave the CRD, and so every DiffusionDeployment, in place on `helm uninstall`.
  keep: true

rbac:
  # Add DiffusionDeployments to the built-in view, edit and admin roles.
  aggregate: true

networkPolicy:
  # Admit to the operator's pods only scrapes of their metrics, from these peers (empty: from anywhere).
  enabled: false
  metricsFrom: []

monitoring:
  # The first two need the Prometheus Operator's CRDs. The dashboard is a ConfigMap for Grafana's sidecar.
  podMonitor: false
  alerts: false
  dashboard: false
  # Labels by which your Prometheus selects its monitors and rules.
  labels: {}
