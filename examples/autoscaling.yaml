# Scales the workers with KEDA, from zero, on the gateway's requests. It needs the chart's gateway, and a
# Prometheus that uses the chart's PodMonitors. The resource's own `autoscaling` does the same without either
# KEDA or Prometheus. docs/what-has-run.md says how far this example has been tested.
apiVersion: offload.diffusion.dev/v1alpha1
kind: DiffusionDeployment
metadata:
  name: sdxl
spec: # `replicas` is left out, so that applying this file again does not reset KEDA's count.
  model:
    uri: hf://stabilityai/stable-diffusion-xl-base-1.0
    variant: fp16
  offload:
    mode: auto
  gateway:
    expose: true
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sdxl
spec:
  scaleTargetRef: {apiVersion: offload.diffusion.dev/v1alpha1, kind: DiffusionDeployment, name: sdxl}
  minReplicaCount: 0
  maxReplicaCount: 8
  cooldownPeriod: 900
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 900} # A new worker takes minutes to start.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Without the gateway, use diffusion_worker_queue_depth and a minReplicaCount of 1.
        query: >-
          sum(max_over_time(diffusion_gateway_queue_depth{namespace="default", name="sdxl"}[1m]))
          + sum(max_over_time(diffusion_gateway_running_requests{namespace="default", name="sdxl"}[1m]))
        threshold: "2" # Waiting and running requests for each worker.
