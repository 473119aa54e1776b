//! Leader election on a Lease, by the same rules as client-go's.

mod api;
mod elector;
mod note;
mod record;
mod siblings;

use std::time::Instant;

pub(crate) use self::elector::{Elector, Seat};

/// What this replica knows of one Lease. The default is that of a Lease not yet read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Standing {
    pub name: String,
    /// This replica acts until then.
    pub until: Option<Instant>,
    pub holder: Option<String>,
    /// Why this replica cannot read or write the Lease.
    pub problem: Option<String>,
    /// The Lease of a shard of another count, which must be free before this one is taken.
    pub waits_for: Option<String>,
}

impl Standing {
    pub fn is_leading(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() < until)
    }
}
