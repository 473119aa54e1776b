//! `--controllers`: which of the file's watchers run.

use std::sync::Arc;

use crate::{
    config::WatcherSpec,
    settings::{FileError, did_you_mean},
};

#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct Controllers {
    /// The watchers to run: NAME runs one, -NAME does not, and * runs the rest unless they say `enabled: false`
    #[arg(long, value_delimiter = ',', default_value = "*", allow_hyphen_values = true, value_name = "LIST")]
    controllers: Vec<String>,
}

impl Controllers {
    /// As in kube-controller-manager, the first item that names a watcher decides.
    pub fn select(&self, watchers: &[Arc<WatcherSpec>]) -> Result<Vec<Arc<WatcherSpec>>, FileError> {
        let items = || {
            self.controllers
                .iter()
                .map(|item| item.trim())
                .map(|item| item.strip_prefix('-').map_or((item, true), |name| (name, false)))
        };
        let names = || watchers.iter().flat_map(|watcher| watcher.names());
        if let Some((unknown, _)) = items().find(|item| *item != ("*", true) && names().all(|name| name != item.0)) {
            return Err(FileError(format!(
                "--controllers: no watcher is named `{unknown}`{}",
                did_you_mean(unknown, names())
            )));
        }
        let runs = |watcher: &WatcherSpec| match items().find(|(name, _)| watcher.names().any(|own| own == *name)) {
            Some((_, runs)) => runs,
            None => !watcher.off_by_default && items().any(|(name, _)| name == "*"),
        };
        Ok(watchers.iter().filter(|watcher| runs(watcher)).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(list: &str) -> Result<Vec<String>, FileError> {
        let watchers = [("node", false), ("route", false), ("extra", true)].map(|(name, off_by_default)| {
            let aliases = vec![format!("old-{name}")];
            Arc::new(WatcherSpec { name: name.into(), aliases, off_by_default, ..WatcherSpec::default() })
        });
        let selected = Controllers { controllers: list.split(',').map(str::to_owned).collect() }.select(&watchers)?;
        Ok(selected.iter().map(|watcher| watcher.name.to_string()).collect())
    }

    #[test]
    fn the_first_match_decides() {
        assert_eq!(select("*").unwrap(), ["node", "route"]);
        assert_eq!(select("*,-route").unwrap(), ["node"]);
        assert_eq!(select("-route").unwrap(), [] as [&str; 0]);
        assert_eq!(select("route,-route").unwrap(), ["route"]);
        assert_eq!(select("*,extra").unwrap(), ["node", "route", "extra"]);
        assert_eq!(select("-old-route,route,old-extra").unwrap(), ["extra"]);
        assert!(select("rout").unwrap_err().0.contains("did you mean `route`?"));
    }
}
