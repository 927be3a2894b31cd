rule_files: [../../../docs/alerts.yml]
tests:
  - name: a series' first polls count, and replicas are not summed
    interval: 1m
    input_series:
      - { series: 'pollcatch_long_poll_seconds_sum{job="shop",instance="a",cause="f"}', values: "_x10 9x10" }
      - { series: 'pollcatch_long_poll_seconds_sum{job="shop",instance="b",cause="g"}', values: "0+0.4x20" }
      - { series: 'pollcatch_long_poll_seconds_sum{job="shop",instance="c",cause="g"}', values: "0+0.4x20" }
    alert_rule_test:
      - eval_time: 13m
        alertname: RuntimeBlocked
        exp_alerts:
          - exp_labels: { job: shop, instance: a, cause: f }
            exp_annotations: { summary: "f holds a worker of a for over 1% of the time" }
  - name: a hang is told whether or not the metrics are still served
    interval: 1m
    input_series:
      - { series: 'pollcatch_watched_workers{job="shop",instance="a"}', values: "2x3" }
      - { series: 'up{job="shop",instance="a"}', values: "1x3 0x20" }
      - { series: 'up{job="other",instance="z"}', values: "0x20" }
      - { series: 'pollcatch_stuck_tasks{job="shop",instance="b"}', values: "3x20" }
    alert_rule_test:
      - eval_time: 15m
        alertname: RuntimeSilent
        exp_alerts:
          - exp_labels: { job: shop, instance: a }
            exp_annotations: { summary: "a does not answer. If it still runs, its recording says where it is stuck." }
      - eval_time: 15m
        alertname: Stuck
        exp_alerts:
          - exp_labels: { job: shop, instance: b }
            exp_annotations: { summary: "A poll or a task on b is stuck. The log has its line." }
