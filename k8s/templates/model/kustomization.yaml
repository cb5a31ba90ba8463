# A model server. The including kustomization generates the ConfigMap askwhy-model, which sets
# ASKWHY_MODEL. For a hub model it also sets ASKWHY_REVISION to a commit, since each pod downloads
# its own weights.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../server]
nameSuffix: -model
labels:
  - pairs: {app.kubernetes.io/component: model}
    includeSelectors: true
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args, value: [model]}
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {configMapRef: {name: askwhy-model}}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 2Gi}, limits: {memory: 4Gi}}
