# Prometheus's alerting rules for Penstock. doc/guide.md says what to do about each.
groups:
  - name: penstock
    rules:
      - alert: PenstockDown
        expr: up == 0 and on (job, instance) max_over_time(penstock_build_info[1d])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Penstock does not answer on {{ $labels.instance }}, so its guests may be stalled."

      - alert: PenstockControllerFailed
        expr: penstock_controller_state{state=~"failed|memory_not_shared"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Controller {{ $labels.controller }} serves nothing: {{ $labels.state }}."

      - alert: PenstockDiskMissing
        expr: penstock_controller_state{state="disk_missing"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A disk of controller {{ $labels.controller }} has gone."

      - alert: PenstockDiskErrors
        expr: >-
          (increase(penstock_bdev_errors_total[5m]) > 0)
          * on (job, instance, bdev) group_left (name) penstock_bdev_info
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ $labels.name }} have failed."

      - alert: PenstockDiskDoesNotAnswer
        expr: >-
          penstock_bdev_info
          and on (job, instance, bdev) min_over_time(penstock_bdev_depth[2m]) > 0
          unless on (job, instance, bdev) rate(penstock_bdev_requests_total[2m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} has requests, and completes none."

      # Time in a rate limit is not the disk's.
      - alert: PenstockDiskSlow
        expr: >-
          penstock_bdev_info
          and on (job, instance, bdev) (
            sum without (op) (rate(penstock_bdev_latency_seconds_total[5m]))
            - sum without (cause) (rate(penstock_bdev_wait_seconds_total{cause="limit"}[5m]))
          ) / (sum without (op) (rate(penstock_bdev_requests_total[5m])) > 0) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.name }} take more than 100 ms on average."

      - alert: PenstockDiskThrottled
        expr: >-
          penstock_bdev_info
          and on (job, instance, bdev) rate(penstock_bdev_wait_seconds_total{cause="limit"}[5m]) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} has been held to its rate limit for half an hour."

      - alert: PenstockWritesWaitForSpace
        expr: >-
          penstock_bdev_info
          and on (job, instance, bdev) rate(penstock_bdev_wait_seconds_total{cause="space"}[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Writes to {{ $labels.name }} wait for space, and will fail unless they get it."

      - alert: PenstockStoreFilling
        expr: penstock_store_warning_percent == 80
        labels: {severity: warning}
        annotations:
          summary: "Store {{ $labels.store }} is 80% full."

      - alert: PenstockStoreNearlyFull
        expr: penstock_store_warning_percent == 95
        labels: {severity: critical}
        annotations:
          summary: "Store {{ $labels.store }} is 95% full."

      - alert: PenstockStoreRefusesWrites
        expr: penstock_store_state{state!="ok"}
        labels: {severity: critical}
        annotations:
          summary: "Store {{ $labels.store }} does not take every write: {{ $labels.state }}."

      - alert: PenstockMirrorDegraded
        expr: penstock_mirror_state{state=~"degraded|failed"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Mirror {{ $labels.bdev }} lacks a copy: {{ $labels.state }}."

      # A job stays listed after its end, so this lasts for an hour.
      - alert: PenstockJobFailed
        expr: penstock_job_state{state="failed"} unless penstock_job_state{state="failed"} offset 1h
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.id }} ({{ $labels.kind }}) has failed; bdev_get_jobs says why."

      - alert: PenstockReactorSaturated
        expr: rate(penstock_reactor_seconds_total{state="busy"}[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The reactor on core {{ $labels.core }} is busy all the time."
