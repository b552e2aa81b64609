{{- $self := list . "triton" }}
{{- $triton := .Values.triton }}
{{- $services := include "tritongate.services" . }}
{{- $env := $triton.env | default list }}
{{- if not $triton.gpus }}
{{- /* NVIDIA's images ask for every GPU of the node otherwise. */}}
{{- $env = prepend $env (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
{{- else if not (regexMatch `(?im)^[ -]*tf[ _-]?32: "?(true|yes|on|1)"?$` $services) }}
{{- /* TensorRT on the native backend has no other switch for TF32. This one holds for the whole pod. */}}
{{- $env = prepend $env (dict "name" "NVIDIA_TF32_OVERRIDE" "value" "0") }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
data:
  services.yaml: | {{- nindent 4 $services }}
---
{{ include "tritongate.deployment" $self }}
  # Long enough for every gateway to find a new pod before the next old one goes.
  minReadySeconds: 45
  progressDeadlineSeconds: {{ add $triton.startupSeconds 1800 }}
  template:
    metadata:
      labels: {{- include "tritongate.selector" $self | nindent 8 }}
      {{- $built := dict "checksum/services" (print $services .Values.build.revision | sha256sum) }}
      annotations: {{ merge $built $triton.podAnnotations | include "tritongate.textMap" }}
    spec:
      {{- include "tritongate.pod" $self | nindent 6 }}
      # The pause before SIGTERM, and up to 30 s for the requests in flight.
      terminationGracePeriodSeconds: 90
      initContainers:
        - name: build
          {{- include "tritongate.container" $self | nindent 10 }}
          command: [tritongate, build]
          args:
            - --config=/settings/services.yaml
            - --output=/models/repository
            - --target=tritongate
            {{- if not $triton.gpus }}
            - --device=cpu
            {{- end }}
            {{- range .Values.build.args }}
            - {{ include "tritongate.text" . | quote }}
            {{- end }}
          {{- with .Values.build.envSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          env: {{ concat $env (.Values.build.env | default list) | include "tritongate.env" }}
          resources: {{ include "tritongate.tritonResources" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.build.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      containers:
        - name: triton
          {{- include "tritongate.container" $self | nindent 10 }}
          args: {{ include "tritongate.args" $triton.args }}
          env: {{ include "tritongate.env" $env }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources: {{ include "tritongate.tritonResources" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: {{ div $triton.startupSeconds 5 }}
          readinessProbe: &health
            exec: {command: [python3, /opt/tritongate/triton_health.py]}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: *health
          lifecycle:
            # Gateways keep calling while the Service's name gives this pod, and DNS often caches it for 30 s.
            preStop:
              exec: {command: [sleep, "45"]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: {{ include "tritongate.name" $self }}}}
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $triton.sharedMemory }}}}
        {{- range .Values.build.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# Headless, so that its name gives every ready pod. A cluster IP would pin each gateway's connection to one.
apiVersion: v1
kind: Service
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "tritongate.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tritongate.metadata" $self | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tritongate.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tritongate.selector" (list . "gateway") | nindent 14 }}
      ports: [{port: 8001}]
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports: [{port: 8002}]
    {{- end }}
{{- end }}
