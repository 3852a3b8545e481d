# Alerts on gpufleet's own health. They assume a scrape job named gpufleet, or the textfile collector.
groups:
  - name: gpufleet
    rules:
      - alert: GpufleetDown
        expr: up{job="gpufleet"} == 0 or absent(gpufleet_store_readable)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpufleet gives no metrics, so it may be telling nobody about the fleet.
      - alert: GpufleetMetricsOld
        expr: time() - gpufleet_collected_timestamp_seconds > 3 * gpufleet_interval_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpufleet's metrics file is no longer being written.
      - alert: GpufleetStoreUnreadable
        expr: gpufleet_store_readable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpufleet cannot read its store. Its log says why.
      - alert: GpufleetScopeDamaged
        expr: gpufleet_scope_damaged == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The store of {{ $labels.scope }} is damaged. Run gpufleet repair.
      - alert: GpufleetScopeStale
        expr: gpufleet_scope_stale == 1
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: The records of {{ $labels.scope }} are stale. gpufleet status says why.
      - alert: GpufleetEventsUnpublished
        expr: gpufleet_unpublished_events > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Events of {{ $labels.scope }} are not reaching the bus.
      - alert: GpufleetEventsUndelivered
        expr: gpufleet_undelivered_events > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Events of {{ $labels.scope }} are not reaching the subscription {{ $labels.subscription }}.
      - alert: GpufleetSyncFailing
        expr: gpufleet_sync_errors > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: gpufleet's syncs report errors. Its log has them.
      - alert: GpufleetBlind
        expr: gpufleet_blind_spots + gpufleet_uncounted_nodes > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: gpufleet cannot see or count part of {{ $labels.scope }}. gpufleet status says what.
