apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../templates/server]
nameSuffix: -attack
labels:
  - pairs: {app.kubernetes.io/component: attack}
    includeSelectors: true
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args
        value: [attack, "--attribution=dns:///askwhy-attribution:50051"]
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {configMapRef: {name: askwhy-routes}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: ASKWHY_HTTP, value: "$(BIND):8080"}
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: http, containerPort: 8080}
      # HTTP clients do not retry. Keep serving until the Service stops routing to this pod.
      - op: add
        path: /spec/template/spec/containers/0/lifecycle
        value: {preStop: {sleep: {seconds: 5}}}
