//! Random histories against a model: a server, the real core and store, and receivers that know only their events.

mod receiver;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;

use self::receiver::Receiver;
use super::Core;
use crate::{
    Registry,
    config::{Config, WatcherSpec},
    dispatch::Call,
    event::EventType,
    handler::{Failure, Outcome},
    object::Object,
    settings::YamlFile,
    source::{Change, Report},
    state::{Changes, MemoryStore},
};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

#[derive(Default)]
struct Server {
    objects: BTreeMap<&'static str, Object>,
    /// Change number `n` has resourceVersion `n + 1`.
    history: Vec<Change>,
}

impl Server {
    fn change(&mut self) {
        let (name, version) = (NAMES[fastrand::usize(..NAMES.len())], (self.history.len() + 1).to_string());
        let known = self.objects.remove(name);
        let kind = match known {
            None => EventType::Added,
            Some(_) if fastrand::u8(..4) == 0 => EventType::Deleted,
            Some(_) => EventType::Updated,
        };
        let was_inside = known.as_ref().is_none_or(is_inside);
        let crosses = kind != EventType::Deleted && fastrand::u8(..if was_inside { 6 } else { 2 }) == 0;
        let uid = known.map_or(format!("uid-{version}"), |known| known.uid().into_owned());
        let annotations = if was_inside != crosses { json!({"sync": ""}) } else { json!({}) };
        let metadata = json!({"name": name, "uid": uid, "resourceVersion": version, "annotations": annotations});
        let object = Object::from_value(&json!({"metadata": metadata})).unwrap();
        self.objects.extend((kind != EventType::Deleted).then(|| (name, object.clone())));
        self.history.push(Change { kind, object });
    }

    fn has(&self, uid: &str) -> bool {
        self.objects.values().any(|object| object.uid() == uid)
    }
}

fn is_inside(object: &Object) -> bool {
    object.annotation("sync").is_some()
}

struct World {
    spec: Arc<WatcherSpec>,
    server: Server,
    core: Core,
    /// How much of the history the watch has shown. `None`: it must list.
    position: Option<usize>,
    store: Option<MemoryStore>,
    commit: Option<Changes>,
    calls: Vec<(usize, Call)>,
    receivers: Vec<Receiver>,
    /// The UIDs that the core has seen within the filter, and cannot have lost in a crash.
    shown: BTreeSet<String>,
    now: Instant,
}

impl World {
    fn new(stored: bool) -> Self {
        let limit = if stored { 1 } else { 1000 };
        let yaml = format!(
            "watchers: [{{name: w, plural: things, filter: sync, handlers: [{{type: stdout}},
              {{type: stdout, concurrency: 3, batch: {{size: 1}}, backlogLimit: {limit}}},
              {{type: stdout, concurrency: 2, batch: {{size: 1}}, reconcile: true}}]}}]"
        );
        let config = Config::from_file(&YamlFile::new("watchers.yaml", yaml).unwrap(), &Registry::builtin()).unwrap();
        let (spec, now) = (config.watchers[0].clone(), Instant::now());
        let mut core = Core::new(spec.clone(), None, stored, None, now);
        core.set_parts([None].into(), now);
        let receivers = spec.handlers.iter().map(|handler| Receiver::new(handler.profile.reconcile)).collect();
        let (server, position, commit, calls, shown) = Default::default();
        Self {
            spec,
            server,
            core,
            position,
            store: stored.then(MemoryStore::new),
            commit,
            calls,
            receivers,
            shown,
            now,
        }
    }

    fn report(&mut self, report: Report) {
        self.core.report(&None, report, self.now);
        self.core.ledger.packer.tidy();
    }

    fn list(&mut self, is_complete: bool) {
        let count = if is_complete { NAMES.len() } else { fastrand::usize(..NAMES.len()) };
        let objects: Vec<_> = self.server.objects.values().take(count).cloned().collect();
        self.shown.extend(objects.iter().filter(|object| is_inside(object)).map(|object| object.uid().into_owned()));
        self.report(Report::ListStarted);
        self.report(Report::Listed(objects));
        self.position = is_complete.then_some(self.server.history.len());
        self.position.into_iter().for_each(|version| self.report(Report::ListDone(version as u64)));
    }

    fn watch(&mut self) {
        let Some(position) = self.position else { return self.list(true) };
        let Some(change) = self.server.history.get(position).cloned() else { return };
        self.position = Some(position + 1);
        self.shown.extend(is_inside(&change.object).then(|| change.object.uid().into_owned()));
        self.report(Report::Changed(vec![change]));
    }

    fn start_calls(&mut self) {
        self.core.tick(self.now);
        for lane in 0..self.receivers.len() {
            while let Some(call) = self.core.next_call(lane, false, self.now) {
                call.events.iter().for_each(|event| self.receivers[lane].begin(event, &self.server));
                self.calls.push((lane, call));
            }
        }
    }

    fn end_call(&mut self, failure: impl Fn() -> Option<Failure>) {
        if self.calls.is_empty() {
            return;
        }
        let (lane, call) = self.calls.swap_remove(fastrand::usize(..self.calls.len()));
        let results: Vec<_> = call.events.iter().map(|_| failure().map_or(Ok(Outcome::done()), Err)).collect();
        call.events.iter().zip(&results).for_each(|(event, result)| self.receivers[lane].end(event, result));
        self.core.finish(lane, &call, &results, self.now);
    }

    /// Starts a commit, or ends the one in progress.
    fn save(&mut self) {
        match (&self.store, self.commit.take()) {
            (Some(store), Some(changes)) => self.core.committed(Some(store.commit("w", changes)), self.now),
            (Some(_), None) => self.commit = self.core.is_dirty().then(|| self.core.take_changes()),
            (None, _) => {}
        }
    }

    /// What is under way may or may not have taken effect.
    fn crash(&mut self) {
        let Some(store) = &self.store else { return };
        self.commit.take().filter(|_| fastrand::bool()).map(|changes| store.commit("w", changes));
        for (lane, call) in self.calls.drain(..) {
            let result = if fastrand::bool() { Ok(Outcome::done()) } else { Err(Failure::retry("cut")) };
            call.events.iter().for_each(|event| self.receivers[lane].end(event, &result));
        }
        self.receivers.iter_mut().for_each(Receiver::expect_repeats);
        // What no handler was sent may not have been stored yet; what one was sent, all must get.
        self.shown.retain(|uid| self.receivers.iter().any(|receiver| receiver.was_sent(uid)));
        self.core = Core::new(self.spec.clone(), store.load("w"), true, None, self.now);
        self.core.set_parts([None].into(), self.now);
        self.position = None;
    }

    fn step(&mut self, rejects: bool) {
        match fastrand::u8(..100) {
            0..20 => self.server.change(),
            20..42 => self.watch(),
            42..45 => self.list(fastrand::bool()),
            45..72 => self.end_call(|| match fastrand::u8(..20) {
                0 if rejects => Some(Failure::reject("no")),
                ..6 => Some(Failure::retry("later")),
                _ => None,
            }),
            72..90 => self.save(),
            90..99 => self.now += Duration::from_millis(fastrand::u64(..900)),
            _ => self.crash(),
        }
        self.start_calls();
    }

    fn settle(&mut self) {
        while self.position != Some(self.server.history.len()) {
            self.watch();
        }
        for _ in 0..10_000 {
            self.start_calls();
            if self.calls.is_empty() && self.commit.is_none() && !self.core.is_dirty() {
                let Some(wake) = self.core.next_wake(self.now) else { return };
                self.now = wake;
            }
            self.end_call(|| None);
            self.save();
        }
        panic!("it does not come to rest");
    }
}

