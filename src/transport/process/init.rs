//! The duties of PID 1.

use std::{io, os::unix::process::CommandExt as _, process::Command};

use futures::{StreamExt as _, stream};
use nix::{
    errno::Errno,
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use tokio::signal::unix::{SignalKind, signal};

const FORWARDED: [Signal; 6] =
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

/// Call this first, outside any runtime. Unless this process is PID 1, it does nothing.
///
/// PID 1 inherits every orphan and must reap it, but waiting for any child would steal the exit statuses that tokio
/// and other libraries wait for. So PID 1 starts this program again as its child, forwards signals to it, reaps all
/// else, and exits as the child does. It returns only if the child cannot be started.
pub fn reap_orphans() -> io::Result<()> {
    if std::process::id() != 1 {
        return Ok(());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    std::process::exit(runtime.block_on(supervise())?)
}

async fn supervise() -> io::Result<i32> {
    let listen = |kind: Signal| {
        let mut listener = signal(SignalKind::from_raw(kind as i32))?;
        Ok(stream::poll_fn(move |context| listener.poll_recv(context)).map(move |()| kind))
    };
    let listeners: io::Result<Vec<_>> = FORWARDED.into_iter().chain([Signal::SIGCHLD]).map(listen).collect();
    let mut signals = stream::select_all(listeners?);

    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_else(|_| name.clone().into());
    // In our group it would get a terminal's Ctrl-C twice, and a second signal means "stop at once".
    let child = Command::new(program).arg0(name).args(arguments).process_group(0).spawn()?;
    let child = Pid::from_raw(child.id().cast_signed());

    while let Some(signal) = signals.next().await {
        if signal != Signal::SIGCHLD {
            _ = kill(child, signal);
        } else if let Some(status) = reap(child) {
            return Ok(status);
        }
    }
    Err(io::Error::other("signals can no longer be received"))
}

/// Reaps all that have ended, and gives the exit status of `child` if it is among them.
fn reap(child: Pid) -> Option<i32> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, code)) if pid == child => return Some(code),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == child => return Some(128 + signal as i32),
            Ok(WaitStatus::StillAlive) => return None,
            // It was reaped with a status that nix cannot name.
            Err(Errno::ECHILD) => return Some(1),
            _ => {}
        }
    }
}
