# The `services` of Tritongate's YAML (docs/reference/sources.md), without tokens. A source is a URL, or a path in build.volumeMounts.
services: []
#  - name: ranker
#    source: oss://models/ranker/
#    oss_endpoint: oss-cn-hangzhou.aliyuncs.com

# A Secret whose key `tokens` has one token a line: TOKEN for every service, or NAME: TOKEN for one.
tokenSecret: ""

# The cut-over file (docs/guides/cutover.md). The gateways pick up an edit without a restart, once the kubelet has
# refreshed their copy, which by default can take a minute or two. Only setting or emptying it replaces their pods.
cutover: {}
#  old: https://old-host
#  old_ca: old.pem
#  services:
#    ranker: {new_percent: 5, compare_percent: 10}
# The certificates that `old_ca` names, as PEM text by file name: --set-file 'cutoverCAs.old\.pem=ca.pem'
cutoverCAs: {}
# A TLS Secret with a client certificate for the old server. Name it as `old_cert: /secrets/old/tls.crt` and
# `old_key: /secrets/old/tls.key`.
cutoverSecret: ""

# For the Prometheus Operator. It covers Triton's pods too if networkPolicy lets their metrics be read.
podMonitor:
  enabled: false
  interval: 15s
  # Those that your Prometheus selects PodMonitors by, such as {release: prometheus}.
  labels: {}

imagePullSecrets: []

# The init step of each Triton pod. It runs in Triton's image, with Triton's resources.
build:
  # Change it to build again, when only the files behind a source have changed.
  revision: ""
  # More options of `tritongate build`.
  args: []
  # Variables for the build alone, after triton.env.
  env: []
  # A Secret of environment variables, such as OSS_ACCESS_KEY_ID.
  envSecret: ""
  volumes: []
  volumeMounts: []

triton:
  image: {repository: tritongate-triton, tag: "", pullPolicy: IfNotPresent}
  replicas: 1
  # Per pod. With 0, every model runs on the CPU. With more, a service runs on the GPUs unless it says `device: cpu`.
  gpus: 0
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  # Tensors pass through /dev/shm. What is used of it counts towards the memory limit.
  sharedMemory: 2Gi
  # The longest that loading and warming the models may take.
  startupSeconds: 1800
  # More options of `tritonserver`.
  args: []
  # As a container's `env`, for Triton and the build: [{name: NAME, value: TEXT}], or with valueFrom.
  env: []
  # Such as nvidia, where NVIDIA's container runtime is not the nodes' default.
  runtimeClassName: ""
  # An existing account, such as one that the cloud lets read the models' bucket.
  serviceAccountName: ""
  # An update starts a new pod before it stops an old one. With no GPU to spare, use 0 and 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # From `replicas` up to `maxReplicas`. With GPUs, a pod is also added for every `requestsInFlight` requests that the
  # gateways hold, which needs a metrics adapter (docs/guides/deployment.md); 0 turns that off.
  # `metrics`, as in a HorizontalPodAutoscaler, overrides both `cpuPercent` and `requestsInFlight`.
  autoscaling: {enabled: false, maxReplicas: 4, cpuPercent: 70, requestsInFlight: 16, metrics: []}
  # How many pods a node's drain may take at once.
  maxDisrupted: 1
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

gateway:
  image: {repository: tritongate-gateway, tag: "", pullPolicy: IfNotPresent}
  replicas: 2
  resources:
    requests: {cpu: 1, memory: 512Mi}
    # The most that one worker can use with the default options (docs/reference/limits.md).
    limits: {memory: 7Gi}
  # More options of `tritongate serve`.
  args: []
  env: []
  runtimeClassName: ""
  serviceAccountName: ""
  service: {type: ClusterIP, port: 8080, annotations: {}}
  # A Secret of type kubernetes.io/tls. With verifyClients, its `ca.crt` signs the clients' certificates.
  tls: {secret: "", verifyClients: false}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling: {enabled: false, maxReplicas: 8, cpuPercent: 70, metrics: []}
  maxDisrupted: 1
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Triton checks no token, so only this release's gateway may reach it.
networkPolicy:
  enabled: true
  # Who may read Triton's metrics on port 8002, as a NetworkPolicy's `from`.
  metricsFrom: []
