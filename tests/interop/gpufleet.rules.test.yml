# Run by test_metrics.py, beside a copy of the rules. Every alert fires in one case, and none in the first.
rule_files: [gpufleet.rules.yml]
evaluation_interval: 1m
tests:
  - name: all is well, and what fails for one sync pages nobody
    interval: 1m
    input_series:
      - {series: 'up{job="gpufleet"}', values: 1x10 0 0 1x70}
      - {series: gpufleet_store_readable, values: 1x10 0 0 1x70}
      - {series: gpufleet_interval_seconds, values: 300x80}
      - {series: gpufleet_collected_timestamp_seconds, values: 0+60x80}
      - {series: gpufleet_sync_errors, values: 0x10 1x5 0x70}
      - {series: 'gpufleet_scope_stale{scope="a"}', values: 0x10 1x5 0x70}
      - {series: 'gpufleet_scope_damaged{scope="a"}', values: 0x80}
      - {series: 'gpufleet_unpublished_events{scope="a"}', values: 0x10 3x5 0x70}
      - {series: 'gpufleet_undelivered_events{scope="a", subscription="page"}', values: 0x10 3x5 0x70}
      - {series: 'gpufleet_blind_spots{scope="a"}', values: 0x80}
      - {series: 'gpufleet_uncounted_nodes{scope="a"}', values: 0x80}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[80m])', eval_time: 80m, exp_samples: []}

  - name: there are no metrics
    interval: 1m
    promql_expr_test:
      - expr: &firing count by (alertname, scope) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="GpufleetDown"}', value: 1}]

  - name: one of two instances is down
    interval: 1m
    input_series:
      - {series: 'up{job="gpufleet", instance="one"}', values: 0x10}
      - {series: 'gpufleet_store_readable{instance="two"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="GpufleetDown"}', value: 1}]}

  - name: the store is unreadable
    interval: 1m
    input_series: [{series: gpufleet_store_readable, values: 0x10}]
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="GpufleetStoreUnreadable"}', value: 1}]

  - name: the text file is no longer written
    interval: 1m
    input_series:
      - {series: gpufleet_store_readable, values: 1x30}
      - {series: gpufleet_interval_seconds, values: 300x30}
      - {series: gpufleet_collected_timestamp_seconds, values: 0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - {expr: *firing, eval_time: 22m, exp_samples: [{labels: '{alertname="GpufleetMetricsOld"}', value: 1}]}

  - name: each scope has its own trouble
    interval: 1m
    input_series:
      - {series: gpufleet_store_readable, values: 1x70}
      - {series: gpufleet_sync_errors, values: 2x70}
      - {series: 'gpufleet_scope_damaged{scope="a"}', values: 1x70}
      - {series: 'gpufleet_scope_stale{scope="b"}', values: 1x70}
      - {series: 'gpufleet_unpublished_events{scope="c"}', values: 4x70}
      - {series: 'gpufleet_undelivered_events{scope="f", subscription="page"}', values: 1x70}
      - {series: 'gpufleet_blind_spots{scope="d"}', values: 1x70}
      - {series: 'gpufleet_uncounted_nodes{scope="d"}', values: 0x70}
      - {series: 'gpufleet_blind_spots{scope="e"}', values: 0x70}
      - {series: 'gpufleet_uncounted_nodes{scope="e"}', values: 2x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="GpufleetSyncFailing"}', value: 1}
          - {labels: '{alertname="GpufleetScopeDamaged", scope="a"}', value: 1}
          - {labels: '{alertname="GpufleetScopeStale", scope="b"}', value: 1}
          - {labels: '{alertname="GpufleetEventsUnpublished", scope="c"}', value: 1}
          - {labels: '{alertname="GpufleetEventsUndelivered", scope="f"}', value: 1}
          - {labels: '{alertname="GpufleetBlind", scope="d"}', value: 1}
          - {labels: '{alertname="GpufleetBlind", scope="e"}', value: 1}
    alert_rule_test:
      - alertname: GpufleetScopeDamaged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {scope: a, severity: critical}
            exp_annotations: {summary: The store of a is damaged. Run gpufleet repair.}
