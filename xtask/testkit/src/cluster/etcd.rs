//! One etcd on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::process::isolated;
use crate::servers::wait_listening;
use crate::{Port, Process, temp_dir};

/// etcd's data at one moment.
pub struct Snapshot(TempDir);

pub(super) struct Etcd {
    process: Process,
    program: PathBuf,
    client_port: Port,
    peer_port: Port,
    data: TempDir,
}

impl Etcd {
    pub(super) async fn start(program: PathBuf) -> Self {
        let (client_port, peer_port, data) = (Port::reserve(), Port::reserve(), temp_dir());
        let process = spawn(&program, &client_port, &peer_port, data.path()).await;
        Self { process, program, client_port, peer_port, data }
    }

    pub(super) fn url(&self) -> String {
        url(&self.client_port)
    }

    /// A copy of a paused etcd is what a crash would leave. That needs no etcdctl, which the envtest archive lacks.
    pub(super) async fn snapshot(&self) -> Snapshot {
        let snapshot = Snapshot(temp_dir());
        self.process.signal(Signal::SIGSTOP);
        copy_data(&self.data, &snapshot.0).await;
        self.process.signal(Signal::SIGCONT);
        snapshot
    }

    pub(super) async fn restore(&mut self, snapshot: &Snapshot) {
        self.process.kill().await;
        self.data = temp_dir();
        copy_data(&snapshot.0, &self.data).await;
        self.process = spawn(&self.program, &self.client_port, &self.peer_port, self.data.path()).await;
    }
}

fn url(port: &Port) -> String {
    format!("http://127.0.0.1:{port}")
}

async fn spawn(program: &Path, client_port: &Port, peer_port: &Port, data: &Path) -> Process {
    let (client, peer) = (url(client_port), url(peer_port));
    let process = Process::spawn_server(
        isolated(program)
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            .arg(format!("--initial-cluster=default={peer}"))
            .args(["--unsafe-no-fsync", "--logger=zap", "--log-level=error", "--data-dir"])
            .arg(data)
            .env("GOGC", "400"),
    );
    wait_listening(&process, client_port).await;
    process
}

async fn copy_data(from: &TempDir, to: &TempDir) {
    let copy = Process::spawn(Command::new("cp").arg("-Rp").arg(from.path().join("member")).arg(to.path()));
    assert_eq!(copy.wait_exit().await, 0, "cannot copy etcd's data");
}
