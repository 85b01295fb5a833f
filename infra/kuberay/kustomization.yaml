# kubectl apply --kustomize infra/kuberay. See docs/services.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [volume.yaml, network-policy.yaml, cluster.yaml]
images:
  # The registry location of the image built from infra/Dockerfile.
  - {name: sonant, newName: registry.example.com/sonant, newTag: "1"}
