# After a change to watchers.yaml: crwatcher rbac --service-account monitoring/grafana >rbac.yaml
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: monitoring
resources:
  - rbac.yaml
  - workload.yaml
configMapGenerator:
  - name: grafana-crwatcher
    files: [watchers.yaml]
    # crwatcher reloads the file, so a change needs no new pod.
    options: {disableNameSuffixHash: true}
  - name: grafana-provider
    files: [provider.yaml]
images:
  - name: crwatcher
    newName: crwatcher # where you pushed it
    newTag: 0.1.0
