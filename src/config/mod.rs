//! watchers.yaml: its keys, their defaults, and the checks that need no cluster.

mod access;
mod election;
mod filter;
mod handler;
mod process;
mod watcher;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::{
    access::Access,
    election::{LeaderElection, Lock},
    filter::Filter,
    handler::HandlerSpec,
    process::Admin,
    watcher::{ServiceAccount, WatcherSpec},
};
use self::{election::Sharding, process::State, watcher::WatcherEntry};
use crate::{
    handler::{AnySection, Sections},
    settings::{FileError, HumanDuration, Invalid, Plugin, Registry, YamlFile, from_value},
};

const MAX_WATCHERS: usize = 5_000;

/// A checked watchers.yaml.
#[derive(Clone)]
pub(crate) struct Config {
    pub cluster_id: Option<String>,
    pub state_dir: Option<PathBuf>,
    pub admin: Admin,
    pub leader_election: Option<LeaderElection>,
    pub sharding: Option<Sharding>,
    pub shutdown_grace: Duration,
    pub start_jitter: Duration,
    pub watchers: Vec<Arc<WatcherSpec>>,
    pub sections: Sections,
    /// The file as it was written, with anchors resolved.
    pub source: Arc<Value>,
}

/// The settings of crwatcher.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "watchers.yaml")]
struct File {
    /// Names this cluster in state and owner marks.
    cluster_id: Option<String>,
    state: Option<State>,
    admin: Option<Admin>,
    leader_election: Option<LeaderElection>,
    sharding: Option<Sharding>,
    /// How long a stop waits for events that are under way. The default is 20s.
    shutdown_grace: Option<HumanDuration>,
    /// Each watch starts after a random part of this. The default is 5ms for each watcher, up to 2s.
    start_jitter: Option<HumanDuration>,
    watchers: Option<Vec<WatcherEntry>>,
}

impl Config {
    pub fn load(path: &Path, registry: &Registry) -> Result<Self, FileError> {
        Self::from_file(&YamlFile::read(path)?, registry)
    }

    pub fn from_file(file: &YamlFile, registry: &Registry) -> Result<Self, FileError> {
        registry.scoped(|| Self::check(file)).map_err(|invalid| file.error(&invalid))
    }

    fn check(yaml: &YamlFile) -> Result<Self, Invalid> {
        let (source, Some(mut keys)) = (yaml.value(), yaml.top_keys()) else {
            return Err(Invalid::new("expected a map with the key `watchers`"));
        };
        let (section_keys, mut sections) = (Plugin::<dyn AnySection>::names(), Sections::default());
        for key in &section_keys {
            if let Some(value) = keys.remove(*key).filter(|value| !value.is_null()) {
                let section = Plugin::<dyn AnySection>::named(key, value, &[]);
                let section = section.and_then(|section| section.validate().map(|()| section));
                sections.0.push(section.map_err(|invalid| invalid.under(key))?);
            }
        }
        let file: File = from_value(keys.into(), || section_keys.iter().map(|key| (*key).to_owned()).collect())?;
        process::validate(file.admin.as_ref())?;
        if file
            .cluster_id
            .as_deref()
            .is_some_and(|id| id.starts_with("auto-") || id.contains('/') || !crate::source::is_qualified_name(id))
        {
            let rule = "use up to 63 letters, digits, `-`, `_` and `.`, and do not start with `auto-`";
            return Err(Invalid::at("clusterId", rule));
        }

        let entries = file.watchers.unwrap_or_default();
        if entries.is_empty() && !sections.0.iter().any(|section| section.is_service()) {
            return Err(Invalid::at("watchers", "list at least one resource to watch, as in `- plural: configmaps`"));
        } else if entries.len() > MAX_WATCHERS {
            return Err(Invalid::at("watchers", format!("the limit is {MAX_WATCHERS} entries")));
        }
        let (mut watchers, mut names) = (Vec::new(), std::collections::HashSet::new());
        for (index, entry) in entries.into_iter().enumerate() {
            let here = |invalid: Invalid| invalid.under(index).under("watchers");
            let watcher = entry.check(&source["watchers"][index], &sections).map_err(here)?;
            if let Some((at, name)) = watcher.names().enumerate().find(|(_, name)| !names.insert((*name).to_owned())) {
                let cause = format!("duplicate name `{name}`; give each watcher its own `name`");
                return Err(here(Invalid::at(if at == 0 { "name" } else { "aliases" }, cause)));
            }
            watchers.push(Arc::new(watcher));
        }

        let leader_election = file.leader_election.or(file.sharding.map(|_| LeaderElection::default()));
        if let Some(election) = &leader_election {
            election.validate().map_err(|invalid| invalid.under("leaderElection"))?;
            file.sharding.map_or(Ok(()), |sharding| sharding.validate(election, &watchers))?;
        }

        let from_env = std::env::var_os("CRWATCHER_STATE_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let default_jitter = Duration::from_millis(5 * watchers.len().min(400) as u64);
        Ok(Self {
            cluster_id: file.cluster_id,
            state_dir: file.state.and_then(|state| state.dir).or(from_env),
            admin: file.admin.unwrap_or_default(),
            leader_election,
            sharding: file.sharding,
            shutdown_grace: file.shutdown_grace.unwrap_or(HumanDuration::secs(20)).0,
            start_jitter: file.start_jitter.map_or(default_jitter, |jitter| jitter.0),
            watchers,
            sections,
            source: Arc::new(source.clone()),
        })
    }

    /// The JSON Schema of the file, with the handlers and sections of `registry`.
    pub fn schema(registry: &Registry) -> Value {
        registry.scoped(|| {
            let mut generator = schemars::generate::SchemaSettings::draft07().into_generator();
            let sections = Plugin::<dyn AnySection>::schemas(&mut generator);
            let mut schema = generator.into_root_schema_for::<File>().to_value();
            for (key, section) in sections {
                schema["properties"][key] = section.to_value();
            }
            schema["patternProperties"] = serde_json::json!({"^x-": {}});
            schema
        })
    }
}

/// Names go into state, logs, metrics and flags.
fn check_name(name: &str) -> Result<(), Invalid> {
    let is_allowed = |character: char| character.is_alphanumeric() || "-_.".contains(character);
    if name.starts_with(char::is_alphanumeric) && name.len() <= 320 && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Invalid::at("name", format!("`{name}` is not a name: use letters and digits, then also `-`, `_` and `.`")))
}

#[cfg(test)]
mod tests;
