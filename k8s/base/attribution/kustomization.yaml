apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../templates/server]
nameSuffix: -attribution
labels:
  - pairs: {app.kubernetes.io/component: attribution}
    includeSelectors: true
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args, value: [attribution]}
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {configMapRef: {name: askwhy-routes}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: REDIS_PASSWORD
          valueFrom: {secretKeyRef: {name: askwhy, key: redis-password}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: ASKWHY_REDIS, value: "redis://:$(REDIS_PASSWORD)@askwhy-redis:6379"}
