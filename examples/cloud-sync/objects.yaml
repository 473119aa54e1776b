apiVersion: example.com/v1
kind: Bucket
metadata:
  name: photos
spec:
  bucketName: example-photos
  versioning: true
  tags: {team: media}
---
apiVersion: example.com/v1
kind: Queue
metadata:
  name: uploads
spec:
  visibilityTimeout: 120
---
apiVersion: example.com/v1
kind: DnsRecord
metadata:
  name: www
spec:
  name: www
  values: [192.0.2.1]
