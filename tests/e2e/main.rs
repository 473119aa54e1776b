//! The product against a real API server. One binary, since each one costs a link and a control plane.

mod files;
#[cfg(feature = "nats")]
mod nats;
mod rest;
mod sinks;
mod support;
mod tools;
mod watching;
