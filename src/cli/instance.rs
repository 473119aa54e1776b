//! The options of commands that talk to a running instance.

use super::ConfigFile;
use crate::admin::Client;

#[derive(clap::Args)]
pub(super) struct Locator {
    #[command(flatten)]
    file: ConfigFile,
    /// Ask at this `admin.local` address, instead of finding the process that runs the file
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// Which of several processes that run the file
    #[arg(long, conflicts_with = "address")]
    pid: Option<i32>,
}

impl Locator {
    pub async fn client(&self) -> anyhow::Result<Client> {
        match &self.address {
            Some(address) => Ok(Client::Local(address.trim_start_matches("http://").trim_end_matches('/').into())),
            None => Client::find(&self.file.path, self.pid).await,
        }
    }
}
