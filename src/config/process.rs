//! Settings of the process as a whole. A reload does not change them.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::{HumanDuration, Invalid};
use crate::{handler::Permission, transport::server::ServerTls};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct State {
    /// Where to keep what each handler has accepted. The default is CRWATCHER_STATE_DIR.
    pub dir: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Admin {
    /// Serves /healthz, /readyz and /metrics.
    pub listen: Option<SocketAddr>,
    /// Serves /configz, `status`, `tail` and `confirm`. It must be a loopback address.
    pub local: Option<SocketAddr>,
    /// Makes `listen` HTTPS.
    pub tls: Option<ServerTls>,
    /// Has the API server authenticate and authorise callers of `listen`, health paths aside. It needs `tls`.
    #[serde(default)]
    pub authorize: bool,
}

impl Admin {
    pub(super) fn permissions(&self) -> Vec<Permission> {
        let reviews = [("authentication.k8s.io", "tokenreviews"), ("authorization.k8s.io", "subjectaccessreviews")];
        let needed = reviews.into_iter().filter(|_| self.authorize);
        needed.map(|(group, resource)| Permission::new(group, resource, &["create"])).collect()
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.local.is_some_and(|local| !local.ip().is_loopback()) {
            Err(Invalid::at("local", "it must be a loopback address, such as 127.0.0.1:9798"))
        } else if self.local.is_some_and(|local| local.port() != 0) && self.local == self.listen {
            Err(Invalid::at("local", "it must differ from `listen`"))
        } else if self.authorize && self.tls.is_none() {
            Err(Invalid::at("authorize", "it needs `tls`, or callers' tokens would travel in the clear"))
        } else if self.tls.is_some() && self.listen.is_none() {
            Err(Invalid::at("tls", "it applies to `listen`, which is not set"))
        } else {
            Ok(())
        }
    }
}

/// Only the replica that holds this Lease runs handlers.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct LeaderElection {
    /// The default is the pod's own, or the kubeconfig context's.
    pub namespace: Option<String>,
    pub name: String,
    pub lease_duration: HumanDuration,
    pub renew_deadline: HumanDuration,
    pub retry_period: HumanDuration,
}

impl Default for LeaderElection {
    fn default() -> Self {
        let [lease_duration, renew_deadline, retry_period] = [15, 10, 2].map(HumanDuration::secs);
        Self { namespace: None, name: "crwatcher".into(), lease_duration, renew_deadline, retry_period }
    }
}

/// Spreads the objects over the replicas of a StatefulSet.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sharding {
    pub count: NonZeroU32,
}

pub(super) fn validate(
    admin: Option<&Admin>,
    _election: Option<&LeaderElection>,
    _sharding: Option<&Sharding>,
) -> Result<(), Invalid> {
    admin.map_or(Ok(()), Admin::validate).map_err(|invalid| invalid.under("admin"))
}
