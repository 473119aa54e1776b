//! Ports for programs that must be told theirs in advance.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

/// A free TCP port on 127.0.0.1, reserved against all other users of this crate, in any process, until dropped.
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock: it is machine-wide, and ends with its process.
    _lock: UdpSocket,
}

impl Port {
    /// Reserves a port below the range from which the kernel serves `bind(0)` and outgoing connections.
    pub fn reserve() -> Self {
        let try_reserve = |number| {
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _lock: lock })
        };
        (0..1000).find_map(|_| try_reserve(fastrand::u16(12_000..32_000))).expect("a free port")
    }

    /// The port number.
    pub fn number(&self) -> u16 {
        self.number
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.number.fmt(formatter)
    }
}

/// A [`Port`] that stays reserved until this process ends.
pub fn free_port() -> u16 {
    std::mem::ManuallyDrop::new(Port::reserve()).number
}
