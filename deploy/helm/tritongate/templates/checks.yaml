{{- /*
Renders nothing. Refuses the values that the schema cannot: those that would leak a token, would not work, or that the
API server would refuse after half of the release had been applied.
*/}}

{{- /* A quantity such as 500m or 8Gi, as a plain number. */}}
{{- define "tritongate.quantity" -}}
{{- $units := dict "" 1 "n" 1e-9 "u" 1e-6 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 -}}
{{- $_ := merge $units (dict "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60) -}}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) -}}
{{ mulf (trimSuffix $unit (toString .) | float64) (get $units $unit) }}
{{- end }}

{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
{{- fail (printf "the release's name %q cannot begin the name of a Service; start it with a letter, and use only a-z, 0-9 and -" .Release.Name) }}
{{- end }}

{{- range $name := list "gateway" "triton" }}
{{- $part := get $.Values $name }}
{{- $resources := eq $name "triton" | ternary (include "tritongate.tritonResources" $ | fromJson) $part.resources | default dict }}
{{- range $resource, $request := $resources.requests }}
{{- $limit := get ($resources.limits | default dict) $resource | toString }}
{{- $least := include "tritongate.quantity" $request | float64 }}
{{- $most := include "tritongate.quantity" $limit | float64 }}
{{- if and $limit (lt $most $least) }}
{{- fail (printf "%s.resources.limits.%s is %s, below the request of %v; raise the limit, or lower the request" $name $resource $limit $request) }}
{{- end }}
{{- if and (contains "/" $resource) (ne $most $least) }}
{{- fail (printf "%s.resources.requests.%s needs a limit of the same size; for GPUs, set triton.gpus instead" $name $resource) }}
{{- end }}
{{- end }}

{{- $update := $part.rollingUpdate | default dict }}
{{- if regexMatch "^0+%? 0+%?$" (printf "%v %v" $update.maxSurge $update.maxUnavailable) }}
{{- fail (printf "%s.rollingUpdate has maxSurge and maxUnavailable both 0, so no pod could ever be replaced; set one of them to 1" $name) }}
{{- end }}
{{- if and $part.autoscaling.enabled (or (lt (int $part.replicas) 1) (gt (int $part.replicas) (int $part.autoscaling.maxReplicas))) }}
{{- fail (printf "%s.replicas is the autoscaler's least; set it from 1 to %s.autoscaling.maxReplicas" $name $name) }}
{{- end }}
{{- end }}

{{- $volumes := list "settings" "models" "tmp" "shm" }}
{{- range .Values.build.volumes }}
{{- if has .name $volumes }}
{{- fail (printf "build.volumes has %q, and the pod already has a volume of that name; rename it" .name) }}
{{- end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- $paths := list "/settings" "/models" "/tmp" }}
{{- range .Values.build.volumeMounts }}
{{- if not (has .name $volumes) }}
{{- fail (printf "build.volumeMounts names the volume %q; add it to build.volumes" .name) }}
{{- end }}
{{- if has (clean .mountPath) $paths }}
{{- fail (printf "build.volumeMounts has %s, where the build already has a volume; choose another path, such as /sources" .mountPath) }}
{{- end }}
{{- $paths = append $paths (clean .mountPath) }}
{{- end }}

{{- if and .Values.gateway.tls.verifyClients (not .Values.gateway.tls.secret) }}
{{- fail "gateway.tls.verifyClients needs gateway.tls.secret; set both, or neither" }}
{{- end }}
{{- range .Values.gateway.args }}
{{- if regexMatch "^--token(=|$)" (toString .) }}
{{- fail "gateway.args has a token, which anyone who can list pods would see; use tokenSecret" }}
{{- end }}
{{- end }}
{{- range $name := list "gateway" "triton" "build" }}
{{- range (get $.Values $name).env }}
{{- if and (eq .name "TRITONGATE_TOKEN") (hasKey . "value") }}
{{- fail (printf "%s.env has a token, which anyone who can list pods would see; use tokenSecret" $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* A running gateway ignores a bad cut-over file, so the mistake would only show when a pod next fails to start. */}}
{{- with $cutover := .Values.cutover }}
{{- if not (or .old (kindIs "map" .services)) }}
{{- fail "cutover.old is missing; give the old server's URL, as in https://old-host" }}
{{- end }}
{{- $sections := dict "cutover" $cutover }}
{{- range $name, $service := .services }}
{{- $_ := set $sections (print "cutover.services." $name) ($service | default dict) }}
{{- end }}
{{- range $place, $section := $sections }}
{{- if and (or (ne $place "cutover") $section.old_grpc $section.old_address) (not (or $section.old $cutover.old (hasKey $section "old_version"))) }}
{{- fail (printf "%s.old is missing; give the old server's URL" $place) }}
{{- end }}
{{- if and (or $section.old_cert $section.old_key) (not (and $section.old_cert $section.old_key $.Values.cutoverSecret)) }}
{{- fail (printf "%s needs old_cert, old_key and the value cutoverSecret together; give all three" $place) }}
{{- end }}
{{- if and (hasKey $section "old_version") (or $section.old $section.old_grpc $section.old_address $section.old_ca $section.old_cert (hasKey $section "open")) }}
{{- fail (printf "%s has old_version, which takes the place of an old server; remove one of them" $place) }}
{{- end }}
{{- if and $section.old_ca (not (hasKey ($.Values.cutoverCAs | default dict) $section.old_ca)) }}
{{- fail (printf "%s.old_ca names %q; add that file to cutoverCAs" $place $section.old_ca) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $file, $text := .Values.cutoverCAs }}
{{- if or (contains "PRIVATE KEY" $text) (not (contains "BEGIN CERTIFICATE" $text)) }}
{{- fail (printf "cutoverCAs.%s must be certificates as PEM text, with no key, since it ends up in a ConfigMap; give it with --set-file" $file) }}
{{- end }}
{{- end }}
