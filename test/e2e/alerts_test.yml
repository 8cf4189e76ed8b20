# For `promtool test rules`. Each case has healthy neighbours, and lists every alert that fires.
rule_files: [../../module/metrics/alerts.yml]
tests:
  - name: a daemon that has gone, beside another program that has
    interval: 1m
    input_series:
      - {series: 'up{job="p",instance="a"}', values: 1 1 0x10}
      - {series: 'penstock_build_info{job="p",instance="a"}', values: 1 1 stale}
      - {series: 'up{job="p",instance="b"}', values: 1x12}
      - {series: 'penstock_build_info{job="p",instance="b"}', values: 1x12}
      - {series: 'up{job="other",instance="a"}', values: 0x12}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, controller, name, store, core, id) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PenstockDown",instance="a"}', value: 1}

  - name: controllers
    interval: 1m
    input_series:
      - {series: 'penstock_controller_state{controller="a",state="running"}', values: 1x5}
      - {series: 'penstock_controller_state{controller="b",state="listening"}', values: 1x5}
      - {series: 'penstock_controller_state{controller="c",state="failed"}', values: 1x5}
      - {series: 'penstock_controller_state{controller="d",state="memory_not_shared"}', values: 1x5}
      - {series: 'penstock_controller_state{controller="e",state="disk_missing"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="PenstockControllerFailed",controller="c"}', value: 1}
          - {labels: '{alertname="PenstockControllerFailed",controller="d"}', value: 1}
          - {labels: '{alertname="PenstockDiskMissing",controller="e"}', value: 1}

  - name: disks, by the names of their volumes
    interval: 1m
    input_series:
      - {series: 'penstock_bdev_info{bdev="1",name="pool/busy"}', values: 1x40}
      - {series: 'penstock_bdev_depth{bdev="1"}', values: 32x40}
      - {series: 'penstock_bdev_errors_total{bdev="1"}', values: 7x40}
      - {series: 'penstock_bdev_requests_total{bdev="1",op="read"}', values: 0+60000x40}
      - {series: 'penstock_bdev_requests_total{bdev="1",op="write"}', values: 0x40}
      - {series: 'penstock_bdev_latency_seconds_total{bdev="1",op="read"}', values: 0+60x40}
      - {series: 'penstock_bdev_wait_seconds_total{bdev="1",cause="limit"}', values: 0x40}
      - {series: 'penstock_bdev_wait_seconds_total{bdev="1",cause="space"}', values: 9x40}

      - {series: 'penstock_bdev_info{bdev="2",name="pool/slow"}', values: 1x40}
      - {series: 'penstock_bdev_requests_total{bdev="2",op="read"}', values: 0+600x40}
      - {series: 'penstock_bdev_latency_seconds_total{bdev="2",op="read"}', values: 0+120x40}
      - {series: 'penstock_bdev_wait_seconds_total{bdev="2",cause="limit"}', values: 0x40}

      - {series: 'penstock_bdev_info{bdev="3",name="pool/limited"}', values: 1x40}
      - {series: 'penstock_bdev_requests_total{bdev="3",op="read"}', values: 0+600x40}
      - {series: 'penstock_bdev_latency_seconds_total{bdev="3",op="read"}', values: 0+120x40}
      - {series: 'penstock_bdev_wait_seconds_total{bdev="3",cause="limit"}', values: 0+119x40}

      - {series: 'penstock_bdev_info{bdev="4",name="pool/hung"}', values: 1x40}
      - {series: 'penstock_bdev_depth{bdev="4"}', values: 3x40}
      - {series: 'penstock_bdev_requests_total{bdev="4",op="read"}', values: 50x40}

      - {series: 'penstock_bdev_info{bdev="5",name="pool/failing"}', values: 1x40}
      - {series: 'penstock_bdev_errors_total{bdev="5"}', values: 0x38 1 1}

      - {series: 'penstock_bdev_info{bdev="6",name="pool/waiting"}', values: 1x40}
      - {series: 'penstock_bdev_wait_seconds_total{bdev="6",cause="space"}', values: 0x39 20}

      - {series: 'penstock_bdev_info{bdev="7",name="pool/idle"}', values: 1x40}
      - {series: 'penstock_bdev_depth{bdev="7"}', values: 0x40}
      - {series: 'penstock_bdev_requests_total{bdev="7",op="read"}', values: 50x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="PenstockDiskSlow",name="pool/slow"}', value: 1}
          - {labels: '{alertname="PenstockDiskThrottled",name="pool/limited"}', value: 1}
          - {labels: '{alertname="PenstockDiskDoesNotAnswer",name="pool/hung"}', value: 1}
          - {labels: '{alertname="PenstockDiskErrors",name="pool/failing"}', value: 1}
          - {labels: '{alertname="PenstockWritesWaitForSpace",name="pool/waiting"}', value: 1}

  - name: stores and mirrors
    interval: 1m
    input_series:
      - {series: 'penstock_store_warning_percent{store="a"}', values: 0x5}
      - {series: 'penstock_store_state{store="a",state="ok"}', values: 1x5}
      - {series: 'penstock_store_warning_percent{store="b"}', values: 80x5}
      - {series: 'penstock_store_warning_percent{store="c"}', values: 95x5}
      - {series: 'penstock_store_state{store="d",state="read_only"}', values: 1x5}
      - {series: 'penstock_mirror_state{instance="a",state="ok"}', values: 1x5}
      - {series: 'penstock_mirror_state{instance="b",state="rebuilding"}', values: 1x5}
      - {series: 'penstock_mirror_state{instance="c",state="degraded"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="PenstockStoreFilling",store="b"}', value: 1}
          - {labels: '{alertname="PenstockStoreNearlyFull",store="c"}', value: 1}
          - {labels: '{alertname="PenstockStoreRefusesWrites",store="d"}', value: 1}
          - {labels: '{alertname="PenstockMirrorDegraded",instance="c"}', value: 1}

  - name: jobs and reactors
    interval: 1m
    input_series:
      - {series: 'penstock_job_state{id="1",state="failed"}', values: 1x70}
      - {series: 'penstock_job_state{id="2",state="failed"}', values: _x60 1x10}
      - {series: 'penstock_job_state{id="3",state="cancelled"}', values: _x60 1x10}
      - {series: 'penstock_reactor_seconds_total{core="1",state="busy"}', values: 0+58x70}
      - {series: 'penstock_reactor_seconds_total{core="2",state="busy"}', values: 0+2x70}
      - {series: 'penstock_reactor_seconds_total{core="2",state="idle"}', values: 0+58x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="PenstockJobFailed",id="2"}', value: 1}
          - {labels: '{alertname="PenstockReactorSaturated",core="1"}', value: 1}
