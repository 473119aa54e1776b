apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crwatcher:app:app
  namespace: app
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
kind: RoleBinding
metadata:
  name: crwatcher:app:app
  namespace: app
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: crwatcher:app:app
subjects:
- kind: ServiceAccount
  name: app
  namespace: app
