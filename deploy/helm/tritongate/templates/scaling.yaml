{{- range $name := list "gateway" "triton" }}
{{- $self := list $ $name }}
{{- $part := get $.Values $name }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $part.maxDisrupted }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tritongate.selector" $self | nindent 6 }}
{{- if $part.autoscaling.enabled }}
{{- if or (lt (int $part.replicas) 1) (gt (int $part.replicas) (int $part.autoscaling.maxReplicas)) }}
{{- fail (printf "%s.replicas is the autoscaler's least; set it from 1 to %s.autoscaling.maxReplicas" $name $name) }}
{{- end }}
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
  {{- end }}
{{- end }}
{{- end }}
