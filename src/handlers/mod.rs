//! The built-in handlers. They use the public API alone, so an outside crate can do all that they do.

pub mod cloud;
pub mod exec;
mod file;
pub mod stdout;
pub mod webhook;

use crate::Registry;

impl Registry {
    /// A registry with everything that the `crwatcher` binary has.
    pub fn builtin() -> Self {
        cloud::register(Self::default())
            .handler::<file::FileConfig>("file")
            .handler::<stdout::StdoutConfig>("stdout")
            .handler::<webhook::WebhookConfig>("webhook")
            .handler::<exec::ExecConfig>("exec")
    }
}
