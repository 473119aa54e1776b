//! Values made from PEM files that are replaced while we run.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, ensure};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, pem::PemObject as _};

const RECHECK: Duration = Duration::from_secs(1);

/// A CA bundle, a certificate chain and its key; or their paths.
pub(super) type TlsFiles<T> = [Option<T>; 3];

#[derive(PartialEq)]
pub(super) struct Pem {
    pub path: PathBuf,
    pub text: String,
}

impl Pem {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read PEM file {}", path.display()))?;
        Ok(Self { path: path.into(), text: text.trim_start_matches('\u{feff}').to_owned() })
    }

    pub fn certificates(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        // The parser's errors can quote the file, which may hold a key.
        let found = CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>();
        let found = found.unwrap_or_default();
        ensure!(!found.is_empty(), "{} holds no valid PEM certificate", self.path.display());
        Ok(found)
    }
}

/// Looks at the files when it is used, at most once a second, so it needs no timer.
pub(super) struct Rotating<T> {
    paths: TlsFiles<PathBuf>,
    make: fn(&TlsFiles<Pem>) -> anyhow::Result<T>,
    current: Mutex<Option<Loaded<T>>>,
}

struct Loaded<T> {
    value: Arc<T>,
    files: TlsFiles<Pem>,
    checked: Instant,
    has_warned: bool,
}

impl<T> Rotating<T> {
    pub fn new(paths: TlsFiles<PathBuf>, make: fn(&TlsFiles<Pem>) -> anyhow::Result<T>) -> Self {
        Self { paths, make, current: Mutex::default() }
    }

    /// Fails only until the files have been good once: midway through a rotation, key and certificate do not match.
    pub fn get(&self) -> anyhow::Result<Arc<T>> {
        let mut current = self.current.lock();
        let Some(loaded) = &mut *current else {
            return Ok(current.insert(self.load(self.read()?)?).value.clone());
        };
        if loaded.checked.elapsed() >= RECHECK {
            loaded.checked = Instant::now();
            match self.read().and_then(|files| (files != loaded.files).then(|| self.load(files)).transpose()) {
                Ok(Some(fresh)) => *loaded = fresh,
                Ok(None) => loaded.has_warned = false,
                Err(_) if loaded.has_warned => {}
                Err(error) => {
                    loaded.has_warned = true;
                    tracing::warn!("keeping the previous TLS files: {error:#}");
                }
            }
        }
        Ok(loaded.value.clone())
    }

    fn read(&self) -> anyhow::Result<TlsFiles<Pem>> {
        let [ca, cert, key] = self.paths.each_ref().map(|path| path.as_deref().map(Pem::read).transpose());
        Ok([ca?, cert?, key?])
    }

    fn load(&self, files: TlsFiles<Pem>) -> anyhow::Result<Loaded<T>> {
        crate::cluster::install_crypto_provider();
        Ok(Loaded { value: Arc::new((self.make)(&files)?), files, checked: Instant::now(), has_warned: false })
    }
}
