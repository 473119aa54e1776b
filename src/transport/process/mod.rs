//! Child processes, started with no shell and each in its own process group.
//!
//! Use [`Program`] for JSON in and JSON out. For more, put an [`Argv`] in your own config struct and [`Command::run`]
//! it, or [`Command::spawn`] a [`Process`] that lives on.

mod child;
mod command;
mod init;
mod lines;
mod program;

pub use self::{
    child::{KILL_AFTER, Process, Stream},
    command::{Argv, Command, Finished, REJECT_STATUS, describe_exit},
    init::reap_orphans,
    program::Program,
};
