# After a change to watchers.yaml: crwatcher rbac --service-account crwatcher/crwatcher >rbac.yaml
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: crwatcher
resources:
  - rbac.yaml
  - workload.yaml
configMapGenerator:
  - name: crwatcher
    files: [watchers.yaml]
    # crwatcher reloads the file, so a change needs no new pod.
    options: {disableNameSuffixHash: true}
images:
  - name: crwatcher
    newName: crwatcher # where you pushed it
    newTag: 0.1.0
