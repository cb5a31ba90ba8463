apiVersion: 1
providers:
  - name: askwhy
    options: {path: /etc/grafana/dashboards}
