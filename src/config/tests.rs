use super::*;

fn load(text: &str) -> Result<Config, String> {
    let file = YamlFile::new("w.yaml", text.to_owned());
    file.and_then(|file| Config::from_file(&file, &Registry::builtin())).map_err(|error| error.to_string())
}

#[test]
fn only_the_plural_is_required() {
    let config = load("watchers:\n- plural: pods\n- {plural: jobs, group: batch, resync: 0}").unwrap();
    let names: Vec<_> = config.watchers.iter().map(|watcher| &*watcher.name).collect();
    assert_eq!(names, ["pods", "jobs.batch"]);
    assert_eq!(config.watchers[1].resync, None);
    assert_eq!(config.watchers[0].handlers[0].config.type_name(), "stdout");
}

#[test]
fn files_read_as_people_save_them() {
    let text = "\u{feff}---\r\n# note\r\nx-common: &common\r\n  resync: 1h30m\r\n  namespace: no\r\nwatchers:\r\n\
                - <<: *common\r\n  plural: pods # trailing\r\n---\r\n";
    let watcher = &load(text).unwrap().watchers[0];
    assert_eq!(watcher.resync, Some(Duration::from_secs(5400)));
    assert_eq!(watcher.selection.namespaces, crate::source::Namespaces::Named(vec!["no".into()]));
}

#[test]
fn faults_name_their_line_and_cause() {
    for (tail, line, cause) in [
        ("  resnyc: 5m", 3, "unknown key `resnyc`; did you mean `resync`?"),
        ("  resync: 5", 3, "`5` is not a duration"),
        ("  resync: 5M", 3, "write minutes as `m`"),
        ("  namespaces: prod", 3, "expected a list"),
        ("  filter:\n    lables: a=b", 4, "did you mean `labels`?"),
        ("  filter:\n    annotation: a\n    labels: a in b", 5, "not a label selector"),
        ("  filter:\n    expr: object.spec ==", 4, "invalid expression"),
        ("  filter: app=web", 3, "not an annotation key"),
        ("  metadataOnly: true\n  changes:\n  - metadata\n  - spec", 6, "can never change"),
        ("  filter:\n    labels:\u{a0}a=b", 3, "line 4 has a no-break space"),
        ("- plural: pods.", 3, "not a resource's plural"),
        ("- plural: pods", 3, "duplicate name `pods`"),
        ("  plural: jobs", 3, "duplicate"),
        ("  handlers:\n  - type: stdot", 4, "unknown handler `stdot`; did you mean `stdout`?"),
        ("  handlers:\n  - type: stdout\n    timeot: 5s", 5, "did you mean `timeout`?"),
        ("  handlers:\n  - type: stdout\n    events:\n    - added\n    - delete", 7, "did you mean `deleted`?"),
        ("  handlers:\n  - type: stdout\n    retry:\n      mx: 5s", 6, "did you mean `max`?"),
        ("  handlers:\n  - type: stdout\n    concurrency: 0", 5, "above 0"),
        ("admin:\n  local: 0.0.0.0:1", 4, "loopback"),
        ("leaderElection:\n  leaseDuration: 10s", 4, "must be longer than renewDeadline (10s)"),
        ("leaderElection:\n  renewDeadline: 2400ms", 4, "1.2 times retryPeriod (2s)"),
        ("leaderElection:\n  retryPeriod: 0", 4, "the shortest period"),
        ("leaderElection:\n  name: My_App", 4, "not a Lease's name"),
        ("leaderElection:\n  migration: {leaderName: crwatcher, controllerLeaders: []}", 4, "must differ"),
        ("leaderElection:\n  migration: {leaderName: b, controllerLeaders: [{name: a, component: ''}]}", 4, "empty"),
        ("sharding:\n  count: 257", 4, "the limit is 256"),
        ("  namespace: [a", 3, "invalid YAML"),
    ] {
        let error = load(&format!("watchers:\n- plural: pods\n{tail}\n")).err().expect(tail);
        assert!(error.starts_with(&format!("w.yaml:{line}:")) && error.contains(cause), "{tail}: {error}");
    }
}
