{{- $self := list . "gateway" }}
{{- $gateway := .Values.gateway }}
{{- if and $gateway.tls.verifyClients (not $gateway.tls.secret) }}
{{- fail "gateway.tls.verifyClients needs gateway.tls.secret; set both, or neither" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
spec:
  {{- include "tritongate.rollout" $self | nindent 2 }}
  template:
    metadata:
      labels: {{- include "tritongate.selector" $self | nindent 8 }}
      annotations: {{ toJson $gateway.podAnnotations }}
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
            {{- range $gateway.args }}
            {{- if regexMatch "^--token(=|$)" (toString .) }}
            {{- fail "gateway.args has a token, which anyone who can list pods would see; use tokenSecret" }}
            {{- end }}
            - {{ quote . }}
            {{- end }}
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
      volumes:
        # In memory, because the workers' settings in it hold the tokens.
        - {name: tmp, emptyDir: {medium: Memory}}
        {{- with .Values.tokenSecret }}
        - {name: tokens, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $gateway.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tritongate.metadata" $self | nindent 2 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "tritongate.selector" $self | nindent 4 }}
  ports:
    - {name: serve, port: {{ int $gateway.service.port }}, targetPort: serve}
