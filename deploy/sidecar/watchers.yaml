admin:
  listen: 0.0.0.0:9797
watchers:
  - plural: configmaps
    namespace: app
    filter:
      labels: crwatcher.io/watch
    handlers:
      - type: file
        dir: /files
      - type: webhook
        url: http://127.0.0.1:8080/events
