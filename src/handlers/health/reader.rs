//! Reads single objects from one cluster.

use std::{collections::HashMap, sync::Arc};

use anyhow::anyhow;
use parking_lot::Mutex;

use crate::{
    Key, Object,
    cluster::{ApiError, Cluster, Resource, ResourceRef},
};

/// Cloning is cheap.
#[derive(Clone)]
pub(super) struct Reader {
    cluster: Cluster,
    is_remote: bool,
    resources: Arc<Mutex<HashMap<ResourceRef, Resource>>>,
}

impl Reader {
    pub fn new(cluster: Cluster, is_remote: bool) -> Self {
        Self { cluster, is_remote, resources: Arc::default() }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub async fn resolve(&self, wanted: &ResourceRef) -> anyhow::Result<Resource> {
        if let Some(known) = self.resources.lock().get(wanted) {
            return Ok(known.clone());
        }
        let found = self.cluster.resolve(wanted).await.map_err(|error| self.explain(error))?;
        self.resources.lock().insert(wanted.clone(), found.clone());
        Ok(found)
    }

    /// A Secret has its real values.
    pub async fn get(&self, resource: &Resource, key: &Key) -> anyhow::Result<Option<Object>> {
        let found = self.cluster.get(resource, key).await;
        found.map_err(|error| self.explain(error).context(format!("cannot get {} {key}", resource.api.kind)))
    }

    /// A remote server's own words stay out of the status: it has been sent a credential, and could repeat it.
    fn explain(&self, error: ApiError) -> anyhow::Error {
        match error.code().and_then(|code| http::StatusCode::from_u16(code).ok()) {
            Some(status) if self.is_remote => anyhow!("the remote API server answered {status}"),
            _ => error.into(),
        }
    }
}
