# The HTTP API and the web page. The attack service serves them, since it reaches the other two.
apiVersion: v1
kind: Service
metadata:
  name: askwhy-http
  labels: &labels
    app.kubernetes.io/name: askwhy
    app.kubernetes.io/component: attack
spec:
  selector: *labels
  ports:
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-http
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: attack}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {askwhy/client: "true"}
      ports: [{port: 8080}]
