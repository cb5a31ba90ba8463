# A Prometheus with the alert rules, and a Grafana with the dashboard.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [prometheus.yaml, pod-state.yaml, grafana.yaml]
configMapGenerator:
  - name: askwhy-prometheus
    files: [prometheus.yml=scrape.yaml, alerts.yaml]
  - name: askwhy-grafana
    files: [dashboard.json, dashboards.yaml, datasources.yaml]
