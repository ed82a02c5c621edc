# The demo's toy model, streamed block by block. `emulated` runs the offload engine on the CPU.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: shapes
spec:
  model:
    uri: pvc://models/toy-flux
  accelerator:
    type: emulated
  offload:
    mode: layer
    components: [dit, text_encoder]
    layerOptions:
      dit: {residentLayers: 2}
  serving:
    defaults: {size: 64x64, steps: 16}
