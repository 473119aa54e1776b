//! Symmetric signatures of the Standard Webhooks specification.

use anyhow::{Context as _, ensure};
use base64::{
    Engine as _,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use http::HeaderName;
use ring::hmac;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{settings::Credential, transport::http::Request};

const TIMESTAMP: HeaderName = HeaderName::from_static("webhook-timestamp");
const SIGNATURE: HeaderName = HeaderName::from_static("webhook-signature");

/// Signs each request as Standard Webhooks does.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct Signature {
    /// `whsec_` and base64. Several, one a line, each add a signature, as for a rotation.
    secret: Credential,
}

impl Signature {
    pub fn check(&self) -> anyhow::Result<()> {
        keys(&self.secret.read()?).map(drop)
    }

    pub fn apply(&self, request: Request, id: &str, body: &[u8]) -> anyhow::Result<Request> {
        let now = jiff::Timestamp::now().as_second().to_string();
        let signatures = sign(&keys(&self.secret.read()?)?, id, &now, body);
        request.header(TIMESTAMP, &now)?.header(SIGNATURE, &signatures)
    }
}

fn keys(secrets: &str) -> anyhow::Result<Vec<hmac::Key>> {
    let key = |secret: &str| {
        // The decoder's error would quote a character of the secret.
        let bytes = STANDARD_NO_PAD.decode(secret.trim_start_matches("whsec_").trim_end_matches('=')).ok();
        let bytes = bytes.filter(|bytes| !bytes.is_empty());
        Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes.context("a signing secret must be `whsec_` followed by base64")?))
    };
    let keys =
        secrets.trim_start_matches('\u{feff}').split_whitespace().map(key).collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!keys.is_empty(), "the signing secret is empty");
    Ok(keys)
}

fn sign(keys: &[hmac::Key], id: &str, timestamp: &str, body: &[u8]) -> String {
    let signature = |key| {
        let mut context = hmac::Context::with_key(key);
        for part in [id.as_bytes(), b".", timestamp.as_bytes(), b".", body] {
            context.update(part);
        }
        format!("v1,{}", STANDARD.encode(context.sign()))
    };
    keys.iter().map(signature).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The test vector of the Standard Webhooks reference libraries.
    #[test]
    fn agrees_with_the_published_vector() {
        let signed = |secrets: &str| {
            sign(&keys(secrets).unwrap(), "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", br#"{"test": 2432232314}"#)
        };
        let (secret, expected) =
            ("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
        assert_eq!(signed(&format!("whsec_{secret}")), expected);
        assert_eq!(signed(&format!("\u{feff}whsec_{secret}\r\n{secret}\r\n")), format!("{expected} {expected}"));
    }

    #[test]
    fn a_secret_that_is_not_base64_signs_nothing() {
        assert!(["", "whsec_", "not base64!"].into_iter().all(|secret| keys(secret).is_err()));
    }
}
