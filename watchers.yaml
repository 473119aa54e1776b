# Prints every change to the Databases that opt in. `cargo xtask demo` runs this file against a local cluster.
# docs/configuration.md lists all keys.

# What each handler has accepted is kept here, so a restart delivers only what changed meanwhile, deletes included.
state:
  dir: ./state

watchers:
  - name: databases
    group: example.com
    version: v1
    plural: databases
    filter: example.com/sync # only objects that have this annotation key
    resync: 5m
    handlers:
      - type: stdout
