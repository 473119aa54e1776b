# One database in an in-house API for each ManagedDatabase. The API chooses ids, pages its lists, allows two
# databases with one name, takes a while to make one, and honours Idempotency-Key.
#
#   kubectl apply -f crd.yaml
#   DATABASES_URL=https://databases.example.com/v1 DATABASES_TOKEN=… crwatcher run
clusterId: example

providers:
  databases:
    type: rest
    url: ${env.DATABASES_URL}
    auth: {bearer: {env: DATABASES_TOKEN}}
    paging: {next: response.nextCursor, param: cursor}
    resources:
      database:
        observe:
          path: /databases
          query:
            name: ${name}
          items: response.databases
        get:
          path: /databases/${id}
        list:
          path: /databases
          items: response.databases
        create:
          path: /databases
          headers:
            Idempotency-Key: ${idempotencyKey}
          body:
            name: ${name}
            size: ${desired.?size}
            labels: ${owner.tags}
          result: response
        update:
          path: /databases/${id}
          body:
            size: ${desired.?size}
            labels: ${owner.tags}
        delete:
          path: /databases/${id}
        repeatableCreate: true
        settle: 30s
        mark: resource.labels
        tags: labels
        state:
          size: ${resource.size}
        ready: resource.status == "running"
        reason: resource.status
        deleting: resource.status == "deleting"

watchers:
  - group: example.com
    plural: manageddatabases
    handlers:
      - type: cloud-sync
        provider: databases
        kind: database
        externalName: ${object.metadata.namespace}-${object.metadata.name}
        desired:
          size: ${object.spec.size}
          labels: ${object.spec.?labels}
        outputs:
          host: ${resource.host}
        onDelete: delete
