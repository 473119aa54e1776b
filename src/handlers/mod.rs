//! The built-in handlers. They use the public API alone, so an outside crate can do all that they do.

pub mod stdout;

use crate::Registry;

impl Registry {
    /// A registry with everything that the `crwatcher` binary has.
    pub fn builtin() -> Self {
        Self::default().handler::<stdout::StdoutConfig>("stdout")
    }
}
