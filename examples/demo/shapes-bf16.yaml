# The checkpoint is float32, so this one falls back to the ordinary loader and says so: DtypeMismatch.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: shapes-bf16
spec:
  model:
    uri: pvc://models/toy-flux
    dtype: bfloat16
  accelerator:
    type: emulated
  offload:
    mode: layer
    components: [dit]
  serving:
    defaults: {size: 64x64, steps: 16}
