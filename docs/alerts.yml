groups:
  - name: pollcatch
    rules:
      # A series begins with its first long poll, which `rate` would leave out.
      - alert: RuntimeBlocked
        expr: >
          (
            (pollcatch_long_poll_seconds_sum unless pollcatch_long_poll_seconds_sum offset 5m) / 300
            or rate(pollcatch_long_poll_seconds_sum[5m])
          ) > 0.01
        for: 2m
        annotations:
          summary: "{{ $labels.cause }} holds a worker of {{ $labels.instance }} for over 1% of the time"
      - alert: Stuck
        expr: pollcatch_stuck_polls > 0 or pollcatch_stuck_tasks > 0
        for: 1m
        annotations:
          summary: "A poll or a task on {{ $labels.instance }} is stuck. The log has its line."
      # A runtime whose workers are all stuck cannot serve its own metrics.
      - alert: RuntimeSilent
        expr: up == 0 and on (job, instance) max_over_time(pollcatch_watched_workers[1h])
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it still runs, its recording says where it is stuck."
