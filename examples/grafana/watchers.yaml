# Grafana dashboards from labelled ConfigMaps in all namespaces, in place of k8s-sidecar.
admin:
  listen: 0.0.0.0:9797
watchers:
  - plural: configmaps
    filter: &dashboards
      labels: grafana_dashboard
    handlers: &files
      - type: file
        dir: /tmp/dashboards
        # Either annotation names the folder: `Team A`, `team-a/databases` or `/tmp/dashboards/Team A`.
        folder: >-
          ${object.metadata.?annotations[?'grafana_folder']
            .or(object.metadata.?annotations[?'k8s-sidecar-target-directory'])
            .orValue('').replace('/tmp/dashboards', '').split('/')}
        # No two objects can collide. Grafana takes a dashboard's title from its content.
        path: ${object.kind}_${object.metadata.namespace}_${object.metadata.name}_${key}
        # Leave this out to try the file with no Grafana beside it.
        reload:
          webhook:
            url: http://127.0.0.1:3000/api/admin/provisioning/dashboards/reload
            auth:
              basic: {username: admin, password: {file: /etc/grafana-admin/password}}

  # This needs leave to read every Secret. To use it, remove `enabled` and generate rbac.yaml again.
  - plural: secrets
    enabled: false
    filter: *dashboards
    handlers: *files
