//! File operations that stay within one directory. Each path is walked name by name, and no symlink is followed.

use std::{
    fs::{File, Permissions},
    io::{self, Read as _, Write as _},
    os::unix::fs::PermissionsExt as _,
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, Flock, FlockArg, OFlag, openat, renameat},
    sys::stat::{Mode, SFlag, fstatat, mkdirat},
    unistd::{UnlinkatFlags, unlinkat},
};

use super::name::RelativePath;

/// One name is enough, since only the holder of the lock writes. At the top, it is easy to find after a crash.
const TEMPORARY: &str = ".crwatcher-tmp";

/// The directory, locked against the other handlers and processes that write to it.
pub(super) struct Disk(Flock<File>);

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Found {
    Nothing,
    Same,
    /// A file with other content or another mode, or a link.
    Different,
    Directory,
    /// One of the names above it is a file or a link.
    NoDirectory,
}

impl Disk {
    pub fn lock(dir: &Path) -> io::Result<Self> {
        Ok(Self(Flock::lock(File::open(dir)?, FlockArg::LockExclusive).map_err(|(_, errno)| errno)?))
    }

    /// Opens a file at the top.
    pub fn open(&self, name: &str, flags: OFlag) -> nix::Result<File> {
        open(&self.0, name, flags)
    }

    pub fn compare(&self, path: &RelativePath, content: &[u8], mode: u32) -> io::Result<Found> {
        let look = |parent: &File| {
            let stat = fstatat(parent, path.name(), AtFlags::AT_SYMLINK_NOFOLLOW)?;
            let kind = SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT;
            let may_match = kind == SFlag::S_IFREG
                && usize::try_from(stat.st_size) == Ok(content.len())
                && Mode::from_bits_truncate(stat.st_mode) == Mode::from_bits_truncate(mode as _);
            Ok((kind, may_match.then(|| open(parent, path.name(), OFlag::O_RDONLY)).transpose()?))
        };
        match self.in_parent(path, None, look) {
            Ok((_, Some(mut file))) => {
                let mut present = vec![0; content.len()];
                Ok(if file.read_exact(&mut present).is_ok() && present == content {
                    Found::Same
                } else {
                    Found::Different
                })
            }
            Ok((SFlag::S_IFDIR, _)) => Ok(Found::Directory),
            Ok(_) => Ok(Found::Different),
            Err(Errno::ENOENT) => Ok(Found::Nothing),
            Err(Errno::ENOTDIR | Errno::ELOOP) => Ok(Found::NoDirectory),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Replaces the file in one step. The directories that it had to make are added to `made`.
    pub fn write(
        &self,
        path: &RelativePath,
        content: &[u8],
        mode: u32,
        made: &mut Vec<RelativePath>,
    ) -> io::Result<()> {
        self.through_temporary(content, mode, |_| {
            Ok(self.in_parent(path, Some(made), |parent| renameat(&*self.0, TEMPORARY, parent, path.name()))?)
        })
    }

    /// Replaces a file at the top in one step, so that even a power cut leaves the old one or the new.
    pub fn write_durably(&self, name: &str, content: &[u8], mode: u32) -> io::Result<()> {
        self.through_temporary(content, mode, |file| {
            file.sync_all()?;
            renameat(&*self.0, TEMPORARY, &*self.0, name)?;
            self.0.sync_all()
        })
    }

    fn through_temporary(
        &self,
        content: &[u8],
        mode: u32,
        place: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let create = || self.open(TEMPORARY, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL);
        let mut file = create().or_else(|_| {
            self.remove_temporary();
            create()
        })?;
        let written = file.write_all(content).and_then(|()| file.set_permissions(Permissions::from_mode(mode)));
        written.and_then(|()| place(&file)).inspect_err(|_| self.remove_temporary())
    }

    /// A crash can leave it behind.
    pub fn remove_temporary(&self) {
        _ = unlinkat(&*self.0, TEMPORARY, UnlinkatFlags::NoRemoveDir);
    }

    /// Returns whether there was a file to remove.
    pub fn remove(&self, path: &RelativePath) -> io::Result<bool> {
        match self.in_parent(path, None, |parent| unlinkat(parent, path.name(), UnlinkatFlags::NoRemoveDir)) {
            Ok(()) => Ok(true),
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EISDIR) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Removes a directory if it is empty. Returns whether it is gone.
    pub fn remove_directory(&self, path: &RelativePath) -> bool {
        let removed = self.in_parent(path, None, |parent| unlinkat(parent, path.name(), UnlinkatFlags::RemoveDir));
        matches!(removed, Ok(()) | Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP))
    }

    /// Missing directories are made only with `made`.
    fn in_parent<T>(
        &self,
        path: &RelativePath,
        mut made: Option<&mut Vec<RelativePath>>,
        action: impl FnOnce(&File) -> nix::Result<T>,
    ) -> nix::Result<T> {
        let mut inner = None;
        for ancestor in path.ancestors() {
            let parent = inner.as_ref().unwrap_or(&*self.0);
            let enter = || open(parent, ancestor.name(), OFlag::O_RDONLY | OFlag::O_DIRECTORY);
            inner = Some(match (enter(), &mut made) {
                (Err(Errno::ENOENT), Some(made)) => {
                    mkdirat(parent, ancestor.name(), Mode::from_bits_truncate(0o755))?;
                    made.push(ancestor.clone());
                    enter()?
                }
                (entered, _) => entered?,
            });
        }
        action(inner.as_ref().unwrap_or(&*self.0))
    }
}

/// A new file starts out private. Opening never waits, as it would for a named pipe.
fn open(parent: &File, name: &str, flags: OFlag) -> nix::Result<File> {
    let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    openat(parent, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
}
