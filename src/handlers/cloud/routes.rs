//! The capability behind `cloud-route`: the routes that carry Pods' traffic to their Nodes.

use async_trait::async_trait;
pub use ipnet::IpNet;
use serde::Serialize;

use super::ProviderResult;
use crate::Object;

/// Reports and changes one routing table. Any call may be cut short and repeated.
#[async_trait]
pub trait Routes: Send + Sync + 'static {
    /// What a route to this Node has as its target, with no I/O. The default is the Node's name. After an error, the
    /// routes that the Node has are kept.
    fn target(&self, node: &Object, _destination: IpNet) -> ProviderResult<String> {
        Ok(node.name().to_owned())
    }

    /// Every route, from all pages, whoever owns it.
    async fn list(&self) -> ProviderResult<Vec<Route>>;

    /// `route` has no id yet; where it needs a name, the Node's UID is a good start.
    async fn create(&self, route: &Route, node: &Object) -> ProviderResult<()>;

    /// A route that is gone already is a success.
    async fn delete(&self, route: &Route) -> ProviderResult<()>;
}

/// An entry of a routing table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Route {
    /// What the cloud calls it, if anything.
    pub id: Option<String>,
    pub destination: IpNet,
    /// As [`Routes::target`] gives it.
    pub target: String,
    /// Its target no longer exists.
    pub blackhole: bool,
}
