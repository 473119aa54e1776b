//! Sends requests.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context as _, anyhow};
use reqwest::{Certificate, Identity, Url, redirect};

use super::{Auth, ClientTls, Request, Response};
use crate::transport::rotating::{Pem, Rotating, TlsFiles};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Below the five seconds after which common servers close an idle connection, perhaps just as we use it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Keeps connections, follows no redirects, and honours the proxy variables except for loopback. Its errors show
/// nothing of a URL but scheme, host and port. Making one does no I/O, and cloning is cheap.
#[derive(Clone)]
pub struct Client {
    pools: Arc<Rotating<Pools>>,
    auth: Option<Auth>,
}

impl Default for Client {
    fn default() -> Self {
        Self::new(&ClientTls::default(), None)
    }
}

impl Client {
    /// `auth` is added to every request.
    pub fn new(tls: &ClientTls, auth: Option<&Auth>) -> Self {
        let tls = tls.0.clone();
        Self { pools: Arc::new(Rotating::new([tls.ca, tls.cert, tls.key], Pools::new)), auth: auth.cloned() }
    }

    /// Tries the TLS files and the credential, so that a fault can be reported before the first request.
    pub fn check(&self) -> anyhow::Result<()> {
        self.auth.as_ref().map(|auth| auth.credential().read()).transpose()?;
        self.pools.get().map(drop)
    }

    /// Gives the answer whatever its status; see [`Response::success`].
    pub async fn send(&self, mut request: Request) -> anyhow::Result<Response> {
        if let Some(auth) = &self.auth {
            request = auth.apply(request)?;
        }
        let Request { method, headers, body, timeout, target } = request;
        let mut call = self.pools.get()?.client(&target.url)?.request(method, target.url.clone()).headers(headers);
        if let Some(body) = body {
            call = call.body(body);
        }
        let exchange = async {
            let mut response = call.send().await?;
            let body = read_body(&mut response, target.max_response).await?;
            Ok::<_, reqwest::Error>((response.status(), std::mem::take(response.headers_mut()), body))
        };
        let result = match timeout {
            Some(limit) => tokio::time::timeout(limit, exchange).await.map_err(|_| {
                anyhow!("{} did not answer within {}", target.origin(), humantime::format_duration(limit))
            })?,
            None => exchange.await,
        };
        let (status, headers, body) = result.map_err(|error| {
            let what = if error.is_connect() { "cannot connect to" } else { "no complete answer from" };
            anyhow!("{what} {}: {}", target.origin(), anyhow::Error::new(error.without_url()).root_cause())
        })?;
        Ok(Response { status, headers, body, target })
    }
}

async fn read_body(response: &mut reqwest::Response, limit: usize) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}

/// One pool for each kind of destination, made when first needed: the system's CAs cost memory, and may be absent.
struct Pools {
    roots: Option<Vec<Certificate>>,
    identity: Option<Identity>,
    /// By whether the system's CAs are needed, then by whether the host is loopback.
    clients: [[OnceLock<reqwest::Client>; 2]; 2],
}

impl Pools {
    fn new(files: &TlsFiles<Pem>) -> anyhow::Result<Self> {
        let [ca, cert, key] = files;
        let roots = |ca: &Pem| ca.certificates()?.iter().map(|der| Ok(Certificate::from_der(der)?)).collect();
        let identity = |(cert, key): (&Pem, &Pem)| {
            cert.certificates()?;
            Identity::from_pem([&*cert.text, "\n", &key.text].concat().as_bytes())
                .map_err(|_| anyhow!("{} holds no unencrypted PEM private key", key.path.display()))
        };
        let roots: Option<anyhow::Result<_>> = ca.as_ref().map(roots);
        let identity = cert.as_ref().zip(key.as_ref()).map(identity).transpose()?;
        let pools = Self { roots: roots.transpose()?, identity, clients: Default::default() };

        let paths: Vec<_> = files.iter().flatten().map(|file| file.path.display().to_string()).collect();
        if !paths.is_empty() {
            pools.build(false, true).with_context(|| format!("cannot use {}", paths.join(", ")))?;
        }
        Ok(pools)
    }

    fn client(&self, url: &Url) -> anyhow::Result<&reqwest::Client> {
        let (system_roots, is_local) = (url.scheme() == "https" && self.roots.is_none(), is_loopback(url));
        let slot = &self.clients[usize::from(system_roots)][usize::from(is_local)];
        if let Some(client) = slot.get() {
            return Ok(client);
        }
        let hint = "cannot load the system's CA certificates; install them, or set `tls.ca`";
        let client = self.build(system_roots, is_local).context(hint)?;
        Ok(slot.get_or_init(|| client))
    }

    fn build(&self, system_roots: bool, is_local: bool) -> reqwest::Result<reqwest::Client> {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("crwatcher/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if !system_roots {
            builder = builder.tls_certs_only(self.roots.clone().unwrap_or_default());
        }
        if let Some(identity) = &self.identity {
            builder = builder.identity(identity.clone());
        }
        if is_local { builder.no_proxy() } else { builder }.build()
    }
}

/// Whether the URL's host is this machine, and so is never reached through a proxy.
pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn knows_loopback_in_every_spelling() {
        let is_loopback = |host| super::is_loopback(&format!("http://{host}:80/").parse().unwrap());
        assert!(
            ["127.0.0.1", "127.8.0.1", "[::1]", "[::ffff:127.0.0.1]", "LocalHost", "a.localhost."].map(is_loopback)
                == [true; 6]
        );
        assert!(["192.0.2.1", "localhost.example", "127.0.0.1.example"].map(is_loopback) == [false; 3]);
    }
}
