//! The AWS emulator.

use tokio::sync::OnceCell;

use super::wait_listening;
use crate::process::isolated;
use crate::{Port, Process, background, install};

/// `moto_server`, which serves all AWS services on one port and accepts any keys.
pub struct Moto {
    process: Process,
    port: Port,
}

impl Moto {
    /// Variables that give an AWS SDK static keys and a region.
    pub const ENV: [(&str, &str); 3] =
        [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test"), ("AWS_REGION", "us-east-1")];

    /// The one that all tests of this process share. Keep to [`unique`](crate::unique) names in it.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Moto> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    /// A private one. Each start costs seconds of CPU.
    pub async fn start() -> Self {
        let (program, port) = (background::install(install::moto).await, Port::reserve());
        let process = Process::spawn_server(isolated(program).args(["-H", "127.0.0.1", "-p", &port.to_string()]));
        wait_listening(&process, &port).await;
        Self { process, port }
    }

    /// `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// For its log and for signals.
    pub fn process(&self) -> &Process {
        &self.process
    }
}
