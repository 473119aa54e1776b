//! The other real servers that tests need. Each is installed on first use.

mod controller_manager;
mod moto;
mod nats;

pub use controller_manager::ControllerManager;
pub use moto::Moto;
pub use nats::Nats;

use std::net::{Ipv4Addr, TcpStream};

use crate::{Port, Process};

pub(crate) async fn wait_listening(process: &Process, port: &Port) {
    let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, port.number())).map(drop);
    process.wait_until(&format!("a listener on port {port}"), connect).await;
}
