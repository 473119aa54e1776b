# Grafana's side: load what crwatcher writes, with a folder for each directory.
apiVersion: 1
providers:
  - name: crwatcher
    type: file
    options:
      path: /tmp/dashboards
      foldersFromFilesStructure: true
