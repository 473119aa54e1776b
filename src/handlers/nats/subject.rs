//! Subjects in which an object's text stays within one token.

use anyhow::ensure;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::expr::{Scope, Template};

const TOKEN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// A server closes the connection at a protocol line of 4096 bytes, unless it is told otherwise.
const MAX_LEN: usize = 2048;

/// Checks the template's own text.
pub(super) fn validate(template: &Template) -> anyhow::Result<()> {
    check(&template.outline("x"))
}

pub(super) fn render(template: &Template, scope: &Scope<'_>) -> anyhow::Result<String> {
    let filled = template.render_with(scope, |value| Ok(utf8_percent_encode(&value, TOKEN).to_string()))?;
    let tokens: Vec<_> = filled.split('.').map(|token| if token.is_empty() { "_" } else { token }).collect();
    let subject = tokens.join(".");
    check(&subject).map(|()| subject)
}

fn check(subject: &str) -> anyhow::Result<()> {
    ensure!(subject.len() <= MAX_LEN, "a subject may be {MAX_LEN} bytes long; this one has {}", subject.len());
    ensure!(!subject.contains(|c: char| c.is_whitespace() || c.is_control()), "a subject cannot hold white space");
    for token in subject.split('.') {
        ensure!(!token.is_empty(), "a subject cannot have an empty token");
        ensure!(!matches!(token, "*" | ">"), "a subject to publish to cannot have a wildcard");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{Object, object::scan::tests::seeded};

    fn subject(text: &str) -> anyhow::Result<String> {
        let object = Object::from_value(&json!({"metadata": {"name": "a"}, "text": text})).unwrap();
        render(&"k8s.${object.text}.end".parse().unwrap(), &Scope::new(&object))
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn any_text_is_one_token_that_can_be_decoded(text in "[.*>%$ \r\naé]{1,8}") {
            let subject = subject(&text).unwrap();
            let tokens: Vec<_> = subject.split('.').collect();
            prop_assert_eq!(tokens.len(), 3);
            prop_assert_eq!(percent_encoding::percent_decode_str(tokens[1]).decode_utf8().unwrap(), text);
        }
    }

    #[test]
    fn an_empty_value_keeps_its_place_and_a_huge_one_is_refused() {
        assert_eq!(subject("").unwrap(), "k8s._.end");
        assert!(subject(&"x".repeat(MAX_LEN)).is_err());
    }
}
