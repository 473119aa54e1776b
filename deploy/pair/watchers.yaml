admin:
  listen: 0.0.0.0:9797
leaderElection:
  name: crwatcher
watchers:
  - plural: configmaps
    filter:
      labels: crwatcher.io/watch
    handlers:
      - type: stdout
