# Wan 2.2 A14B at 720p on two 48 GB GPUs of one node. Each GPU computes half of a video's tokens, and copies
# half of every block from one host copy of the weights.
# docs/what-has-run.md says how far this example has been tested.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: wan
spec:
  model:
    uri: hf://Wan-AI/Wan2.2-T2V-A14B-Diffusers
    dtype: bfloat16
  parallel: {contextParallelSize: 2}
  offload:
    mode: layer
    components: [dit, text_encoder]
    layerOptions:
      dit: {weightTransfer: allgather}
  serving:
    defaults: {size: 1280x720, frames: 81, fps: 16}
    limits: {maxPixels: 921600, maxFrames: 81}
    queueSize: 1
    requestTimeoutSeconds: 7200
  rollout:
    startupTimeoutSeconds: 5400
  resources:
    requests: {cpu: 8, memory: 90Gi, ephemeral-storage: 140Gi}
    limits: {memory: 90Gi}
