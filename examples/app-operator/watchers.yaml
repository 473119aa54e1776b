# An App becomes a Deployment and, if it has a port, a Service.
#
#   kubectl apply -f crd.yaml
#   kubectl apply -f app.yaml
#   crwatcher run
watchers:
  - group: operator.example.com
    plural: apps
    handlers:
      - type: apply
        objects:
          - apiVersion: apps/v1
            kind: Deployment
            metadata:
              name: ${object.metadata.name}
            spec:
              replicas: ${object.spec.replicas}
              selector:
                matchLabels:
                  app: ${object.metadata.name}
              template:
                metadata:
                  labels:
                    app: ${object.metadata.name}
                spec:
                  containers:
                    - name: app
                      image: ${object.spec.image}

          - when: has(object.spec.port)
            apiVersion: v1
            kind: Service
            metadata:
              name: ${object.metadata.name}
            spec:
              selector:
                app: ${object.metadata.name}
              ports:
                - port: ${object.spec.port}
        parentStatus:
          observedGeneration: ${object.metadata.generation}
          readyReplicas: ${children.Deployment[?object.metadata.name].?status.?readyReplicas.orValue(0)}
          address: ${children.Service[?object.metadata.name].?spec.?clusterIP.orValue(null)}

      - type: health
        checks:
          - condition: Available
            deployment: ${object.metadata.name}
