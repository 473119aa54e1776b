# Registers the extension with Cluster API, whose RuntimeSDK feature gate must be on.
# The Secret crwatcher-tls is the one that the pods mount: a certificate for crwatcher.crwatcher.svc, with its ca.crt.
apiVersion: runtime.cluster.x-k8s.io/v1beta2
kind: ExtensionConfig
metadata:
  name: crwatcher
  annotations:
    runtime.cluster.x-k8s.io/inject-ca-from-secret: crwatcher/crwatcher-tls
spec:
  clientConfig:
    service:
      namespace: crwatcher
      name: crwatcher
      port: 443
---
apiVersion: v1
kind: Service
metadata:
  name: crwatcher
  namespace: crwatcher
spec:
  selector:
    app.kubernetes.io/name: crwatcher
  ports:
    - name: hooks
      port: 443
      targetPort: 9443
