{{- $self := list . "gateway" }}
{{- $gateway := .Values.gateway }}
{{ include "tritongate.deployment" $self }}
  template:
    metadata:
      labels: {{- include "tritongate.selector" $self | nindent 8 }}
      annotations: {{ include "tritongate.textMap" $gateway.podAnnotations }}
    spec:
      {{- include "tritongate.pod" $self | nindent 6 }}
      # The pause before SIGTERM, and up to 30 s for the requests in flight.
      terminationGracePeriodSeconds: 60
      containers:
        - name: gateway
          {{- include "tritongate.container" $self | nindent 10 }}
          args:
            - --triton={{ include "tritongate.name" (list . "triton") }}:8001
            {{- if .Values.tokenSecret }}
            - --token-file=/secrets/tokens/tokens
            {{- end }}
            {{- if $gateway.tls.secret }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- if $gateway.tls.verifyClients }}
            - --tls-client-ca=/secrets/tls/ca.crt
            {{- end }}
            {{- if .Values.cutover }}
            - --cutover=/settings/cutover.yaml
            {{- end }}
            {{- range $gateway.args }}
            - {{ include "tritongate.text" . | quote }}
            {{- end }}
          env: {{ include "tritongate.env" $gateway.env }}
          ports:
            - {name: serve, containerPort: 8080}
            - {name: status, containerPort: 8081}
          resources: {{ toJson $gateway.resources }}
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Connections keep coming until every node has seen that the pod is leaving.
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tokenSecret }}
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
            {{- end }}
            {{- if $gateway.tls.secret }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- if .Values.cutoverSecret }}
            - {name: old, mountPath: /secrets/old, readOnly: true}
            {{- end }}
            {{- if .Values.cutover }}
            # The whole folder: the kubelet never refreshes a file that is mounted with subPath.
            - {name: settings, mountPath: /settings, readOnly: true}
            {{- end }}
      volumes:
        # In memory, because the workers' settings in it hold the tokens.
        - {name: tmp, emptyDir: {medium: Memory}}
        {{- with .Values.tokenSecret }}
        - {name: tokens, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $gateway.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.cutoverSecret }}
        - {name: old, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- if .Values.cutover }}
        - {name: settings, configMap: {name: {{ include "tritongate.name" $self }}}}
        {{- end }}
{{- if .Values.cutover }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
data:
  cutover.yaml: | {{- merge (dict "format" 1) .Values.cutover | toYaml | nindent 4 }}
  {{- $earlier := (lookup "v1" "ConfigMap" .Release.Namespace (include "tritongate.name" $self)).data | default dict }}
  {{- $inForce := include "tritongate.cutoverInForce" (list . $earlier) }}
  .cutover.yaml.in-force: | {{- nindent 4 $inForce }}
  {{- $authorities := deepCopy (.Values.cutoverCAs | default dict) }}
  {{- range $file, $text := omit $earlier "cutover.yaml" ".cutover.yaml.in-force" }}
  {{- $_ := contains $file $inForce | ternary (dict $file $text) dict | merge $authorities }}
  {{- end }}
  {{- range $file, $text := $authorities }}
  {{ $file }}: {{ toJson $text }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tritongate.metadata" $self | nindent 2 }}
  annotations: {{ include "tritongate.textMap" $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "tritongate.selector" $self | nindent 4 }}
  ports:
    - {name: serve, port: {{ int $gateway.service.port }}, targetPort: serve}
