//! The private socket through which commands find the process that runs a file.
//!
//! On Linux it has an abstract name, so a read-only root needs no volume and a crash leaves nothing behind. Such a
//! name has no permissions, so each end checks who the other is.

use std::{
    io,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
    time::Duration,
};

use axum::Router;
use tokio::{
    net::{UnixListener, UnixStream, unix::UCred},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

/// How many processes on one host can run the same file and still be found.
const SLOTS: u32 = 16;
const IS_ABSTRACT: bool = cfg!(target_os = "linux");

fn addresses(file: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    // The file itself may be a symlink, whose target changes at each update of a ConfigMap.
    let file = std::path::absolute(file)?;
    let dir = file.parent().unwrap_or(&file).canonicalize()?;
    let digest = xxhash_rust::xxh3::xxh3_64(dir.join(file.file_name().unwrap_or_default()).as_os_str().as_bytes());
    Ok((0..SLOTS).map(move |slot| match format!("crwatcher-{digest:016x}-{slot}") {
        name if IS_ABSTRACT => format!("\0{name}").into(),
        name => std::env::temp_dir().join(name),
    }))
}

pub(super) async fn bind(file: &Path) -> anyhow::Result<UnixListener> {
    for address in addresses(file)? {
        if !IS_ABSTRACT && UnixStream::connect(&address).await.is_err() {
            _ = std::fs::remove_file(&address);
        }
        match UnixListener::bind(&address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return Ok(bound?),
        }
    }
    anyhow::bail!("{SLOTS} processes run this file already")
}

pub(super) async fn serve(listener: UnixListener, router: Router) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted.and_then(|(stream, _)| Ok((ends(&stream)?, stream))) {
                Ok(((own, peer), stream)) if admits(own, peer) => {
                    connections.spawn(crate::transport::server::requests(stream, router.clone(), CancellationToken::new()));
                }
                Ok(_) => tracing::debug!("refused another user, or another container, at the private socket"),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

/// The processes that run `file` and would serve us, each with its id.
pub(super) async fn find(file: &Path) -> Vec<(i32, PathBuf)> {
    let mut found = Vec::new();
    for address in addresses(file).into_iter().flatten() {
        found.extend(connect(&address).await.ok().map(|(pid, _)| (pid, address)));
    }
    found
}

pub(super) async fn connect(address: &Path) -> io::Result<(i32, UnixStream)> {
    let stream = UnixStream::connect(address).await?;
    match ends(&stream)? {
        (own, server) if admits(server, own) => Ok((server.pid, stream)),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

#[derive(Clone, Copy)]
struct Party {
    uid: u32,
    /// 0 for a process outside our PID namespace, such as another container of the pod.
    pid: i32,
}

/// This process and the other.
fn ends(stream: &UnixStream) -> io::Result<(Party, Party)> {
    let party = |who: UCred| Party { uid: who.uid(), pid: who.pid().unwrap_or(-1) };
    Ok((party(UnixStream::pair()?.0.peer_cred()?), party(stream.peer_cred()?)))
}

fn admits(server: Party, client: Party) -> bool {
    (client.uid == server.uid || client.uid == 0) && client.pid != 0 && server.pid != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serves_its_own_user_and_root_within_its_container() {
        let admits = |uid, pid| admits(Party { uid: 1000, pid: 7 }, Party { uid, pid });
        assert!(admits(1000, 8) && admits(0, 8));
        assert!(!admits(1001, 8) && !admits(1000, 0) && !admits(0, 0));
    }
}
