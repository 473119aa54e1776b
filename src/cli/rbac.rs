//! `crwatcher rbac`: the least roles that run a file.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{ConfigFile, print};
use crate::{
    Registry,
    config::{Access, ServiceAccount},
    manager::Controllers,
};

const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    controllers: Controllers,
    /// The service account that crwatcher runs as
    #[arg(long, value_name = "NAMESPACE/NAME")]
    service_account: ServiceAccount,
    /// The name of the roles and bindings [default: crwatcher:NAMESPACE:NAME]
    #[arg(long)]
    name: Option<String>,
}

impl Options {
    pub fn run(self, registry: &Registry) -> anyhow::Result<()> {
        let config = self.file.load(registry)?;
        let own = &self.service_account;
        let base = self.name.unwrap_or_else(|| format!("crwatcher:{}:{}", own.namespace, own.name));
        let mut documents = Vec::new();
        for (account, access) in config.access(&self.controllers.select(&config.watchers)?, &own.namespace) {
            // Two instances may act as one account, and must not overwrite each other's roles.
            let name = account.as_ref().map_or(base.clone(), |it| format!("{base}:as:{}:{}", it.namespace, it.name));
            for (namespace, access) in grouped(access.iter().map(|access| (access.namespace.as_deref(), access))) {
                for document in role_and_binding(&name, namespace, account.as_ref().unwrap_or(own), &access) {
                    documents.push(serde_saphyr::to_string(&document)?);
                }
            }
        }
        Ok(print(&documents.join("---\n"))?)
    }
}

fn role_and_binding(
    name: &str,
    namespace: Option<&str>,
    account: &ServiceAccount,
    access: &BTreeSet<&Access>,
) -> [Value; 2] {
    let (kind, metadata) = match namespace {
        Some(namespace) => ("Role", json!({"name": name, "namespace": namespace})),
        None => ("ClusterRole", json!({"name": name})),
    };
    let api_version = format!("{RBAC}/v1");
    [
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": rules(access)}),
        json!({
            "apiVersion": api_version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": account.name, "namespace": account.namespace}],
        }),
    ]
}

/// A rule grants every combination of its lists, so only what agrees in all other parts is merged.
fn rules(access: &BTreeSet<&Access>) -> Vec<Value> {
    let verbs = grouped(access.iter().map(|it| ((&it.group, &it.resource, &it.name), it.verb)));
    let names =
        grouped(verbs.iter().map(|((group, resource, name), verbs)| ((group, resource, verbs, name.is_some()), name)));
    let resources = grouped(names.iter().map(|((group, resource, verbs, _), names)| ((group, names, verbs), resource)));
    (resources.into_iter())
        .map(|((group, names, verbs), resources)| {
            let mut rule = json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
            if names.iter().all(|name| name.is_some()) {
                rule["resourceNames"] = json!(names);
            }
            rule
        })
        .collect()
}

fn grouped<K: Ord, V: Ord>(pairs: impl Iterator<Item = (K, V)>) -> BTreeMap<K, BTreeSet<V>> {
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for (key, value) in pairs {
        groups.entry(key).or_default().insert(value);
    }
    groups
}
