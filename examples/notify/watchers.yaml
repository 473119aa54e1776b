# Tells a chat channel when a Deployment's image changes.
#
#   crwatcher test cases.yaml
#   CHAT_URL=https://chat.example.com/hooks/... crwatcher run
watchers:
  - group: apps
    plural: deployments
    changes: [spec.template.spec.containers.image] # a field of a list stands for that field of each item
    handlers:
      - type: webhook
        name: chat
        url: {env: CHAT_URL} # the URL is the channel's credential
        events: [updated]
        body:
          text: >-
            ${object.metadata.namespace}/${object.metadata.name} now runs
            ${object.spec.template.spec.containers.map(c, c.image).join(", ")}
            (was ${old.spec.template.spec.containers.map(c, c.image).join(", ")})
