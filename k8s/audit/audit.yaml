apiVersion: batch/v1
kind: Job
metadata:
  name: askwhy-audit
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # Counts exit status 3 (a server, network, device or disk failure) and kills. A new pod resumes
  # from the finished chunks.
  backoffLimit: 24
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # 1 is a failed gate and 2 is invalid input. A retry would end the same way.
      - action: FailJob
        onExitCodes: {containerName: audit, operator: In, values: [1, 2]}
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: askwhy
        app.kubernetes.io/component: audit
        askwhy/client: "true"
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # All shards run on the node that has the volume. They mostly wait for the servers.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: audit}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: audit
          image: askwhy:0.1.0
          command: [askwhy, audit]
          args:
            - $(DATA)
            - --out=$(OUT)
            - --shard=$(SHARD)/$(SHARDS)
            - --server=dns:///askwhy-attribution:50051
            - --attack-server=dns:///askwhy-attack:50051
          envFrom:
            - configMapRef: {name: askwhy-audit}
          env:
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: SHARDS, value: "4"}
            - name: ASKWHY_TOKEN
              valueFrom:
                secretKeyRef: {name: askwhy, key: token}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: audit, mountPath: /audit}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: audit
          persistentVolumeClaim: {claimName: askwhy-audit}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: askwhy-audit
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: askwhy, app.kubernetes.io/component: audit}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: askwhy}
      ports: [{port: 50051}]
