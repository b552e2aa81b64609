# Prometheus rules. List this file under `rule_files`, or make it the `spec` of a PrometheusRule.
# They work under any job name, and keep `job` to tell one set of gateways from another.
groups:
  - name: tritongate
    rules:
      - record: tritongate:requests_in_flight:avg1m
        # The seconds that requests took in each second, which is how many were in hand on average. It grows with the
        # load, and steeply once requests queue. The chart scales Triton's GPU pods on it.
        expr: >-
          sum by (job, namespace, app_kubernetes_io_instance) (rate(tritongate_request_seconds_sum{service!=""}[1m]))

      - alert: TritongateDown
        # Any target that was a gateway within the last day.
        expr: up == 0 and on (job, instance) max_over_time(tritongate_ready[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} cannot be scraped"

      - alert: TritongateNotReady
        expr: min by (job) (tritongate_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Triton is away, still loading, or has no service"

      - alert: TritongateServiceNotReady
        expr: min by (job, service) (tritongate_service_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} cannot answer; the log of its build or of Triton has the cause"

      - alert: TritongateErrors
        # Only the statuses that are not the caller's fault: deadline, overload, failure, not ready.
        expr: >-
          sum by (job, service) (rate(tritongate_requests_total{status=~"408|450|500|503"}[5m]))
          / sum by (job, service) (rate(tritongate_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ or $labels.service "unknown or unready services" }} fail'

      - alert: TritongateQueueing
        expr: histogram_quantile(0.9, sum by (job, service, le) (rate(tritongate_queue_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 100 ms for {{ $labels.service }}; add instances or replicas"

      - alert: TritongateModelRestarted
        expr: sum by (job, service) (increase(tritongate_model_restarts_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A process of {{ $labels.service }} died or hung"

      - alert: TritongateModelDied
        # The gateway sees this on any Triton. The second half is for a death before the series' first scrape.
        expr: >-
          sum by (job, service) (increase(tritongate_crashed_calls_total[15m]) > 0
          or (tritongate_crashed_calls_total > 0 unless tritongate_crashed_calls_total offset 15m))
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.service }} lost its model's process; Triton's log has the cause"

      - alert: TritongateTritonRestarted
        # The second half is for the chart, whose probe restarts Triton after a model's death. It needs kube-state-metrics.
        expr: >-
          sum by (job) (increase(tritongate_triton_restarts_total[15m])
          or (increase(kube_pod_container_status_restarts_total{container="triton"}[15m]) and on (namespace) tritongate_ready))
          > 0
        labels: {severity: warning}
        annotations:
          summary: "Triton failed, and was started again"

      - alert: TritongateUpdateFailed
        # The second half is for a service that failed before its first scrape, and so shows no increase.
        expr: >-
          sum by (job, service) (increase(tritongate_failed_updates_total[15m]) > 0
          or (tritongate_failed_updates_total > 0 unless tritongate_failed_updates_total offset 15m))
        labels: {severity: warning}
        annotations:
          summary: 'An update of {{ or $labels.service "the settings or the repository" }} failed; the log has the cause'

      - alert: TritongateVersionHeld
        expr: max by (job, service, version) (tritongate_held_version) > 0
        labels: {severity: warning}
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.service }} is held; `tritongate status` or the build's output says why"

      - alert: TritongateAnswersDiffer
        # In a canary between versions, the answers are meant to differ.
        expr: >-
          sum by (job, service) (increase(tritongate_compared_total{result="different"}[15m])) > 0
          unless on (job, service) last_over_time(tritongate_cutover_old_version[20m])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} answers differently from the old server; `tritongate status` names the output"

      - alert: TritongateCutoverErrors
        # What callers get, so it also shows an old server that is down. It includes the callers' own mistakes.
        expr: >-
          sum by (job, service, side) (rate(tritongate_cutover_requests_total{result="error"}[5m]))
          / sum by (job, service, side) (rate(tritongate_cutover_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the {{ $labels.side }} side's replies for
            {{ or $labels.service "unlisted services" }} are errors

      - alert: TritongateFallingBack
        expr: sum by (job, service) (rate(tritongate_fallbacks_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} keeps failing here, and the old server answers in its place"
