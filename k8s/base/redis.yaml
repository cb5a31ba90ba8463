# Redis is only a cache: one replica, no persistence and no disruption budget. While it is
# unavailable, explanations are recomputed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: askwhy-redis
  labels: &labels
    app.kubernetes.io/name: askwhy
    app.kubernetes.io/component: redis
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
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2-alpine
          command: [redis-server]
          args:
            [--bind, "$(BIND)", --requirepass, "$(REDIS_PASSWORD)", --save, "",
             --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
          env:
            - name: BIND
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: askwhy, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          startupProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            tcpSocket: {port: 6379}
          livenessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 100m, memory: 320Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: askwhy-redis
  labels: &labels
    app.kubernetes.io/name: askwhy
    app.kubernetes.io/component: redis
spec:
  selector: *labels
  ports:
    - {name: redis, port: 6379, targetPort: redis}
