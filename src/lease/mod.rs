//! Leader election on a Lease, by the same rules as client-go's.

mod api;
mod elector;
mod note;
mod record;
mod siblings;

use std::time::{Duration, Instant};

pub(crate) use self::elector::{Elector, Seat};

/// What this replica knows of one Lease. The default is that of a Lease not yet read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Standing {
    pub name: String,
    /// `leaseDuration`.
    pub duration: Duration,
    /// This replica acts until then.
    pub until: Option<Instant>,
    pub holder: Option<String>,
    /// When the Lease was last seen to change, by anyone's hand.
    pub renewed: Option<Instant>,
    /// Why this replica cannot compete.
    pub problem: Option<String>,
}

impl Standing {
    pub fn is_leading(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() < until)
    }
}
