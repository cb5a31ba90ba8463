apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: askwhy
resources: [../../base]
components: [../../components/gpu]
