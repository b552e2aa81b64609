{{- range $name := list "gateway" "triton" }}
{{- $self := list $ $name }}
{{- $part := get $.Values $name }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: {{ include "tritongate.text" $part.maxDisrupted }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tritongate.selector" $self | nindent 6 }}
{{- if $part.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "tritongate.name" $self }}}
  minReplicas: {{ int $part.replicas }}
  maxReplicas: {{ int $part.autoscaling.maxReplicas }}
  {{- if $part.autoscaling.metrics }}
  metrics: {{ toJson $part.autoscaling.metrics }}
  {{- else }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $part.autoscaling.cpuPercent }}}
    {{- /* A busy GPU takes little CPU. Triton's own pending count stays 0, since requests wait in the gateway. */}}
    {{- if and $part.gpus $part.autoscaling.requestsInFlight }}
    - type: External
      external:
        metric:
          name: tritongate:requests_in_flight:avg1m
          selector: {matchLabels: {app_kubernetes_io_instance: {{ quote $.Release.Name }}}}
        target: {type: AverageValue, averageValue: {{ int $part.autoscaling.requestsInFlight | quote }}}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
