# An audit Job for a running deployment. First copy the dataset to the volume claim askwhy-audit.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: askwhy
resources: [audit.yaml]
configMapGenerator:
  - name: askwhy-audit
    literals:
      - ASKWHY_MODEL=distilbert
      - DATA=/audit/questions.jsonl
      - OUT=/audit/run
# The shard count is copied from the Job's completions.
replacements:
  - source: {kind: Job, fieldPath: spec.completions}
    targets:
      - select: {kind: Job}
        fieldPaths:
          - spec.parallelism
          - spec.template.spec.containers.0.env.[name=SHARDS].value
