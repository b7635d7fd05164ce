# KNOWSTEER_API_KEY=... GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up
# On a GPU, add: -f deploy/compose.gpu.yaml
services:
  knowsteer:
    build: {context: .., dockerfile: deploy/cpu.Dockerfile}
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
    environment:
      KNOWSTEER_API_KEY: ${KNOWSTEER_API_KEY:?Choose an API key}
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/home/knowsteer/.cache"]
    cap_drop: [ALL]
    stop_grace_period: 130s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Choose a password for Grafana}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/knowsteer.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/knowsteer.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/knowsteer.json:ro
    restart: unless-stopped

volumes:
  cache:
  prometheus:
