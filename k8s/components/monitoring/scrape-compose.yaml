# Prometheus's configuration under compose.yaml. A cluster uses scrape.yaml.
global:
  scrape_interval: 30s
  evaluation_interval: 1m
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: askwhy
    static_configs:
      - targets: ["askwhy:9464"]
        labels: {service: all}
