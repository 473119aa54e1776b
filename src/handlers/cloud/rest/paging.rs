//! From one page of a list to the next.

use http::{HeaderMap, header::LINK};
use schemars::JsonSchema;
use serde::Deserialize;

use super::variables::{Expr, optional_word, unreadable};
use crate::{expr::Scope, handlers::cloud::ProviderResult, transport::http::Url};

/// How to find the next page.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RestPaging")]
pub(super) struct Paging {
    /// The next page's number, offset, cursor or URL; null, false or empty text on the last page.
    next: Expr,
    /// The query parameter that takes `next`. Without one, `next` is a URL.
    param: Option<String>,
}

/// The URL of the page after the one at `url`, if there is one.
pub(super) fn next(
    paging: Option<&Paging>,
    url: &Url,
    headers: &HeaderMap,
    answer: &Scope<'_>,
) -> ProviderResult<Option<Url>> {
    let next = match paging {
        Some(paging) => optional_word(Some(&paging.next), answer)?,
        None => headers.get_all(LINK).iter().find_map(|links| next_link(links.to_str().ok()?)).map(str::to_owned),
    };
    let Some(next) = next else { return Ok(None) };
    if let Some(param) = paging.and_then(|paging| paging.param.as_deref()) {
        let mut following = url.clone();
        let others = url.query_pairs().filter(|(name, _)| name != param);
        following.query_pairs_mut().clear().extend_pairs(others).append_pair(param, &next);
        return Ok(Some(following));
    }
    // Our credentials would go along.
    let following = url.join(&next).ok().filter(|following| following.origin() == url.origin());
    following.map(Some).ok_or_else(|| unreadable("the next page is not on the provider's own host"))
}

/// The target of `rel="next"` in a `Link` header (RFC 8288).
fn next_link(links: &str) -> Option<&str> {
    let is_next = |parameter: &str| {
        parameter.split_once('=').is_some_and(|(name, value)| {
            name.trim().eq_ignore_ascii_case("rel")
                && value.split(['"', ' ', ',']).any(|relation| relation.eq_ignore_ascii_case("next"))
        })
    };
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split(';').any(is_next)).map(|(target, _)| target)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn after(paging: Value, link: &str, response: Value) -> ProviderResult<Option<String>> {
        let paging: Option<Paging> = serde_json::from_value(paging).unwrap();
        let headers = HeaderMap::from_iter([(LINK, link.parse().unwrap())]);
        let (url, scope) = ("http://h/a?page=1&n=2".parse().unwrap(), Scope::default().with("response", &response));
        Ok(next(paging.as_ref(), &url, &headers, &scope)?.map(String::from))
    }

    #[test]
    fn follows_parameters_urls_and_links() {
        let (by_number, by_url) = (json!({"next": "response", "param": "page"}), json!({"next": "response"}));
        for (paging, link, response, expected) in [
            (by_number.clone(), "", json!(2), Some("http://h/a?n=2&page=2")),
            (by_number.clone(), "", json!(null), None),
            (by_number, "", json!(""), None),
            (by_url, "", json!("/a?cursor=x"), Some("http://h/a?cursor=x")),
            (json!(null), r#"</a?p=0>; rel="prev", </a?p=2,3>; rel="next last""#, json!(1), Some("http://h/a?p=2,3")),
            (json!(null), "</a?p=0>; rel=prev", json!(1), None),
        ] {
            assert_eq!(after(paging, link, response).unwrap().as_deref(), expected);
        }
    }

    #[test]
    fn never_leaves_the_host() {
        assert!(after(json!({"next": "response"}), "", json!("http://other/a")).is_err());
        assert!(after(json!(null), "<//other/a>; rel=next", json!(1)).is_err());
    }
}
