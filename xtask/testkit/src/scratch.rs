//! Temporary directories, and clean-up that outlives this process.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

/// A shell that runs a script if this process ends without dropping the janitor.
///
/// Statics have no destructors and SIGKILL runs none, but the kernel always closes the pipe that the shell reads.
pub(crate) struct Janitor(Child);

impl Janitor {
    pub(crate) fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        let shell = Command::new("/bin/sh")
            .args(["-c", &format!("read -r dismissed || {{ {script}; }}"), "janitor"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0) // Out of reach of Ctrl-C.
            .spawn();
        Self(shell.expect("start /bin/sh"))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = self.0.stdin.as_mut().map(|pipe| pipe.write_all(b"\n"));
        let _ = self.0.wait();
    }
}

static ROOT: LazyLock<(PathBuf, Janitor)> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("crwatcher-").tempdir().expect("create a temporary directory").keep();
    // The pause lets the other janitors end the processes that still write here.
    let janitor = Janitor::new(r#"sleep 1; rm -rf -- "$1""#, &root);
    (root, janitor)
});

/// A directory that goes when dropped, or else when this process ends.
pub fn temp_dir() -> TempDir {
    tempfile::Builder::new().prefix("t").tempdir_in(&ROOT.0).expect("create a temporary directory")
}

/// `prefix-` and a random suffix: a valid name for most things.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:010x}", fastrand::u64(..1 << 40))
}

/// Writes a file, with its parent directories.
pub(crate) fn write(dir: &Path, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
    let path = dir.join(name);
    std::fs::create_dir_all(path.parent().unwrap_or(dir))
        .and_then(|()| std::fs::write(&path, content))
        .unwrap_or_else(|error| panic!("write {}: {error}", path.display()));
    path
}
