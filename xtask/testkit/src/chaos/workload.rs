//! Creates, updates, deletes and re-creates ConfigMaps.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::world::PICKED;
use crate::{Api, Resource};

const WRITERS: u64 = 8;
/// For each writer. Together they stay below what the local etcd takes.
const PAUSE: Duration = Duration::from_millis(32);
const FULL_PACE_FOR: Duration = Duration::from_secs(10);
const NAMES_IN_PLAY: usize = 8;
/// One change in this many is a name's last, so that no later event can cover up for a lost one.
const RETIRE_EVERY: u32 = 15;

pub(super) struct Workload {
    api: Api,
    maps: Resource,
    done: Cell<usize>,
    is_eased: Cell<bool>,
    is_over: Cell<bool>,
}

impl Workload {
    pub fn new(api: Api, maps: Resource) -> Self {
        Self { api, maps, done: Cell::new(0), is_eased: Cell::new(false), is_over: Cell::new(false) }
    }

    pub fn done(&self) -> usize {
        self.done.get()
    }

    pub async fn reach(&self, changes: usize) {
        while self.done() < changes {
            sleep(PAUSE).await;
        }
    }

    /// Slows down if `work` takes long. It may be waiting for a leader to catch up, which on a busy machine can be
    /// slower than the writers.
    pub async fn giving_way_to(&self, work: impl Future<Output = ()>) {
        let mut work = pin!(work);
        if timeout(FULL_PACE_FOR, &mut work).await.is_err() {
            self.is_eased.set(true);
            work.await;
            self.is_eased.set(false);
        }
    }

    /// Writes until `work` ends.
    pub async fn run_during(&self, seed: u64, work: impl Future<Output = ()>) {
        let mut random = Rng::with_seed(seed);
        let writers = (0..WRITERS).map(|writer| self.write(writer, random.fork()));
        futures::join!(futures::future::join_all(writers), async {
            work.await;
            self.is_over.set(true);
        });
    }

    async fn write(&self, writer: u64, mut random: Rng) {
        let mut names = (0..).map(|number| (format!("w{writer}-{number}"), false));
        let mut in_play: Vec<_> = names.by_ref().take(NAMES_IN_PLAY).collect();
        let mut ticks = interval(PAUSE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_over.get() {
            ticks.tick().await;
            if self.is_eased.get() {
                sleep(20 * PAUSE).await;
            }
            let slot = random.choice(&mut in_play).expect("names in play");
            let (name, exists) = slot;
            let methods: &[_] = match random.u8(..10) {
                _ if !*exists => &["POST"],
                0 => &["DELETE", "POST"],
                1 => &["DELETE"],
                _ => &["PATCH"],
            };
            for method in methods {
                *exists = self.change(method, name, &mut random).await;
            }
            if random.u32(..RETIRE_EVERY) == 0 {
                *slot = names.next().expect("endless names");
            }
        }
    }

    /// Returns whether the object is now thought to exist. A wrong guess only costs a refused change.
    async fn change(&self, method: &str, name: &str, random: &mut Rng) -> bool {
        let mut fields = json!({"data": {"n": random.u64(..).to_string()}});
        if method == "POST" || random.u8(..5) == 0 {
            fields["metadata"]["labels"][PICKED] = if random.bool() { "yes" } else { "no" }.into();
        }
        let path = if method == "POST" { self.maps.path() } else { self.maps.path_of(name) };
        let body = (method != "DELETE").then(|| self.maps.object(name, fields));
        let status = self.api.try_request(method, &path, body.as_ref()).await.map_or(0, |(status, _)| status);
        match status {
            200..300 => self.done.set(self.done() + 1),
            404 | 409 => {}
            _ => sleep(10 * PAUSE).await,
        }
        method != "DELETE" && status != 404
    }
}
