//! A real Kubernetes control plane, and a client for it.

mod api;
mod control_plane;
mod crd;
mod endpoint;
mod etcd;
mod lease;
mod rbac;
mod resource;

pub use api::Api;
pub use control_plane::ControlPlane;
pub use crd::Crd;
pub use endpoint::{Credential, Endpoint};
pub use etcd::Snapshot;
pub use lease::marks;
pub use resource::Resource;
