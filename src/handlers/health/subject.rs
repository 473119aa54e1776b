//! What a check can look at.

use anyhow::{Context as _, ensure};

use super::{
    Health,
    config::{CheckKeys, reach},
    reader::Reader,
};
use crate::{
    Context, Key, Object,
    cluster::{Cluster, ResourceRef},
    expr::{Scope, Template},
    handler::Permission,
    source::{Namespaces, is_dns_name},
};

/// The checked object, and the cluster and namespace that the check's entry points at.
pub struct Subject<'a> {
    health: &'a Health,
    keys: &'a CheckKeys,
    object: &'a Object,
    scope: &'a Scope<'a>,
    remote: Option<Reader>,
    namespace: Option<String>,
}

impl<'a> Subject<'a> {
    pub(super) async fn new(
        health: &'a Health,
        keys: &'a CheckKeys,
        object: &'a Object,
        scope: &'a Scope<'a>,
    ) -> anyhow::Result<Self> {
        let namespace = |given: Option<&Template>| {
            let Some(name) = given.map(|template| template.render(scope)).transpose()? else {
                return Ok(object.namespace().map(str::to_owned));
            };
            ensure!(is_dns_name(&name), "{name:.80?} is not a namespace's name");
            Ok(Some(name))
        };
        let mut remote = None;
        if let Some(kubeconfig) = keys.kubeconfig.as_deref() {
            let home = namespace(kubeconfig.namespace.as_ref())?.context("`kubeconfig` needs a `namespace`")?;
            let secret = key(Some(&home), &kubeconfig.secret.render(scope)?)?;
            remote = Some(
                health
                    .remotes
                    .connect(health.local.reader(&health.context)?, &secret, kubeconfig.key.as_deref())
                    .await?,
            );
        }
        Ok(Self { health, keys, object, scope, remote, namespace: namespace(keys.namespace.as_ref())? })
    }

    pub fn object(&self) -> &Object {
        self.object
    }

    /// For the check's own expressions and templates.
    pub fn scope(&self) -> &Scope<'a> {
        self.scope
    }

    pub fn context(&self) -> &Context {
        &self.health.context
    }

    /// The check's `namespace`, or else the object's.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// That of the check's `kubeconfig`, or else the local one.
    pub fn cluster(&self) -> anyhow::Result<&Cluster> {
        self.remote.as_ref().map_or_else(|| self.context().cluster(), |remote| Ok(remote.cluster()))
    }

    /// The object of this name in [`namespace`](Self::namespace), or `None` if there is none.
    ///
    /// In the local cluster it comes from a shared watch, and any change to it has the checks run again. A Secret
    /// has its real values, so keep them out of details.
    pub async fn read(&self, resource: &ResourceRef, name: &str) -> anyhow::Result<Option<Object>> {
        let reader = match &self.remote {
            Some(remote) => remote,
            None => self.health.local.reader(self.context())?,
        };
        let served = reader.resolve(resource).await?;
        let missing = || format!("the check needs a `namespace` in which to look for {resource}");
        let key = key(served.namespaced.then(|| self.namespace().with_context(missing)).transpose()?, name)?;
        if self.remote.is_none() {
            let namespaces = reach(self.keys.namespace.as_ref(), self.context().watched());
            let mirror = self.health.local.watch(self.context(), resource, namespaces, &key, self.object.key())?;
            // A watch that is failing may be stale, so the server is asked instead.
            if mirror.synced().await.is_ok() && mirror.error().is_none() {
                return Ok(mirror.get(&key));
            }
        }
        reader.get(&served, &key).await
    }

    /// What [`read`](Self::read) needs.
    pub fn to_read(resource: &ResourceRef, namespaces: &Namespaces) -> Vec<Permission> {
        vec![Permission::new(&resource.group, &resource.plural, &["get", "list", "watch"]).within(namespaces)]
    }
}

fn key(namespace: Option<&str>, name: &str) -> anyhow::Result<Key> {
    ensure!(!matches!(name, "" | "." | "..") && !name.contains('/'), "{name:.80?} is not an object's name");
    Ok(Key::new(namespace, name))
}
