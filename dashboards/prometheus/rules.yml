groups:
  - name: paceline-recording
    rules:
      - record: backend:paceline_time_to_first_token_seconds:p50_5m
        expr: histogram_quantile(0.5, sum by (le, backend, model, traffic) (rate(paceline_time_to_first_token_seconds_bucket[5m])))
      - record: backend:paceline_time_to_first_token_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (le, backend, model, traffic) (rate(paceline_time_to_first_token_seconds_bucket[5m])))
      - record: backend:paceline_output_tokens:rate5m
        expr: sum by (backend, model, traffic) (rate(paceline_output_tokens_total[5m]))
      # A client that hangs up is no fault of the backend's.
      - record: backend:paceline_requests_failed:ratio_rate5m
        expr: |
          sum by (backend, model, traffic) (rate(paceline_requests_total{outcome=~"error|truncated|timeout"}[5m]))
          / sum by (backend, model, traffic) (rate(paceline_requests_total[5m]))

  - name: paceline-alerts
    rules:
      - alert: PacelineGatewayDown
        expr: up{job="paceline"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The gateway at {{ $labels.instance }} cannot be scraped" }
      - alert: PacelineBackendDown
        expr: >-
          max by (backend) (paceline_backend_up) == 0
          unless max by (backend) (paceline_backend_engines{state=~"stopped|starting"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "No gateway can use backend {{ $labels.backend }}" }
      - alert: PacelineRequestsFailing
        expr: backend:paceline_requests_failed:ratio_rate5m{traffic="live"} > 0.05
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Over 5% of requests to {{ $labels.backend }} fail" }
      - alert: PacelineTurningClientsAway
        expr: sum(rate(paceline_error_replies_total{status="429"}[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "More than one request a second gets a 429" }
      - alert: PacelineLosingLogLines
        expr: sum by (file) (increase(paceline_log_lines_dropped_total[10m])) > 0
        labels: { severity: warning }
        annotations: { summary: "Lines of the {{ $labels.file }} are being lost: is the disk full?" }
