//! Kubernetes' own controllers.

use std::ops::Deref;

use crate::process::isolated;
use crate::{ControlPlane, Process, background, install};

/// `kube-controller-manager`, for garbage collection, namespace deletion, or as a rival for a Lease. Derefs to its
/// [`Process`].
pub struct ControllerManager(Process);

impl ControllerManager {
    /// Starts one as an administrator, with no listener. Leader election is off unless `args` has `--leader-elect=true`.
    /// Name what you need, as in `--controllers=garbagecollector,namespace`, and wait for its effect. It acts on the
    /// whole cluster, and notices a new CRD only every 30 s, so install those first.
    pub async fn start(cluster: &ControlPlane, args: &[&str]) -> Self {
        let mut command = isolated(background::install(install::controller_manager).await);
        command.arg("--kubeconfig").arg(cluster.kubeconfig()).args(["--secure-port=0", "--leader-elect=false"]);
        let process = Process::spawn_server(command.args(args).env("GOGC", "400"));
        process.wait_log("\"Starting\" version").await;
        Self(process)
    }
}

impl Deref for ControllerManager {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}
