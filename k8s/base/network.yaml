# Deny all ingress and egress of askwhy's pods, except DNS and what the other policies allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-default
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
# Clients in any namespace need the label askwhy/client: "true".
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-services
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [attribution, attack]}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {askwhy/client: "true"}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: attack}
      ports: [{port: 50051}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: askwhy}
      ports: [{port: 50051}, {port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-models
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: model}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: askwhy}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [attribution, attack]}
      ports: [{port: 50051}]
  # Weights are downloaded from the Hugging Face Hub: allow HTTPS to public addresses only.
  egress:
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: attribution}
      ports: [{port: 6379}]
---
# Scrapers in any namespace need the label askwhy/scraper: "true".
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {askwhy/scraper: "true"}
      ports: [{port: 9464}]
---
# OpenTelemetry collectors in any namespace need the label askwhy/collector: "true".
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-traces
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {askwhy/collector: "true"}
      ports: [{port: 4317}, {port: 4318}]
