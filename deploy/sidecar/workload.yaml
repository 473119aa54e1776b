apiVersion: v1
kind: ServiceAccount
metadata:
  name: app
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
    spec:
      serviceAccountName: app
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: crwatcher
          image: crwatcher
          restartPolicy: Always
          ports:
            - {name: crwatcher, containerPort: 9797}
          # No readiness or startup probe: trouble here must not hold up the app, or take it out of its Service.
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
            - {name: files, mountPath: /files}
      containers:
        - name: app
          image: app # yours
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /files, readOnly: true}
      volumes:
        - name: crwatcher
          configMap: {name: app-crwatcher}
        - name: state
          emptyDir: {}
        - name: files
          emptyDir: {}
