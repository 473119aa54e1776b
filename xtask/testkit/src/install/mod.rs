//! Getting the servers. Each function blocks, shows its progress on stderr, installs once per user under
//! `$XDG_CACHE_HOME/crwatcher`, needs no root, and is safe to call from many threads and processes at once.

mod cache;
mod download;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use cache::{installed, run};

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.4.16";
const KOPF: &str = "1.45";
const MOTO: &str = "5.1.22";

/// The folder that holds `etcd`, `kube-apiserver` and `kubectl`: `KUBEBUILDER_ASSETS` if set, else from conda-forge if
/// micromamba is there, else the envtest archive.
pub fn kubernetes() -> Result<PathBuf> {
    match std::env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty()) {
        Some(dir) => {
            let dir = std::path::absolute(dir)?;
            for name in ["etcd", "kube-apiserver", "kubectl"] {
                ensure!(dir.join(name).is_file(), "KUBEBUILDER_ASSETS is {}, which has no {name}", dir.display());
            }
            Ok(dir)
        }
        None if has_micromamba() => kubernetes_from_conda(),
        None => installed(&format!("envtest-{}", download::VERSION), download::envtest),
    }
}

/// `kube-controller-manager`: beside the API server, else from conda-forge, else from the Kubernetes release.
pub fn controller_manager() -> Result<PathBuf> {
    const NAME: &str = "kube-controller-manager";
    let dir = match kubernetes()? {
        dir if dir.join(NAME).is_file() => dir,
        _ if has_micromamba() => kubernetes_from_conda()?,
        _ => installed(&format!("{NAME}-{}", download::VERSION), download::controller_manager)?,
    };
    Ok(dir.join(NAME))
}

/// `moto_server`, the AWS emulator: from conda-forge if micromamba is there, else from PyPI into a venv.
pub fn moto() -> Result<PathBuf> {
    let dir = installed(&format!("moto-{MOTO}"), |dir| {
        if has_micromamba() {
            return conda(dir, &[format!("moto={MOTO}")]);
        }
        pip(dir, &format!("moto[server]=={MOTO}"))
    })?;
    Ok(dir.join("env/bin/moto_server"))
}

/// `kopf`, a peer in the benchmark: from PyPI into a venv.
pub fn kopf() -> Result<PathBuf> {
    Ok(installed(&format!("kopf-{KOPF}"), |dir| pip(dir, &format!("kopf=={KOPF}.*")))?.join("env/bin/kopf"))
}

/// `nats-server`: from `PATH`, else Debian's package, unpacked in the cache.
pub fn nats() -> Result<PathBuf> {
    if let Some(path) = on_path("nats-server") {
        return Ok(path);
    }
    on_path("apt-get").context("nats-server is not on PATH, and there is no apt-get to fetch it: please install it")?;
    Ok(installed("nats-server", |dir| unpack_debian_package("nats-server", dir))?.join("usr/sbin/nats-server"))
}

fn kubernetes_from_conda() -> Result<PathBuf> {
    let packages =
        [format!("kubernetes-server={KUBERNETES}"), format!("kubernetes-client={KUBERNETES}"), format!("etcd={ETCD}")];
    Ok(installed(&format!("kubernetes-{KUBERNETES}-etcd-{ETCD}"), |dir| conda(dir, &packages))?.join("env/bin"))
}

fn conda(dir: &Path, packages: &[String]) -> Result<()> {
    let options = ["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
    run(Command::new("micromamba").args(options).arg(dir.join("env")).args(packages))
}

fn pip(dir: &Path, requirement: &str) -> Result<()> {
    run(Command::new("python3").args(["-m", "venv"]).arg(dir.join("env")))?;
    run(Command::new(dir.join("env/bin/pip")).args(["install", requirement]))
}

fn unpack_debian_package(package: &str, dir: &Path) -> Result<()> {
    // Package lists of our own: the system's may be stale or absent, and only root can update those.
    let work = crate::temp_dir();
    let lists = work.path().join("lists");
    fs::create_dir_all(lists.join("partial"))?;
    for action in [&["update"][..], &["download", package]] {
        run(Command::new("apt-get")
            .args(["-o", &format!("Dir::State::Lists={}", lists.display())])
            .args(["-o", &format!("Dir::Cache={}", work.path().display())])
            .args(action)
            .current_dir(&work))?;
    }
    let deb = (fs::read_dir(&work)?.flatten().map(|entry| entry.path()))
        .find(|path| path.extension().is_some_and(|extension| extension == "deb"))
        .context("apt-get downloaded no package")?;
    run(Command::new("dpkg").arg("-x").arg(deb).arg(dir))
}

fn has_micromamba() -> bool {
    on_path("micromamba").is_some()
}

fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}
