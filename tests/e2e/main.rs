//! The product against a real API server. One binary, since each one costs a link and a control plane.

#[cfg(feature = "aws")]
mod cloud;
mod deploy;
mod apply;
mod dispatch;
mod dispatch;
mod faults;
mod faults;
mod files;
mod ha;
mod files;
mod files;
mod health;
mod library;
#[cfg(feature = "nats")]
mod nats;
mod reconcile;
mod rest;
mod sinks;
mod state;
mod support;
mod tools;
mod watching;
