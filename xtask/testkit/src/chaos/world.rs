//! The receiver's picture of the cluster, and the rules that events must keep.

use std::collections::{BTreeMap, HashSet};
use std::time::SystemTime;

use serde_json::Value;

/// The watcher that sees every ConfigMap, and the one that sees those with the label of its name.
pub(super) const ALL: &str = "all";
pub(super) const PICKED: &str = "picked";
const HISTORY_SHOWN: usize = 14;

/// One run of one replica, as the path of its requests names it: `/SHARD/RUN`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sender {
    pub shard: usize,
    pub run: usize,
}

impl Sender {
    pub fn at(path: &str) -> Self {
        let mut numbers = path.split('/').filter_map(|part| part.parse().ok());
        numbers.next().zip(numbers.next()).map(|(shard, run)| Self { shard, run }).expect("a sender's path")
    }
}

/// A broken promise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// An event is missing, from the sequence or from the end.
    Lost,
    /// An event under a new id is no newer than one before it.
    OutOfOrder,
    /// Two shards sent events for one name.
    TwoOwners,
}

/// A [`Flaw`] in the events of one object.
#[derive(Debug)]
pub struct Finding {
    /// What is wrong.
    pub flaw: Flaw,
    /// The object's name.
    pub name: String,
    /// The same in words, with the object's last events.
    pub story: String,
}

/// What the receiver has processed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Events with an id that it had not seen.
    pub events: usize,
    /// Events with an id that it had seen, which it ignored.
    pub duplicates: usize,
    /// Those of `events` in which a new leader went again over what the last one had sent.
    pub replayed: usize,
}

#[derive(Default)]
pub(super) struct World {
    /// By watcher and name.
    names: BTreeMap<(String, String), Name>,
    ids: HashSet<String>,
    has_takeovers: bool,
    drops_a_delete: bool,
    pub dropped: Option<String>,
    pub counts: Counts,
    pub findings: Vec<Finding>,
}

#[derive(Default)]
struct Name {
    /// The object of the last event, and whether that left it existing.
    object: Value,
    exists: bool,
    sender: Option<Sender>,
    /// The highest resourceVersion so far, and who first sent it.
    newest: (u64, Option<Sender>),
    history: Vec<String>,
}

impl World {
    pub fn new(has_takeovers: bool, drops_a_delete: bool) -> Self {
        Self { has_takeovers, drops_a_delete, ..Self::default() }
    }

    pub fn receive(&mut self, sender: Sender, event: &Value) {
        let (object, kind) = (&event["object"], text(&event["type"]));
        let key = (text(&event["watcher"]).to_owned(), text(&object["metadata"]["name"]).to_owned());
        let name = self.names.entry(key.clone()).or_default();
        let is_new = self.ids.insert(text(&event["id"]).to_owned());
        let (cause, id, seen) = (text(&event["cause"]), text(&event["id"]), if is_new { "" } else { ", a duplicate" });
        name.history.push(format!(
            "{} run {}: {kind} {} by {cause}, id {id:.6}{seen}",
            clock(),
            sender.run,
            brief(object)
        ));
        if !is_new {
            self.counts.duplicates += 1;
            return;
        }
        self.counts.events += 1;
        if self.drops_a_delete && kind == "deleted" && key.0 == ALL && self.dropped.is_none() {
            self.dropped = Some(key.1);
            return;
        }

        let (at, is_same) = (version(object), uid(object) == uid(&name.object));
        let is_repeat = match kind {
            "deleted" => at < name.newest.0 || (is_same && !name.exists),
            _ => at <= name.newest.0,
        };
        // A new leader starts from the last one's progress mark. From there it must keep the order itself.
        let goes_back = name.sender == Some(sender) && at < version(&name.object);
        let is_replay = self.has_takeovers && name.newest.1 != Some(sender) && !goes_back;
        let flaw = match kind {
            _ if name.sender.is_some_and(|earlier| earlier.shard != sender.shard) => Some(Flaw::TwoOwners),
            _ if is_repeat && is_replay => None,
            _ if is_repeat => Some(Flaw::OutOfOrder),
            "added" => (name.exists && !is_same).then_some(Flaw::Lost),
            _ => (!name.exists || !is_same).then_some(Flaw::Lost),
        };
        self.counts.replayed += usize::from(is_repeat && is_replay);
        self.findings.extend(flaw.map(|flaw| name.finding(flaw, &key, "at its last event")));
        if at > name.newest.0 {
            name.newest = (at, Some(sender));
        }
        (name.object, name.exists, name.sender) = (object.clone(), kind != "deleted", Some(sender));
    }

