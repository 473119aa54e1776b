//! A pseudo-terminal, and what has been shown on it.

use std::{
    fs::File,
    io::Read as _,
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{Arc, Mutex},
};

pub struct Terminal {
    slave: OwnedFd,
    shown: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn open() -> Self {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let (shown, mut master) = (Arc::new(Mutex::new(Vec::new())), File::from(terminal.master));
        let screen = shown.clone();
        std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(count @ 1..) = master.read(&mut chunk) {
                screen.lock().unwrap().extend_from_slice(&chunk[..count]);
            }
        });
        Self { slave: terminal.slave, shown }
    }

    pub fn path(&self) -> PathBuf {
        nix::unistd::ttyname(&self.slave).unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.shown.lock().unwrap()).into_owned()
    }
}
