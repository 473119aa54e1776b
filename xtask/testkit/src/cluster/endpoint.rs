//! Ways in to an API server.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;

use super::Api;
use crate::Authority;
use crate::scratch::{temp_dir, unique, write};

/// An API server's address and CA, direct or through a proxy. Its files last as long as it does.
pub struct Endpoint {
    port: u16,
    authority: Authority,
    admin_token: String,
    dir: TempDir,
}

/// Who a kubeconfig logs in as.
#[derive(Debug, Clone, Copy)]
pub enum Credential<'a> {
    /// This bearer token.
    Token(&'a str),
    /// The bearer token in this file.
    TokenFile(&'a Path),
}

impl Endpoint {
    pub(super) fn new(port: u16, authority: Authority, admin_token: String) -> Self {
        Self { port, authority, admin_token, dir: temp_dir() }
    }

    /// The same cluster behind a proxy.
    pub fn behind(&self, port: u16, authority: Authority) -> Self {
        Self::new(port, authority, self.admin_token.clone())
    }

    /// `https://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The CA that signed the serving certificate.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The CA certificate, as a pod has it in `ca.crt`.
    pub fn ca_file(&self) -> PathBuf {
        self.authority.file()
    }

    /// The token of a member of `system:masters`.
    pub fn admin_token(&self) -> &str {
        &self.admin_token
    }

    /// A client that logs in with this token.
    pub fn api_as(&self, token: &str) -> Api {
        Api::new(self.authority.client(None), self.url(), token)
    }

    /// Writes an administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_as(Credential::Token(&self.admin_token))
    }

    /// Writes a kubeconfig. Its one context is `test`, in the namespace `default`.
    pub fn kubeconfig_as(&self, credential: Credential<'_>) -> PathBuf {
        let user = match credential {
            Credential::Token(token) => json!({"token": token}),
            Credential::TokenFile(path) => json!({"tokenFile": path}),
        };
        let ca = BASE64_STANDARD.encode(self.authority.pem());
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": self.url(), "certificate-authority-data": ca}}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "default"}}],
            "current-context": "test",
        });
        write(self.dir.path(), unique("kubeconfig"), format!("{config:#}\n"))
    }
}
