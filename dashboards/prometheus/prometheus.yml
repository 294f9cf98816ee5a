global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: paceline
    # If the gateway has `api_keys`:
    # authorization:
    #   credentials_file: /etc/prometheus/paceline-key
    static_configs:
      - targets: ["127.0.0.1:8080"]
