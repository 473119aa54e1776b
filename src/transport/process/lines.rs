//! Splits a child's output into lines of bounded length.

use std::os::fd::AsFd;

use tokio::io::{AsyncRead, AsyncReadExt as _};

pub(super) const MAX_LINE: usize = 1 << 20;
/// Stands for the whole line: its start could end midway through a Secret's value, which redaction would then miss.
pub(super) const TOO_LONG: &str = "(a line of over 1 MiB)";
const CHUNK: usize = 8 << 10;
/// The most that a pipe holds, by Linux's default limit.
const MAX_PIPE_CAPACITY: usize = 1 << 20;

pub(super) struct Lines<P> {
    pipe: Option<P>,
    buffer: Vec<u8>,
    /// Where the next line starts, and how far it is known to have no line break.
    start: usize,
    scanned: usize,
    is_too_long: bool,
}

impl<P: AsyncRead + AsFd + Unpin> Lines<P> {
    pub fn new(pipe: Option<P>) -> Self {
        Self { pipe, buffer: Vec::new(), start: 0, scanned: 0, is_too_long: false }
    }

    /// `None` at the end. It is safe to cancel.
    pub async fn next(&mut self) -> Option<String> {
        // A flood of short lines must not keep the thread.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(at) = memchr::memchr(b'\n', &self.buffer[self.scanned..]) {
                return Some(self.take(self.scanned + at + 1));
            }
            let Some(pipe) = &mut self.pipe else {
                return (self.start < self.buffer.len() || self.is_too_long).then(|| self.take(self.buffer.len()));
            };
            self.is_too_long |= self.buffer.len() - self.start > MAX_LINE;
            self.buffer.drain(..if self.is_too_long { self.buffer.len() } else { self.start });
            (self.start, self.scanned) = (0, self.buffer.len());
            self.buffer.reserve(CHUNK);
            if !matches!(pipe.read_buf(&mut self.buffer).await, Ok(1..)) {
                self.pipe = None;
            }
        }
    }

    /// Takes what the pipe holds now and closes it, since an orphan may keep it open for ever.
    pub fn close(&mut self) {
        let Some(pipe) = self.pipe.take() else { return };
        let (mut chunk, end) = ([0; CHUNK], self.buffer.len() + MAX_PIPE_CAPACITY);
        // tokio made the pipe non-blocking, but may not know yet that it is readable.
        while self.buffer.len() < end
            && let Ok(count @ 1..) = nix::unistd::read(&pipe, &mut chunk)
        {
            self.buffer.extend_from_slice(&chunk[..count]);
        }
    }

    fn take(&mut self, end: usize) -> String {
        let line = &self.buffer[self.start..end];
        (self.start, self.scanned) = (end, end);
        if std::mem::take(&mut self.is_too_long) || line.len() > MAX_LINE {
            return TOO_LONG.into();
        }
        String::from_utf8_lossy(line).trim_end_matches(['\r', '\n']).to_owned()
    }
}
