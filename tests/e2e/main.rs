//! The product against a real API server. One binary, since each one costs a link and a control plane.

mod rest;
mod files;
mod sinks;
mod support;
mod tools;
mod watching;
