# Refused at apply: with a cache the ranks would skip different blocks, and AllGather would hang.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: conflict
spec:
  model:
    uri: pvc://models/toy-flux
  parallel:
    dataParallelSize: 2
  cache:
    backend: first_block
  offload:
    mode: layer
    components: [dit]
    layerOptions:
      dit: {weightTransfer: allgather}
