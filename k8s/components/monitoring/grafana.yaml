apiVersion: apps/v1
kind: Deployment
metadata:
  name: askwhy-grafana
  labels: &labels
    app.kubernetes.io/name: askwhy-grafana
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 472
        runAsGroup: 472
        fsGroup: 472
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: grafana
          image: grafana/grafana:11.6.0
          # Anonymous read-only access, intended only for `kubectl port-forward`.
          env:
            - {name: GF_SERVER_HTTP_ADDR, value: 127.0.0.1}
            - {name: GF_AUTH_ANONYMOUS_ENABLED, value: "true"}
            - {name: GF_AUTH_DISABLE_LOGIN_FORM, value: "true"}
            - {name: GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION, value: "true"}
            - name: GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH
              value: /etc/grafana/dashboards/dashboard.json
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/grafana}
            - {name: tmp, mountPath: /tmp}
            - name: config
              mountPath: /etc/grafana/dashboards/dashboard.json
              subPath: dashboard.json
            - name: config
              mountPath: /etc/grafana/provisioning/dashboards/askwhy.yaml
              subPath: dashboards.yaml
            - name: config
              mountPath: /etc/grafana/provisioning/datasources/askwhy.yaml
              subPath: datasources.yaml
      volumes:
        - name: config
          configMap: {name: askwhy-grafana}
        - name: data
          emptyDir: {sizeLimit: 1Gi}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