fn play(seeds: std::ops::Range<u64>, stored: bool) {
    for seed in seeds {
        println!("seed {seed}");
        fastrand::seed(seed);
        let mut world = World::new(stored);
        (0..300).for_each(|_| world.step(seed % 3 == 0));
        world.settle();
        world.receivers.iter().for_each(|receiver| receiver.check_complete(&world.server, &world.shown));
        assert!(world.core.lanes.iter().all(|lane| lane.undelivered().next().is_none()));

        if stored {
            world.crash();
            world.list(true);
            world.start_calls();
            assert!(world.calls.iter().all(|(lane, _)| world.spec.handlers[*lane].profile.reconcile), "a replay");
        }
    }
}

#[test]
fn the_promises_hold_through_relists_failures_and_filter_crossings() {
    play(0..300, false);
}

#[test]
fn the_promises_hold_through_crashes_and_overflow() {
    play(0..60, true);
}

#[test]
fn an_object_that_a_lagging_watch_shows_back_in_its_selector_has_two_deletes_with_two_ids() {
    let file = YamlFile::new("watchers.yaml", "watchers: [{plural: things, filter: {labels: picked}}]".into()).unwrap();
    let (spec, now) = (Config::from_file(&file, &Registry::builtin()).unwrap().watchers[0].clone(), Instant::now());
    let mut core = Core::new(spec, None, false, None, now);
    core.set_parts([None].into(), now);
    let (kinds, mut ids) = ([EventType::Added, EventType::Deleted].repeat(2), BTreeSet::new());
    for (kind, version) in kinds.into_iter().zip(1..) {
        let metadata = json!({"name": "a", "uid": "same", "resourceVersion": format!("{version}")});
        let object = Object::from_value(&json!({"metadata": metadata})).unwrap();
        core.report(&None, Report::Changed(vec![Change { kind, object }]), now);
        if let Some(question) = core.next_question(1) {
            core.answer(question, Some(|_| false), now);
        }
        let call = core.next_call(0, false, now).unwrap();
        assert!(call.events[0].kind == kind && ids.insert(call.events[0].id.to_string()), "event {version}");
        core.finish(0, &call, &[Ok(Outcome::done())], now);
    }
}

#[test]
fn after_a_crash_a_failing_add_keeps_its_id_until_there_is_a_state_that_was_never_sent() {
    let mut world = World::new(true);
    let change = |world: &mut World, kind| {
        let version = (world.server.history.len() + 1).to_string();
        let metadata = json!({"name": "a", "uid": "a", "resourceVersion": version, "annotations": {"sync": ""}});
        let object = Object::from_value(&json!({"metadata": metadata})).unwrap();
        world.server.objects.insert("a", object.clone());
        world.server.history.push(Change { kind, object });
        world.watch();
    };
    let failed_versions = |world: &mut World| {
        let attempt = |_| {
            (0..4).for_each(|_| world.save());
            world.now += Duration::from_secs(100);
            world.core.tick(world.now);
            let call = world.core.next_call(0, false, world.now)?;
            world.core.finish(0, &call, &[Err(Failure::retry("later"))], world.now);
            Some(call.events[0].object.stamp().version)
        };
        (0..8).filter_map(attempt).collect::<BTreeSet<_>>()
    };
    change(&mut world, EventType::Added);
    change(&mut world, EventType::Updated);
    (0..4).for_each(|_| world.save());
    world.crash();
    world.list(true);
    assert_eq!(failed_versions(&mut world), [1].into());
    change(&mut world, EventType::Updated);
    assert_eq!(failed_versions(&mut world), [3].into());
}
