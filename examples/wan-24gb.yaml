# Wan 2.2 A14B on a 24 GB card. It ships in float32, so in bfloat16 it reports DtypeMismatch.
# Validated, but never run: it needs a GPU.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: wan
spec:
  model:
    uri: hf://Wan-AI/Wan2.2-T2V-A14B-Diffusers
    dtype: bfloat16
  offload:
    mode: layer
    components: [dit, text_encoder]
  serving:
    defaults: {size: 832x480, frames: 81, fps: 16}
    limits: {maxPixels: 399360, maxFrames: 81}
    queueSize: 1
    requestTimeoutSeconds: 7200
  rollout:
    startupTimeoutSeconds: 5400
  resources:
    requests: {cpu: 4, memory: 80Gi, ephemeral-storage: 140Gi}
    limits: {memory: 80Gi}
