# One NVIDIA GPU for each model server.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/component=model}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: every-model}
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: server
                image: askwhy-gpu:0.1.0
                # With "auto", a pod without a working GPU would fall back to the CPU.
                env: [{name: ASKWHY_DEVICE, value: cuda}]
                resources:
                  requests: {memory: 6Gi}
                  limits: {memory: 12Gi, nvidia.com/gpu: 1}
  # CPU utilization does not measure GPU load. Without a custom metrics adapter, such as
  # prometheus-adapter, the replica count does not change.
  - target: {kind: HorizontalPodAutoscaler, labelSelector: app.kubernetes.io/component=model}
    patch: |
      - {op: replace, path: /spec/minReplicas, value: 1}
      - {op: replace, path: /spec/maxReplicas, value: 4}
      - op: replace
        path: /spec/metrics
        value:
          - type: Pods
            pods:
              metric: {name: askwhy_queued_rows}
              target: {type: AverageValue, averageValue: "256"}
