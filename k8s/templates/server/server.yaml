apiVersion: apps/v1
kind: Deployment
metadata:
  name: askwhy
  labels: &labels
    app.kubernetes.io/name: askwhy
spec:
  selector:
    matchLabels: *labels
  # An old pod terminates only after its replacement has been ready for minReadySeconds, so a model
  # that fails to load never replaces a working one. Clients discover new pods when their
  # connections (60 s) and cached DNS records (30 s) expire.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  minReadySeconds: 100
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # Service links would inject ASKWHY_* environment variables, which askwhy reads as options.
      enableServiceLinks: false
      # --grace-seconds, then up to 30 s for the last batch.
      terminationGracePeriodSeconds: 160
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: server
          image: askwhy:0.1.0
          command: [askwhy, serve]
          envFrom:
            - configMapRef: {name: askwhy-options}
          env:
            - {name: ASKWHY_LISTEN, value: "$(BIND):50051"}
            - {name: ASKWHY_HEALTH, value: "$(BIND):8081"}
            - {name: ASKWHY_METRICS, value: "$(BIND):9464"}
            - name: ASKWHY_TOKEN
              valueFrom:
                secretKeyRef: {name: askwhy, key: token}
            # By default, OpenMP starts a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 9464}
          # Allows 20 minutes to download and warm up a model.
          startupProbe:
            grpc: {port: 8081}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            grpc: {port: 8081}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /models}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: models
          emptyDir: {sizeLimit: 20Gi}
---
# Headless: the name resolves to every ready pod, and askwhy's clients balance round-robin.
apiVersion: v1
kind: Service
metadata:
  name: askwhy
  labels: &labels
    app.kubernetes.io/name: askwhy
spec:
  clusterIP: None
  selector: *labels
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: askwhy
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: askwhy}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    # Model loading causes a CPU spike, and a removed pod is slow to start again.
    scaleUp: {stabilizationWindowSeconds: 120}
    scaleDown: {stabilizationWindowSeconds: 600}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: askwhy
spec:
  maxUnavailable: 1
  # An unhealthy pod must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: askwhy
