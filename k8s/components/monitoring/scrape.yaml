global:
  scrape_interval: 30s
  evaluation_interval: 1m
rule_files: [alerts.yaml]
# To receive notifications, configure an Alertmanager:
# alerting: {alertmanagers: [{static_configs: [{targets: ["alertmanager.monitoring:9093"]}]}]}
scrape_configs:
  - job_name: askwhy
    # Discover pods rather than Services, so that unready pods are scraped too.
    kubernetes_sd_configs:
      - role: pod
        namespaces: {own_namespace: true}
        selectors: [{role: pod, label: app.kubernetes.io/name=askwhy}]
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics
      - action: drop
        source_labels: [__meta_kubernetes_pod_phase]
        regex: Succeeded|Failed
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
      # The service label is attribution, attack or model-NAME.
      - source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_component
          - __meta_kubernetes_pod_label_askwhy_model
        separator: "-"
        regex: (.*?)-?
        target_label: service
  - job_name: askwhy-pod-state
    kubernetes_sd_configs:
      - role: pod
        namespaces: {own_namespace: true}
        selectors: [{role: pod, label: app.kubernetes.io/name=askwhy-pod-state}]
