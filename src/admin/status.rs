//! All that an instance says about itself at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    engine::{Handle, HandlerStatus, WatcherStatus},
    lease::Standing,
    manager::Instance,
    settings::did_you_mean,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub version: String,
    pub phase: Phase,
    pub uptime_seconds: f64,
    /// Why the file on disk is not the one in force.
    pub reload_error: Option<String>,
    /// Those that it competes for.
    pub leases: Vec<LeaseStatus>,
    pub watchers: Vec<WatcherStatus>,
    /// Watchers that gave no answer, as they are being stopped or replaced.
    pub restarting: Vec<String>,
    /// Per second: changes seen for each `WATCHER`, and events accepted for each `WATCHER/HANDLER`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rates: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LeaseStatus {
    pub name: String,
    pub leads: bool,
    pub holder: Option<String>,
    pub problem: Option<String>,
    pub waits_for: Option<String>,
}

impl From<Standing> for LeaseStatus {
    fn from(standing: Standing) -> Self {
        let leads = standing.is_leading();
        let Standing { name, holder, problem, waits_for, .. } = standing;
        Self { name, leads, holder, problem, waits_for }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    #[default]
    Starting,
    Running,
    Stopping,
}

impl Status {
    pub async fn of(instance: &Instance) -> Self {
        let view = instance.view();
        let watchers = instance.status().await;
        let names = view.watchers.iter().flatten().map(|handle| handle.spec.name.to_string());
        let answered: std::collections::HashSet<_> = watchers.iter().map(|watcher| &watcher.name).collect();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            phase: match (view.stopping, &view.watchers) {
                (true, _) => Phase::Stopping,
                (false, Some(_)) => Phase::Running,
                (false, None) => Phase::Starting,
            },
            uptime_seconds: view.started.elapsed().as_secs_f64(),
            restarting: names.filter(|name| !answered.contains(name)).collect(),
            reload_error: view.reload_error,
            leases: instance.leases().into_iter().map(LeaseStatus::from).collect(),
            watchers,
            rates: BTreeMap::new(),
        }
    }

    /// Each handler with its `WATCHER/HANDLER`.
    pub fn handlers(&self) -> impl Iterator<Item = (String, &HandlerStatus)> {
        self.watchers.iter().flat_map(|watcher| {
            watcher.handlers.iter().map(|handler| (format!("{}/{}", watcher.name, handler.name), handler))
        })
    }

    /// Fills in the rates.
    pub fn measure_since(&mut self, earlier: &Self) {
        let (before, seconds) = (earlier.totals(), self.uptime_seconds - earlier.uptime_seconds);
        let rate = |(name, total): (String, u64)| {
            let grown = total.checked_sub(*before.get(&name)?).filter(|_| seconds > 0.0)?;
            Some((name, grown as f64 / seconds))
        };
        self.rates = self.totals().into_iter().filter_map(rate).collect();
    }

    fn totals(&self) -> BTreeMap<String, u64> {
        let seen = self.watchers.iter().map(|each| (each.name.clone(), each.added + each.updated + each.deleted));
        seen.chain(self.handlers().map(|(name, handler)| (name, handler.stats.accepted))).collect()
    }

    pub(super) fn narrow(&mut self, target: &Target) {
        self.restarting.retain(|name| target.has_watcher(name));
        self.watchers.retain(|watcher| target.has_watcher(&watcher.name));
        for watcher in &mut self.watchers {
            watcher.handlers.retain(|handler| target.has_handler(&handler.name));
        }
    }
}

/// The part of an instance that a command is about.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
pub(crate) struct Target {
    /// Only this watcher, or this handler [default: all]
    #[arg(value_name = "WATCHER[/HANDLER]")]
    target: Option<String>,
}

impl Target {
    fn watcher(&self) -> Option<&str> {
        self.target.as_deref()?.split('/').next()
    }

    pub(super) fn handler(&self) -> Option<&str> {
        self.target.as_deref()?.split_once('/').map(|(_, handler)| handler)
    }

    pub(super) fn has_watcher(&self, name: &str) -> bool {
        self.watcher().is_none_or(|wanted| wanted == name)
    }

    pub(super) fn has_handler(&self, name: &str) -> bool {
        self.handler().is_none_or(|wanted| wanted == name)
    }

    /// The watchers that it covers. A name that does not run here is an error.
    pub(super) fn find(&self, instance: &Instance) -> Result<Vec<Handle>, String> {
        let Some(mut watchers) = instance.view().watchers else { return Ok(Vec::new()) };
        let mut known = Vec::new();
        for spec in watchers.iter().map(|watcher| &watcher.spec) {
            known.push(spec.name.to_string());
            known.extend(spec.handlers.iter().map(|handler| format!("{}/{}", spec.name, handler.name)));
        }
        if let Some(unknown) = self.target.as_ref().filter(|target| !known.contains(target)) {
            let hint = did_you_mean(unknown, known.iter().map(String::as_str));
            return Err(format!("no watcher or handler `{unknown}` runs here{hint}"));
        }
        watchers.retain(|watcher| self.has_watcher(&watcher.spec.name));
        Ok(watchers)
    }
}
