# Not part of the kustomization, so that deleting the Job's resources keeps the data and results.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: askwhy-audit
  namespace: askwhy
spec:
  # Kubernetes applies fsGroup to a ReadWriteOnce volume, but by default not to a ReadWriteMany one,
  # which would stay writable only by root. Any number of pods on one node can mount it.
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
