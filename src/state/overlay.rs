//! Lets redb open, repair and check a file without changing a byte of it.

use std::{fs::File, os::unix::fs::FileExt as _};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

/// Reads from a file, and keeps writes in memory.
#[derive(Debug)]
pub(super) struct Overlay {
    file: File,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    len: u64,
    /// How much of the file still shows through.
    file_len: u64,
    /// Offsets and bytes, oldest first. A repair makes few.
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    pub fn new(file: File) -> std::io::Result<Self> {
        let len = file.metadata()?.len();
        Ok(Self { file, state: Mutex::new(State { len, file_len: len, writes: Vec::new() }) })
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.state.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (state, end) = (self.state.lock(), offset + out.len() as u64);
        if end > state.len {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        let (from_file, beyond) = out.split_at_mut(state.file_len.min(end).saturating_sub(offset) as usize);
        self.file.read_exact_at(from_file, offset)?;
        beyond.fill(0);
        for (start, bytes) in &state.writes {
            let (from, to) = (offset.max(*start), end.min(start + bytes.len() as u64));
            if from < to {
                let written = &bytes[(from - start) as usize..(to - start) as usize];
                out[(from - offset) as usize..(to - offset) as usize].copy_from_slice(written);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut state = self.state.lock();
        (state.len, state.file_len) = (len, state.file_len.min(len));
        state.writes.iter_mut().for_each(|(start, bytes)| bytes.truncate(len.saturating_sub(*start) as usize));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.state.lock().writes.push((offset, data.to_vec()));
        Ok(())
    }
}
