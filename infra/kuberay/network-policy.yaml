# Allows ingress only from the cluster's own pods: traffic is unencrypted, and the NCCL and Gloo ports are
# unauthenticated. Kubelet probes, `kubectl exec` and `kubectl port-forward` are exempt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sonant
spec:
  podSelector:
    matchLabels: {ray.io/cluster: sonant}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: sonant}
