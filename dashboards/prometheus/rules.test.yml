# promtool test rules rules.test.yml
rule_files:
  - rules.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="paceline", instance="g1"}', values: "1x20" }
      - { series: 'up{job="paceline", instance="g2"}', values: "1x9 0x10" }
      - { series: 'paceline_backend_up{backend="a", instance="g1"}', values: "1x20" }
      - { series: 'paceline_backend_up{backend="a", instance="g2"}', values: "0x20" }
      - { series: 'paceline_backend_up{backend="b", instance="g1"}', values: "0x20" }
      - { series: 'paceline_backend_up{backend="idle", instance="g1"}', values: "0x20" }
      - { series: 'paceline_backend_engines{backend="idle", state="stopped", instance="g1"}', values: "1x20" }
      - { series: 'paceline_requests_total{backend="a", model="m", traffic="live", outcome="ok"}', values: "0+90x20" }
      - { series: 'paceline_requests_total{backend="a", model="m", traffic="live", outcome="timeout"}', values: "0+10x20" }
      - { series: 'paceline_requests_total{backend="b", model="m", traffic="live", outcome="cancelled"}', values: "0+10x20" }
      - { series: 'paceline_requests_total{backend="c", model="m", traffic="mirror", outcome="error"}', values: "0+10x20" }
      - { series: 'paceline_error_replies_total{status="429"}', values: "0+120x20" }
      - { series: 'paceline_log_lines_dropped_total{file="capture"}', values: "0x12 3x8" }
      - { series: 'paceline_output_tokens_total{backend="a", instance="g1"}', values: "0+600x20" }
      - { series: 'paceline_output_tokens_total{backend="a", instance="g2"}', values: "0+300x20" }
      - { series: 'paceline_time_to_first_token_seconds_bucket{backend="a", le="1"}', values: "0+60x20" }
      - { series: 'paceline_time_to_first_token_seconds_bucket{backend="a", le="+Inf"}', values: "0+60x20" }
    promql_expr_test:
      - expr: backend:paceline_output_tokens:rate5m + 0
        eval_time: 15m
        exp_samples: [{ labels: '{backend="a"}', value: 15 }]
      - expr: backend:paceline_time_to_first_token_seconds:p50_5m + backend:paceline_time_to_first_token_seconds:p99_5m
        eval_time: 15m
        exp_samples: [{ labels: '{backend="a"}', value: 1.49 }]
    alert_rule_test:
      - { alertname: PacelineGatewayDown, eval_time: 11m, exp_alerts: [] }
      - alertname: PacelineGatewayDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, job: paceline, instance: g2 }
            exp_annotations: { summary: "The gateway at g2 cannot be scraped" }
      - alertname: PacelineBackendDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, backend: b }
            exp_annotations: { summary: "No gateway can use backend b" }
      - alertname: PacelineRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, backend: a, model: m, traffic: live }
            exp_annotations: { summary: "Over 5% of requests to a fail" }
      - alertname: PacelineTurningClientsAway
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "More than one request a second gets a 429" }
      - { alertname: PacelineLosingLogLines, eval_time: 11m, exp_alerts: [] }
      - alertname: PacelineLosingLogLines
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, file: capture }
            exp_annotations: { summary: "Lines of the capture are being lost: is the disk full?" }