    /// Where the picture differs from `objects`, the cluster's own.
    pub fn differences(&self, objects: &[Value]) -> Vec<Finding> {
        let mut actual = BTreeMap::new();
        for object in objects {
            let is_picked = object["metadata"]["labels"][PICKED] == "yes";
            for watcher in [ALL].into_iter().chain(is_picked.then_some(PICKED)) {
                actual.insert((watcher.to_owned(), text(&object["metadata"]["name"]).to_owned()), object);
            }
        }
        let unknown = Name::default();
        let unheard = actual.keys().filter(|key| !self.names.contains_key(*key)).map(|key| (key, &unknown));
        let differences = self.names.iter().chain(unheard).filter_map(|(key, name)| {
            let (heard, real) = (name.exists.then_some(&name.object), actual.get(key).copied());
            let ending = || format!("in the end the cluster has {}", real.map_or("nothing".into(), brief));
            (heard.map(essence) != real.map(essence)).then(|| name.finding(Flaw::Lost, key, &ending()))
        });
        differences.collect()
    }
}

impl Name {
    fn finding(&self, flaw: Flaw, (watcher, name): &(String, String), when: &str) -> Finding {
        let history = self.history[self.history.len().saturating_sub(HISTORY_SHOWN)..].join("\n  ");
        Finding {
            flaw,
            name: name.clone(),
            story: format!("{flaw:?}: {name} of watcher {watcher}, {when}\n  {history}"),
        }
    }
}

/// The time of day in UTC, as crwatcher's log has it.
pub(super) fn clock() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let seconds = now.as_secs();
    format!("{:02}:{:02}:{:02}.{:03}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60, now.subsec_millis())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

fn version(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap_or(0)
}

fn essence(object: &Value) -> (&str, u64, &Value) {
    (uid(object), version(object), &object["data"])
}

fn brief(object: &Value) -> String {
    format!("{:.6}@{}", uid(object), version(object))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each event is a run, a type, a UID and a version, under an id of its own.
    fn flaws(has_takeovers: bool, events: &[(usize, &str, &str, u64)]) -> Vec<Flaw> {
        let mut world = World::new(has_takeovers, false);
        for (id, (run, kind, uid, version)) in events.iter().enumerate() {
            let object = json!({"metadata": {"name": "a", "uid": uid, "resourceVersion": version.to_string()}});
            let event = json!({"id": id.to_string(), "type": kind, "watcher": ALL, "object": object});
            world.receive(Sender { shard: run / 10, run: *run }, &event);
        }
        world.findings.iter().map(|finding| finding.flaw).collect()
    }

    #[test]
    fn each_broken_promise_is_found() {
        let added = (0, "added", "x", 1);
        assert_eq!(flaws(false, &[added, (0, "deleted", "x", 1), (1, "added", "y", 3)]), []);
        assert_eq!(flaws(false, &[added, (0, "added", "y", 3)]), [Flaw::Lost]);
        assert_eq!(flaws(false, &[(0, "updated", "x", 2)]), [Flaw::Lost]);
        assert_eq!(flaws(false, &[added, (10, "updated", "x", 2)]), [Flaw::TwoOwners]);

        let again = [added, (0, "updated", "x", 4), (1, "updated", "x", 3)];
        assert_eq!((flaws(false, &again), flaws(true, &again)), (vec![Flaw::OutOfOrder], vec![]));
        assert_eq!(flaws(true, &[&again[..], &[(1, "updated", "x", 2)]].concat()), [Flaw::OutOfOrder]);
    }
}
