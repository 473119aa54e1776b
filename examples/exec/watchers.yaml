# From this folder: crwatcher run
watchers:
  - plural: configmaps
    namespace: default
    handlers:
      - name: per-event
        type: exec
        command: [./on-change.sh]
      - name: long-lived
        type: exec
        mode: longLived
        command: [./long-lived.sh]
