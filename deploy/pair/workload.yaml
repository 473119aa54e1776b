apiVersion: v1
kind: ServiceAccount
metadata:
  name: crwatcher
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crwatcher
spec:
  replicas: 2
  # A new replica has listed before an old one stops, so there is always a warm standby.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: crwatcher}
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
        - name: state
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crwatcher
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: crwatcher}
