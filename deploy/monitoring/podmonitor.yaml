# Has the Prometheus Operator scrape the gateways in the namespace that this is applied to. The chart writes its own
# with podMonitor.enabled. Without the chart, give your pods these labels, and name their --status-port `status`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tritongate-gateway
  # Add the labels that your Prometheus selects PodMonitors by.
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tritongate
      app.kubernetes.io/component: gateway
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - {port: status, path: /metrics, interval: 15s}
