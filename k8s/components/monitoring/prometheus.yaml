apiVersion: apps/v1
kind: Deployment
metadata:
  name: askwhy-prometheus
  labels: &labels
    app.kubernetes.io/name: askwhy-prometheus
spec:
  selector:
    matchLabels: *labels
  strategy: {type: Recreate}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: askwhy-prometheus
        askwhy/scraper: "true"
    spec:
      serviceAccountName: askwhy-prometheus
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prometheus
          image: prom/prometheus:v2.53.4
          command: [prometheus]
          args:
            - --config.file=/etc/prometheus/prometheus.yml
            - --storage.tsdb.path=/prometheus
            # The reliance alert queries a 7-day range.
            - --storage.tsdb.retention.time=15d
            - --storage.tsdb.retention.size=4GB
            - --web.listen-address=$(BIND):9090
          envFrom:
            - configMapRef: {name: askwhy-options}
          ports:
            - {name: http, containerPort: 9090}
          readinessProbe:
            httpGet: {port: 9090, path: /-/ready}
          livenessProbe:
            httpGet: {port: 9090, path: /-/healthy}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus}
            - {name: data, mountPath: /prometheus}
      volumes:
        - name: config
          configMap: {name: askwhy-prometheus}
        - name: data
          persistentVolumeClaim: {claimName: askwhy-prometheus}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: askwhy-prometheus
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: askwhy-prometheus
spec:
  selector: {app.kubernetes.io/name: askwhy-prometheus}
  ports:
    - {name: http, port: 9090, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: askwhy-prometheus
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: askwhy-prometheus
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: askwhy-prometheus
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: askwhy-prometheus}
subjects:
  - {kind: ServiceAccount, name: askwhy-prometheus}
---
# Egress is unrestricted, because the API server and Alertmanager addresses depend on the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-prometheus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy-prometheus}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: askwhy-grafana}
      ports: [{port: 9090}]
