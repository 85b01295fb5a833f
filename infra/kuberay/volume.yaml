# Projects, their data and hub models. Mounted on every node at /work.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sonant
spec:
  accessModes: [ReadWriteMany]
  storageClassName: shared  # must support ReadWriteMany and file locks
  resources:
    requests: {storage: 1Ti}
