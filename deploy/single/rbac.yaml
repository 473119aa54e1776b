apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crwatcher:crwatcher:crwatcher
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
  name: crwatcher:crwatcher:crwatcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: crwatcher:crwatcher:crwatcher
subjects:
- kind: ServiceAccount
  name: crwatcher
  namespace: crwatcher
