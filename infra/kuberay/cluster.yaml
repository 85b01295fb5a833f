# A head node that runs the pipeline, and two worker nodes with four GPUs each: set `compute.workers` to 8.
# The image disables Ray's usage statistics and cloud-metadata probes.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sonant
spec:
  rayVersion: "2.61.0"
  # KubeRay generates a token, stores it in the Secret `sonant`, and injects it into every pod.
  authOptions: {mode: token}

  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: sonant
            resources:
              limits: {cpu: "8", memory: 64Gi}
            env: &env
              - {name: HF_HOME, value: /work/huggingface}
            envFrom:
              # MLFLOW_TRACKING_URI, PREFECT_API_URL and DVC remote credentials, if any.
              - secretRef: {name: sonant-services, optional: true}
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: work, mountPath: /work}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: work, persistentVolumeClaim: {claimName: sonant}}
          - {name: shared-memory, emptyDir: {medium: Memory}}  # for Ray's object store and NCCL

  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: sonant
              resources:
                limits: {cpu: "24", memory: 128Gi, nvidia.com/gpu: "4"}
              env: *env
              securityContext: *unprivileged
              volumeMounts: *mounts
          volumes: *volumes
