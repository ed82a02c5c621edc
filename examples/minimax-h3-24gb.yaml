# MiniMax-H3, a modular pipeline that makes video with sound, on a 24 GB GPU.
# These two workflows share one DiT. Adding ref2va downloads and holds a second one, of 62 GiB.
# docs/what-has-run.md says how far this example has been tested.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: minimax-h3
spec:
  model:
    uri: hf://MiniMaxAI/MiniMax-H3
    workflows: [t2va, fl2va]
  offload:
    mode: auto
  serving:
    defaults: {size: 1344x768, frames: 124}
    limits: {maxPixels: 1032192, maxFrames: 124}
    queueSize: 1
    requestTimeoutSeconds: 7200
  rollout:
    startupTimeoutSeconds: 7200
  resources:
    requests: {cpu: 4, memory: 144Gi, ephemeral-storage: 140Gi}
    limits: {memory: 144Gi}
