# An unscheduled pod has no address, so Prometheus cannot discover it. kube-state-metrics reports
# it from the API server.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: askwhy-pod-state
  labels: &labels
    app.kubernetes.io/name: askwhy-pod-state
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: askwhy-pod-state
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kube-state-metrics
          image: registry.k8s.io/kube-state-metrics/kube-state-metrics:v2.17.0
          args:
            - --resources=pods
            - --namespaces=$(NAMESPACE)
            - --metric-allowlist=kube_pod_status_unschedulable
            - --port=8080
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: 8080}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: askwhy-pod-state
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: askwhy-pod-state
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: askwhy-prometheus}
subjects:
  - {kind: ServiceAccount, name: askwhy-pod-state}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-pod-state
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy-pod-state}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {askwhy/scraper: "true"}
      ports: [{port: 8080}]
