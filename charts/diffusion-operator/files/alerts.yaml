# A rule file that Prometheus can load as it is. Where a line ends with the name of one of the chart's
# monitoring.thresholds, the chart replaces the number before that name.
groups:
  - name: diffusion-operator
    rules:
      - alert: DiffusionDeploymentStalled
        expr: diffusion_operator_condition{type="Stalled"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} needs a person: {{ $labels.reason }}"
      - alert: DiffusionDeploymentUnavailable
        expr: diffusion_operator_condition{type="Available", reason="NoWorkerReady"} == 0
        for: 5m # noWorkerMinutes
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.namespace }}/{{ $labels.name }} serves"
      - alert: DiffusionDeploymentErrors
        expr:
          sum by (namespace, deployment) (rate(diffusion_worker_requests_total{code=~"5.."}[10m]))
          / sum by (namespace, deployment) (rate(diffusion_worker_requests_total[10m]))
          > 0.05 # errorRatio
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.namespace }}/{{ $labels.deployment }} fail"
      - alert: DiffusionDeploymentSaturated
        expr:
          sum by (namespace, deployment) (rate(diffusion_worker_requests_total{code="429"}[10m]))
          / sum by (namespace, deployment) (rate(diffusion_worker_requests_total[10m]))
          > 0.05 # rejectedRatio
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.namespace }}/{{ $labels.deployment }} find the queue full"
      - alert: DiffusionDeploymentQueueSlow
        expr:
          sum by (namespace, deployment) (rate(diffusion_worker_queue_wait_seconds_sum[10m]))
          / sum by (namespace, deployment) (rate(diffusion_worker_queue_wait_seconds_count[10m]))
          > 60 # queueWaitSeconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.namespace }}/{{ $labels.deployment }} wait {{ $value | humanizeDuration }} in the queue"
      - alert: DiffusionDeploymentRestarting
        # Unlike increase(), this difference is not extrapolated, so it is a true count.
        expr:
          sum by (namespace, name) (
          max_over_time(diffusion_operator_worker_restarts_total[1h])
          - min_over_time(diffusion_operator_worker_restarts_total[1h]))
          >= 2 # restartsPerHour
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.namespace }}/{{ $labels.name }} restarted {{ $value }} times in an hour"
      - alert: DiffusionDeploymentFellBack
        expr: diffusion_operator_fallback_pods > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} runs in another way than asked: {{ $labels.reason }}"
      - alert: DiffusionGatewayErrors
        expr:
          sum by (namespace, name) (rate(diffusion_gateway_requests_total{code=~"5.."}[10m]))
          / sum by (namespace, name) (rate(diffusion_gateway_requests_total[10m]))
          > 0.05 # errorRatio
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the gateway's requests for {{ $labels.namespace }}/{{ $labels.name }} fail"
      - alert: DiffusionGatewayQueueFull
        expr:
          sum by (namespace, name) (rate(diffusion_gateway_requests_total{code="429"}[10m]))
          / sum by (namespace, name) (rate(diffusion_gateway_requests_total[10m]))
          > 0.05 # rejectedRatio
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the gateway's requests for {{ $labels.namespace }}/{{ $labels.name }} find the queue full"
      - alert: DiffusionGatewayQueueSlow
        # The wait of one wake stays in the mean for ten minutes, so this needs longer than that.
        expr:
          sum by (namespace, name) (rate(diffusion_gateway_queue_wait_seconds_sum[10m]))
          / sum by (namespace, name) (rate(diffusion_gateway_queue_wait_seconds_count[10m]))
          > 60 # queueWaitSeconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.namespace }}/{{ $labels.name }} wait {{ $value | humanizeDuration }} at the gateway"
      - alert: DiffusionOperatorHasNoLeader
        expr: absent(diffusion_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator is acting on DiffusionDeployments
