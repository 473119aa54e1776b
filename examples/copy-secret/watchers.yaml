# Copies labelled Secrets from one namespace into every labelled namespace, and keeps the copies current.
#
#   kubectl -n shared-secrets label secret registry example.com/copy=true
#   kubectl label namespace team-a example.com/shared-secrets=true
#
# Whoever can label a namespace can get these Secrets.
watchers:
  - plural: secrets
    namespace: shared-secrets
    filter:
      labels: example.com/copy=true
    handlers:
      - type: apply
        objects:
          - forEachNamespace: example.com/shared-secrets=true
            apiVersion: v1
            kind: Secret
            metadata:
              name: ${object.metadata.name}
            type: ${object.type}
            data: ${object.?data.orValue({})}
