groups:
  - name: pollcatch
    rules:
      - alert: RuntimeBlocked
        expr: sum by (job, label, cause) (rate(pollcatch_long_poll_seconds_sum[5m])) > 0.01
        for: 10m
        annotations:
          summary: "{{ $labels.cause }} holds a worker for over 1% of the time, on {{ $labels.label }}"
      - alert: PollStuck
        expr: pollcatch_stuck_polls > 0
        for: 1m
        annotations:
          summary: "A poll on {{ $labels.instance }} does not end. The log has its stack."
