# Three engines on one GPU behind the gateway, with Prometheus and Grafana. See docs/deployment.md.
name: paceline

x-engine: &engine
  ipc: host
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  gateway:
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: >-
      serve --listen 0.0.0.0:8080 --model model
      --backend llama=http://llama:8000 --backend vllm=http://vllm:8000 --backend sglang=http://sglang:8000
    ports: ["127.0.0.1:8080:8080"]

  llama:
    <<: *engine
    image: ${LLAMA_IMAGE:?set it to the server-cuda image of llama.cpp}
    command: -m /model.gguf --host 0.0.0.0 --port 8000 -ngl 999 -c 32768 -np 8 --metrics
    volumes: ["${GGUF:?set it to the path of a GGUF of the model}:/model.gguf:ro"]

  vllm:
    <<: *engine
    image: vllm/vllm-openai:${VLLM_TAG:-latest}
    command: >-
      ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --port 8000
      --gpu-memory-utilization 0.3 --enable-prompt-tokens-details
    volumes: ["models:/root/.cache/huggingface"]

  sglang:
    <<: *engine
    image: lmsysorg/sglang:${SGLANG_TAG:-latest}
    command: >-
      python3 -m sglang.launch_server --model-path ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      --host 0.0.0.0 --port 8000 --mem-fraction-static 0.3 --enable-metrics --enable-cache-report
    volumes: ["models:/root/.cache/huggingface"]

  prometheus:
    image: prom/prometheus
    configs: [{ source: scrape, target: /etc/prometheus/prometheus.yml }]
    volumes: ["../dashboards/prometheus/rules.yml:/etc/prometheus/rules.yml:ro"]

  grafana:
    image: grafana/grafana
    configs: [{ source: datasource, target: /etc/grafana/provisioning/datasources/prometheus.yml }]
    volumes:
      - ../dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../dashboards/grafana:/var/lib/grafana/dashboards/paceline:ro
    ports: ["127.0.0.1:3000:3000"]

configs:
  scrape:
    content: |
      global: { scrape_interval: 5s, evaluation_interval: 5s }
      rule_files: [rules.yml]
      scrape_configs:
        - { job_name: paceline, static_configs: [{ targets: ["gateway:8080"] }] }
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - { name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090" }

volumes:
  models:
