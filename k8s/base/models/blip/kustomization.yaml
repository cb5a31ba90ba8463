resources: [../../../templates/model]
nameSuffix: -blip
labels: [{pairs: {askwhy/model: blip}, includeSelectors: true}]
configMapGenerator:
  - name: askwhy-model
    literals:
      - ASKWHY_MODEL=Salesforce/blip-vqa-base
      - ASKWHY_REVISION=787b3d35d57e49572baabd22884b3d5a05acf072
patches:
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 4Gi}, limits: {memory: 8Gi}}
