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

{{/*
A Deployment, up to its strategy.

With an autoscaler, the count is best left out. But removing it from a running Deployment resets it to 1, so one that
was installed with a count goes on stating it, as the number that the cluster has now. The annotation remembers that.
Under server-side apply that ends once the autoscaler has changed the count, and so owns it.
*/}}
{{- define "tritongate.deployment" -}}
{{- $ = first . -}}
{{- $part := get $.Values (last .) -}}
{{- $kept := 0 -}}
{{- if $part.autoscaling.enabled -}}
{{- $name := include "tritongate.name" . -}}
{{- with lookup "apps/v1" "Deployment" $.Release.Namespace $name -}}
{{- $scaler := lookup "autoscaling/v2" "HorizontalPodAutoscaler" $.Release.Namespace $name -}}
{{- $owners := dict -}}
{{- range .metadata.managedFields -}}
{{- $_ := set $owners (.subresource | default (print .manager .operation)) true -}}
{{- end -}}
{{- $stated := or (not $scaler) (dig "metadata" "annotations" "tritongate/keeps-replicas" "" .) -}}
{{- if and $stated (not (and $scaler $owners.helmApply $owners.scale)) -}}
{{- $kept = max .spec.replicas $part.replicas -}}
{{- end -}}
{{- end -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tritongate.metadata" . | nindent 2 }}
  {{- if $kept }}
  annotations: {tritongate/keeps-replicas: "true"}
  {{- end }}
spec:
  selector:
    matchLabels: {{- include "tritongate.selector" . | nindent 6 }}
  {{- if or $kept (not $part.autoscaling.enabled) }}
  replicas: {{ $kept | default $part.replicas | int }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- range $key, $value := $part.rollingUpdate }}
      {{ $key }}: {{ include "tritongate.text" $value }}
      {{- end }}
{{- end }}

{{/* The start of a pod's spec. */}}
{{- define "tritongate.pod" -}}
{{- $part := get (first .).Values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
{{- range $key := list "runtimeClassName" "serviceAccountName" }}
{{- with get $part $key }}
{{ $key }}: {{ quote . }}
{{- end }}
{{- end }}
nodeSelector: {{ include "tritongate.textMap" $part.nodeSelector }}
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

{{/* These take a value. Kubernetes wants text where people write 8080 or true, and `quote` makes 1e+06 of 1000000. */}}

{{- define "tritongate.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{- define "tritongate.textMap" -}}
{{- $texts := dict -}}
{{- range $key, $value := . -}}
{{- $_ := set $texts $key (include "tritongate.text" $value) -}}
{{- end -}}
{{ toJson $texts }}
{{- end }}

{{- define "tritongate.args" -}}
{{- $texts := list -}}
{{- range . -}}
{{- $texts = append $texts (include "tritongate.text" .) -}}
{{- end -}}
{{ toJson $texts }}
{{- end }}

{{/* Of two variables with one name, the later is kept: server-side apply refuses a list that has both. */}}
{{- define "tritongate.env" -}}
{{- $latest := dict -}}
{{- $names := list -}}
{{- range . -}}
{{- $variable := deepCopy . -}}
{{- if hasKey . "value" -}}
{{- $_ := set $variable "value" (include "tritongate.text" .value) -}}
{{- end -}}
{{- $_ := set $latest .name $variable -}}
{{- $names = append $names .name -}}
{{- end -}}
{{- $variables := list -}}
{{- range uniq $names -}}
{{- $variables = append $variables (get $latest .) -}}
{{- end -}}
{{ toJson $variables }}
{{- end }}

{{/*
The cut-over file, with every old server that an edit has taken away. It takes (list $ THE_CONFIGMAP'S_PRESENT_DATA).

A running gateway refuses such an edit until the move is proven. A new pod starts from this copy, and does the same.
*/}}
{{- define "tritongate.cutoverInForce" -}}
{{- $before := get (last .) ".cutover.yaml.in-force" | default (get (last .) "cutover.yaml") | fromYaml -}}
{{- $after := merge (dict "format" 1) (deepCopy (first .).Values.cutover) -}}
{{- $earlier := $before.services | default dict -}}
{{- $services := $after.services | default dict -}}
{{- range $name := keys $earlier $services | uniq -}}
{{- $was := get $earlier $name | default dict -}}
{{- $is := get $services $name | default dict -}}
{{- $had := and (or $was.old $before.old) (not (hasKey $was "old_version")) -}}
{{- $has := and (or $is.old $after.old) (not (hasKey $is "old_version")) -}}
{{- if and $had (not $has) -}}
{{- $services = merge (omit $services $name) (pick $earlier $name) -}}
{{- end -}}
{{- end -}}
{{- $top := and $before.old (not $after.old) | empty | ternary $after $before -}}
{{ set $top "services" $services | toYaml }}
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
{{- $secret := and .Values.tokenSecret (lookup "v1" "Secret" .Release.Namespace .Values.tokenSecret) | default dict -}}
{{- $tokenLines := dig "data" "tokens" "" $secret | b64dec | trimPrefix "\ufeff" -}}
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
{{- /* Triton's pods may outlive a service's line in the Secret, so the build itself must say that it needs a token. */ -}}
{{- $ownLine := printf `(?im)^[ \t]*["']?%s["']?[ \t]*:[ \t]` (get $keys "name" | regexQuoteMeta) -}}
{{- if and (regexMatch $ownLine $tokenLines) (not (hasKey $keys "tokenrequired")) -}}
{{- $service = set (deepCopy $service) "token_required" true -}}
{{- end -}}
{{- if and $.Values.triton.gpus (not (hasKey $keys "device")) -}}
{{- $service = set (deepCopy $service) "device" "gpu" -}}
{{- end -}}
{{- $services = append $services $service -}}
{{- end -}}
{{ toYaml (dict "format" 1 "services" $services) }}
{{- end }}
