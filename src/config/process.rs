//! Settings of the process as a whole. A reload does not change them.

use std::{net::SocketAddr, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{handler::Permission, settings::Invalid, transport::server::ServerTls};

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

pub(super) fn validate(admin: Option<&Admin>) -> Result<(), Invalid> {
    admin.map_or(Ok(()), Admin::validate).map_err(|invalid| invalid.under("admin"))
}
