//! Has the API server say who a caller is, and whether they may read a path.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse as _, Response},
};
use http::{StatusCode, header};
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, api::PostParams};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::sync::Semaphore;

use crate::cluster::Cluster;

const VERDICT_LIFE: Duration = Duration::from_secs(10);
const MAX_VERDICTS: usize = 1024;
/// Anyone can make us ask, so the API server is shielded.
const MAX_REVIEWS: usize = 2;
const REVIEW_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct Authorizer {
    cluster: Cluster,
    /// By the digest of path and token.
    verdicts: Mutex<HashMap<Vec<u8>, (StatusCode, Instant)>>,
    reviews: Semaphore,
}

pub(super) async fn guard(State(authorizer): State<Arc<Authorizer>>, request: Request, next: Next) -> Response {
    let credentials = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let verdict = match credentials.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty() => {
            let verdict = tokio::time::timeout(REVIEW_DEADLINE, authorizer.verdict(token.trim(), request.uri().path()));
            verdict.await.map_err(anyhow::Error::from).flatten().unwrap_or_else(|error| {
                tracing::warn!("cannot authorise a caller of admin.listen: {error}");
                StatusCode::SERVICE_UNAVAILABLE
            })
        }
        _ => StatusCode::UNAUTHORIZED,
    };
    match verdict {
        StatusCode::OK => next.run(request).await,
        StatusCode::UNAUTHORIZED => (verdict, [(header::WWW_AUTHENTICATE, "Bearer")], "Unauthorized\n").into_response(),
        _ => (verdict, format!("{}\n", verdict.canonical_reason().unwrap_or_default())).into_response(),
    }
}

impl Authorizer {
    pub fn new(cluster: &Cluster) -> Arc<Self> {
        Arc::new(Self { cluster: cluster.clone(), verdicts: Mutex::default(), reviews: Semaphore::new(MAX_REVIEWS) })
    }

    async fn verdict(&self, token: &str, path: &str) -> anyhow::Result<StatusCode> {
        let key = digest(&SHA256, format!("{path} {token}").as_bytes()).as_ref().to_vec();
        if let Some((verdict, _)) = self.verdicts.lock().get(&key).filter(|(_, at)| at.elapsed() < VERDICT_LIFE) {
            return Ok(*verdict);
        }
        let _turn = self.reviews.acquire().await?;
        let verdict = self.review(token, path).await?;
        let mut verdicts = self.verdicts.lock();
        verdicts.retain(|_, (_, at)| at.elapsed() < VERDICT_LIFE);
        if verdicts.len() < MAX_VERDICTS {
            verdicts.insert(key, (verdict, Instant::now()));
        }
        Ok(verdict)
    }

    async fn review(&self, token: &str, path: &str) -> kube::Result<StatusCode> {
        let spec = TokenReviewSpec { token: Some(token.into()), ..Default::default() };
        let review = TokenReview { spec, ..Default::default() };
        let who = Api::all(self.cluster.client()).create(&PostParams::default(), &review).await?.status;
        let Some(user) = who.filter(|who| who.authenticated == Some(true)).and_then(|who| who.user) else {
            return Ok(StatusCode::UNAUTHORIZED);
        };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes { path: Some(path.into()), verb: Some("get".into()) }),
            resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let access = Api::all(self.cluster.client()).create(&PostParams::default(), &review).await?.status;
        Ok(if access.is_some_and(|access| access.allowed) { StatusCode::OK } else { StatusCode::FORBIDDEN })
    }
}
