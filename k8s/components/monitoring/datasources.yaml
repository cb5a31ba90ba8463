apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://askwhy-prometheus:9090
    isDefault: true
    jsonData: {timeInterval: 30s}
