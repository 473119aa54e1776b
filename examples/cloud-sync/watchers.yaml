# Buckets, queues and DNS records in AWS. Apply crds.yaml, run crwatcher with this file, and apply objects.yaml.
# To try it on an emulator, set AWS_ENDPOINT_URL, and any AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
clusterId: example

providers:
  aws:
    type: aws
    region: us-east-1

watchers:
  - group: example.com
    plural: buckets
    handlers:
      - type: cloud-sync
        provider: aws
        kind: s3-bucket
        externalName: ${object.spec.bucketName}
        desired:
          versioning: ${object.spec.versioning}
          tags: ${object.spec.tags}
          publicAccessBlock: true
          lifecycle:
            - {id: abandoned-uploads, abortIncompleteUploadDays: 7}
        onDelete: delete
        poll: 1m

  - group: example.com
    plural: queues
    handlers:
      - type: cloud-sync
        provider: aws
        kind: sqs-queue
        # An underscore is in neither name, so two namespaces can never ask for one queue.
        externalName: ${object.metadata.namespace}_${object.metadata.name}
        desired:
          visibilityTimeout: ${object.spec.?visibilityTimeout}
          tags: ${object.spec.tags}
        onDelete: delete
        outputs:
          url: ${resource.url}
        secret:
          name: ${object.metadata.name}-queue
          data:
            QUEUE_URL: ${resource.url}

  - group: example.com
    plural: dnsrecords
    handlers:
      - type: cloud-sync
        provider: aws
        kind: route53-record
        externalName: ${object.spec.name}.${object.metadata.namespace}.example.com
        desired:
          zoneId: Z0123456789EXAMPLE # put your hosted zone's id here
          type: ${object.spec.type}
          ttl: ${object.spec.?ttl}
          values: ${object.spec.values}
        onDelete: delete
        # Route 53 gives an account five calls a second.
        concurrency: 2
        poll: 15m
