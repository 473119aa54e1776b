apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crwatcher:monitoring:grafana
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crwatcher:monitoring:grafana
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: crwatcher:monitoring:grafana
subjects:
- kind: ServiceAccount
  name: grafana
  namespace: monitoring
