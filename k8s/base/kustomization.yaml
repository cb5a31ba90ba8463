# Create the Secret "askwhy", with the keys token and redis-password, before applying: see
# docs/operations.md. No pod starts without it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: askwhy
resources:
  - namespace.yaml
  - network.yaml
  - redis.yaml
  - http.yaml
  - attribution
  - attack
  - models/distilbert
  - models/blip
configMapGenerator:
  # A request without a model name is routed to the first model that supports its context's kind.
  - name: askwhy-routes
    literals:
      - >-
        ASKWHY_UPSTREAM=distilbert=dns:///askwhy-model-distilbert:50051
        blip=dns:///askwhy-model-blip:50051
  # Options of every server. On an IPv6 cluster, set BIND=[::]. For traces, add
  # OTEL_EXPORTER_OTLP_ENDPOINT.
  - name: askwhy-options
    literals:
      - BIND=0.0.0.0
      - ASKWHY_GRACE_SECONDS=120
