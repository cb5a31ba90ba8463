# The resources of every askwhy server. The including kustomization adds a name suffix and labels.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
