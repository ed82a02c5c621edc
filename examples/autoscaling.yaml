# Scales on queue depth, through /scale. It needs KEDA, and a Prometheus that uses the chart's PodMonitor.
# The DiffusionDeployment is validated. The ScaledObject has never been run.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: sdxl
spec: # No replicas: applying this file again must not undo the scaler's count.
  model:
    uri: hf://stabilityai/stable-diffusion-xl-base-1.0
    variant: fp16
  offload:
    mode: module
    components: [dit, text_encoder]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sdxl
spec:
  scaleTargetRef: {apiVersion: offload.diffusion.dev/v1alpha1, kind: DiffusionDeployment, name: sdxl}
  minReplicaCount: 1 # The queue is in the workers, so with none there is nothing to measure.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 900} # A worker takes minutes to come back.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(diffusion_worker_queue_depth{namespace="default", deployment="sdxl"}[1m]))
        threshold: "2" # Waiting requests a worker.
