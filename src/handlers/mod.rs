//! The built-in handlers. They use the public API alone, so an outside crate can do all that they do.

mod apply;
pub mod cloud;
pub mod exec;
mod file;
pub mod health;
pub mod hooks;
#[cfg(feature = "nats")]
mod nats;
pub mod stdout;
pub mod webhook;

use crate::Registry;

impl Registry {
    /// A registry with everything that the `crwatcher` binary has.
    pub fn builtin() -> Self {
        let registry = Self::default();
        #[cfg(feature = "nats")]
        let registry = registry.handler::<nats::NatsConfig>("nats");
        hooks::register(health::register(cloud::register(registry)))
            .handler::<apply::ApplyConfig>("apply")
            .handler::<file::FileConfig>("file")
            .handler::<stdout::StdoutConfig>("stdout")
            .handler::<webhook::WebhookConfig>("webhook")
            .handler::<exec::ExecConfig>("exec")
    }
}
