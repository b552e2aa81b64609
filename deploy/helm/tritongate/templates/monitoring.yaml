{{- if .Values.podMonitor.enabled }}
{{- $parts := dict "gateway" "status" }}
{{- if or .Values.networkPolicy.metricsFrom (not .Values.networkPolicy.enabled) }}
{{- $_ := set $parts "triton" "metrics" }}
{{- end }}
{{- range $name, $port := $parts }}
{{- $self := list $ $name }}
{{- $metadata := include "tritongate.metadata" $self | fromYaml }}
{{- $_ := merge $metadata.labels (include "tritongate.textMap" $.Values.podMonitor.labels | fromJson) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tritongate.selector" $self | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - {port: {{ $port }}, path: /metrics, interval: {{ $.Values.podMonitor.interval }}}
{{- end }}
{{- end }}
