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
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.namespace }}/{{ $labels.name }} serves"
      - alert: DiffusionDeploymentFellBack
        expr: diffusion_operator_fallback_pods > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} runs in another way than asked: {{ $labels.reason }}"
      - alert: DiffusionOperatorHasNoLeader
        expr: absent(diffusion_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator is acting on DiffusionDeployments
