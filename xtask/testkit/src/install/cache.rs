//! The per-user cache of installed servers.

use std::fs::{self, File};
use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The folder `name` in the cache, which `install` fills the first time.
pub(super) fn installed(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = (std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute()))
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .context("no home directory: set XDG_CACHE_HOME")?;
    installed_in(&cache.join("crwatcher"), name, install)
}

pub(super) fn installed_in(cache: &Path, name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    // Conda prefixes and venvs cannot be renamed into place, so a marker says that an install is whole.
    let dir = cache.join(name);
    let marker = dir.join(".installed");
    if marker.exists() {
        return Ok(dir);
    }
    fs::create_dir_all(cache).with_context(|| format!("create {}", cache.display()))?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    if lock.try_lock().is_err() {
        progress(&format!("Waiting for another install of {name}"));
        lock.lock()?;
    }
    if !marker.exists() {
        progress(&format!("Installing {name} in {}", dir.display()));
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir(&dir)?;
        if let Err(error) = install(&dir) {
            let _ = fs::remove_dir_all(&dir);
            return Err(error.context(format!("cannot install {name}")));
        }
        File::create(marker)?;
    }
    Ok(dir)
}

/// Unlike `eprintln!`, this shows while a test's output is captured.
fn progress(line: &str) {
    let _ = writeln!(stderr(), "{line}");
}

/// Runs an installer with all its output on stderr.
pub(super) fn run(command: &mut Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).stdout(stderr()).status();
    let status = status.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}
