apiVersion: v1
kind: ServiceAccount
metadata:
  name: crwatcher
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: crwatcher
spec:
  # A StatefulSet never runs two pods on one volume, not even during an update.
  replicas: 1
  serviceName: crwatcher
  selector:
    matchLabels: {app.kubernetes.io/name: crwatcher}
  template:
    metadata:
      labels: {app.kubernetes.io/name: crwatcher}
    spec:
      serviceAccountName: crwatcher
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: crwatcher
          image: crwatcher
          ports:
            - {name: crwatcher, containerPort: 9797}
          readinessProbe:
            httpGet: {path: /readyz, port: crwatcher}
          livenessProbe:
            httpGet: {path: /healthz, port: crwatcher}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: crwatcher, mountPath: /etc/crwatcher, readOnly: true}
            - {name: state, mountPath: /var/lib/crwatcher}
      volumes:
        - name: crwatcher
          configMap: {name: crwatcher}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
