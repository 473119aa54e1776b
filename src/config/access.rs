//! All that a file needs from the API server, for `crwatcher rbac` and `check --cluster`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use super::{Config, ServiceAccount, WatcherSpec};
use crate::handler::Permission;

/// One verb on one resource: the unit that RBAC grants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Access {
    /// `None`: in the whole cluster.
    pub namespace: Option<String>,
    pub group: String,
    /// A plural, perhaps with a subresource.
    pub resource: String,
    /// `None`: every object.
    pub name: Option<String>,
    pub verb: &'static str,
}

impl Config {
    /// What the process needs apart from its watchers. `own_namespace` is the one that it runs in.
    fn process_permissions(&self, own_namespace: &str) -> Vec<Permission> {
        let mut needs = self.admin.permissions();
        for section in &self.sections.0 {
            needs.extend(section.permissions());
        }
        needs.extend(
            self.leader_election.iter().flat_map(|election| election.permissions(self.sharding, own_namespace)),
        );
        needs
    }

    /// The least access that runs `watchers`, by the account that needs it. `None` is the process's own.
    pub fn access(
        &self,
        watchers: &[Arc<WatcherSpec>],
        own_namespace: &str,
    ) -> BTreeMap<Option<ServiceAccount>, BTreeSet<Access>> {
        let mut needs = BTreeMap::from([(None, self.process_permissions(own_namespace))]);
        for watcher in watchers {
            needs.entry(watcher.service_account.clone()).or_default().extend(watcher.permissions(&self.sections));
            if let Some(ServiceAccount { namespace, name }) = &watcher.service_account {
                let impersonate = Permission::new("", "serviceaccounts", &["impersonate"]);
                needs.entry(None).or_default().push(impersonate.in_namespace(namespace).named(name));
            }
        }
        needs.into_iter().map(|(account, needs)| (account, least(&needs))).collect()
    }
}

/// Splits `needs` into units, without those that a wider one covers.
fn least(needs: &[Permission]) -> BTreeSet<Access> {
    let each = |list: &[String]| list.iter().cloned().map(Some).collect::<Vec<_>>();
    let mut all = BTreeSet::new();
    for need in needs {
        let names = if need.names.is_empty() { vec![None] } else { each(&need.names) };
        for namespace in need.namespaces.as_deref().map_or(vec![None], each) {
            for name in &names {
                all.extend(need.verbs.iter().map(|verb| Access {
                    namespace: namespace.clone(),
                    group: need.group.clone(),
                    resource: need.resource.clone(),
                    name: name.clone(),
                    verb,
                }));
            }
        }
    }
    let is_covered = |access: &Access| {
        let wider = [(None, None), (None, access.name.clone()), (access.namespace.clone(), None)];
        (wider.into_iter().map(|(namespace, name)| Access { namespace, name, ..access.clone() }))
            .any(|wider| wider != *access && all.contains(&wider))
    };
    all.iter().filter(|access| !is_covered(access)).cloned().collect()
}

impl Access {
    /// The plural and the subresource, which may be empty.
    pub fn resource_parts(&self) -> (&str, &str) {
        self.resource.split_once('/').unwrap_or((&self.resource, ""))
    }
}

/// As `kubectl auth can-i` takes it.
impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plural, subresource) = self.resource_parts();
        write!(f, "{} {plural}", self.verb)?;
        let name = self.name.as_deref().unwrap_or_default();
        for (sign, part) in [(".", self.group.as_str()), ("/", name), (" --subresource ", subresource)] {
            if !part.is_empty() {
                write!(f, "{sign}{part}")?;
            }
        }
        match &self.namespace {
            Some(namespace) => write!(f, " in namespace {namespace}"),
            None => f.write_str(" in the whole cluster"),
        }
    }
}
