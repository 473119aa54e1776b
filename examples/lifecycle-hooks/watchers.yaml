# A Cluster API runtime extension. extension-config.yaml registers it.
lifecycleHooks:
  listen: 0.0.0.0:9443
  tls: {cert: /etc/crwatcher/tls/tls.crt, key: /etc/crwatcher/tls/tls.key}
  hooks:
    - name: backup-first
      hook: BeforeClusterUpgrade
      responder:
        type: gate
        other:
          group: batch
          plural: jobs
          name: ${object.metadata.name}-backup
        expr: other.status.conditions.exists(c, c.type == "Complete" && c.status == "True")
        message: the upgrade to ${request.toKubernetesVersion} waits for a backup
    # Holds each deletion until someone edits the ConfigMap beside the Cluster.
    - hook: BeforeClusterDelete
      responder: {type: configmap}
