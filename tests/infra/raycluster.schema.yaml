# The subset of ray.io/v1 that infra/kuberay uses, written from KubeRay's API reference; not the official CRD.
# Other fields are rejected. Pod templates are validated separately, against the Kubernetes schema.
type: object
required: [apiVersion, kind, metadata, spec]
additionalProperties: false
properties:
  apiVersion: {const: ray.io/v1}
  kind: {const: RayCluster}
  metadata: {type: object, required: [name]}
  spec:
    type: object
    required: [headGroupSpec]
    additionalProperties: false
    properties:
      rayVersion: {type: string}
      authOptions:
        type: object
        additionalProperties: false
        properties:
          mode: {enum: [disabled, token]}
      headGroupSpec:
        type: object
        required: [template]
        additionalProperties: false
        properties:
          rayStartParams: &params {type: object, additionalProperties: {type: string}}
          template: {type: object}
      workerGroupSpecs:
        type: array
        items:
          type: object
          required: [groupName, minReplicas, maxReplicas, template]
          additionalProperties: false
          properties:
            groupName: {type: string}
            replicas: {type: integer}
            minReplicas: {type: integer}
            maxReplicas: {type: integer}
            rayStartParams: *params
            template: {type: object}
