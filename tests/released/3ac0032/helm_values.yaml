global: {team: ranking}
services:
  - {name: ranker, source: /exports/ranker, token_required: true, device: gpu}
tokenSecret: shop-tokens
imagePullSecrets: [{name: pull-secret}]
build:
  revision: second
  args: [--all-versions]
  envSecret: store-keys
  volumes: [{name: exports, persistentVolumeClaim: {claimName: exports}}]
  volumeMounts: [{name: exports, mountPath: /exports}]
triton:
  image: {repository: shop/triton, tag: t1, pullPolicy: Always}
  replicas: 3
  gpus: 2
  gpuResource: nvidia.com/mig-1g.10gb
  resources:
    requests: {cpu: 5, memory: 9Gi}
    limits: {memory: 10Gi}
  sharedMemory: 3Gi
  startupSeconds: 600
  args: [--log-verbose=1]
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  autoscaling:
    enabled: true
    maxReplicas: 6
    cpuPercent: 60
    metrics: [{type: Pods, pods: {metric: {name: queued}, target: {type: AverageValue, averageValue: "4"}}}]
  maxDisrupted: 2
  podAnnotations: {owner: models}
  nodeSelector: {pool: gpu}
  tolerations: [{key: gpu, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [a]}]}]
gateway:
  image: {repository: shop/gateway, tag: g1, pullPolicy: Never}
  replicas: 4
  resources:
    requests: {cpu: 2, memory: 1Gi}
    limits: {memory: 3Gi}
  args: [--workers=2]
  service: {type: LoadBalancer, port: 443, annotations: {balancer: internal}}
  tls: {secret: shop-tls, verifyClients: true}
  rollingUpdate: {maxSurge: 2, maxUnavailable: 1}
  autoscaling: {enabled: true, maxReplicas: 12, cpuPercent: 55, metrics: []}
  maxDisrupted: 25%
  podAnnotations: {owner: edge}
  nodeSelector: {pool: cpu}
  tolerations: [{key: edge, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [b]}]}]
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {matchLabels: {name: monitoring}}}]
