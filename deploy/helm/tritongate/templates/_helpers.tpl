{{/* Most of these take (list $ PART), where PART is "gateway" or "triton". */}}

{{- define "tritongate.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "tritongate.selector" -}}
app.kubernetes.io/name: tritongate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tritongate.metadata" -}}
{{- $ = first . -}}
name: {{ include "tritongate.name" . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "tritongate.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* The start of a Deployment's spec. */}}
{{- define "tritongate.rollout" -}}
{{- $part := get (first .).Values (last .) -}}
selector:
  matchLabels: {{- include "tritongate.selector" . | nindent 4 }}
{{- if not $part.autoscaling.enabled }}
replicas: {{ $part.replicas | int }}
{{- end }}
strategy:
  type: RollingUpdate
  rollingUpdate: {{ toJson $part.rollingUpdate }}
{{- end }}

{{/* The start of a pod's spec. */}}
{{- define "tritongate.pod" -}}
{{- $part := get (first .).Values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson $part.nodeSelector }}
tolerations: {{ toJson $part.tolerations }}
affinity: {{ toJson $part.affinity }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tritongate.selector" . | nindent 8 }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The start of a container. */}}
{{- define "tritongate.container" -}}
{{- $image := (get (first .).Values (last .)).image -}}
image: {{ printf "%s:%s" $image.repository (default (first .).Chart.AppVersion $image.tag) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* These take the root. */}}

{{- define "tritongate.tritonResources" -}}
{{- $resources := deepCopy .Values.triton.resources -}}
{{- if .Values.triton.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict .Values.triton.gpuResource (int .Values.triton.gpus))) -}}
{{- end -}}
{{ toJson $resources }}
{{- end }}

{{/* The file that the build reads. Anyone who can list ConfigMaps sees it, so it may hold no token. */}}
{{- define "tritongate.services" -}}
{{- if not .Values.services -}}
{{- fail "services is empty; list at least one, as in: services: [{name: ranker, source: s3://models/ranker/}]" -}}
{{- end -}}
{{- $services := list -}}
{{- range $index, $service := .Values.services -}}
{{- /* Tritongate reads keys in any letter case, with or without separators. */ -}}
{{- $keys := dict -}}
{{- range $key, $value := $service -}}
{{- $_ := set $keys (regexReplaceAll "[\\s_-]" (lower $key) "") (lower (toString $value)) -}}
{{- end -}}
{{- if hasKey $keys "token" -}}
{{- fail (printf "services[%d] has a token, which would end up in a ConfigMap; put it in the Secret that tokenSecret names, and set token_required: true" $index) -}}
{{- end -}}
{{- if and (has (get $keys "tokenrequired") (list "true" "yes" "on" "1")) (not $.Values.tokenSecret) (not $.Values.gateway.tls.verifyClients) -}}
{{- fail (printf "services[%d] requires a token, so nobody could call it; set tokenSecret" $index) -}}
{{- end -}}
{{- if and $.Values.triton.gpus (not (hasKey $keys "device")) -}}
{{- $service = set (deepCopy $service) "device" "gpu" -}}
{{- end -}}
{{- $services = append $services $service -}}
{{- end -}}
{{ toYaml (dict "format" 1 "services" $services) }}
{{- end }}
