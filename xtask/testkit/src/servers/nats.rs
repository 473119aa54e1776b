//! The NATS server.

use std::process::Command;

use tempfile::TempDir;

use crate::process::isolated;
use crate::{Port, Process, background, install, temp_dir};

/// `nats-server`, with a temporary JetStream store.
pub struct Nats {
    process: Process,
    command: Command,
    port: Port,
    _store: TempDir,
}

impl Nats {
    /// Starts one with more arguments, such as `-js`, `--auth TOKEN` or `-c FILE`.
    pub async fn start(args: &[&str]) -> Self {
        let (port, store) = (Port::reserve(), temp_dir());
        let mut command = isolated(background::install(install::nats).await);
        command.args(["-a", "127.0.0.1", "-p", &port.to_string(), "-sd"]).arg(store.path()).args(args);
        Self { process: spawn(&mut command).await, command, port, _store: store }
    }

    /// `nats://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// For its log and for signals.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Kills it. The port and the store are kept.
    pub async fn stop(&self) {
        self.process.kill().await;
    }

    /// Kills it if it runs, and starts it again on the same port and store.
    pub async fn restart(&mut self) {
        self.stop().await;
        self.process = spawn(&mut self.command).await;
    }
}

async fn spawn(command: &mut Command) -> Process {
    let process = Process::spawn_server(command);
    process.wait_log("Server is ready").await;
    process
}
