//! Other programs' words, made fit for a log line.

/// `text` on one line, without control characters, and cut to about `limit` bytes.
///
/// Redact first: a value that is cut in two is no longer recognised. As a second guard, the cut never falls within a
/// word, a token or a run of base64.
pub fn excerpt(text: &str, limit: usize) -> String {
    let text = text.trim();
    let is_in_token = |character: char| character.is_ascii_alphanumeric() || "+/=-_.~%\\".contains(character);
    let is_cut = text.len() > limit;
    let kept = if is_cut { text[..text.floor_char_boundary(limit)].trim_end_matches(is_in_token) } else { text };
    let mut out = String::with_capacity(kept.len());
    for character in kept.chars() {
        match character {
            '\n' | '\r' | '\t' => out.push(' '),
            '"' | '\'' | '\\' => out.push(character),
            _ => out.extend(character.escape_debug()),
        }
    }
    out.extend(is_cut.then_some('…'));
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_one_harmless_line() {
        assert_eq!(excerpt(" a\n\"b\"\x1b[2J \n", 100), r#"a "b"\u{1b}[2J"#);
    }

    #[test]
    fn never_shows_part_of_a_token() {
        assert_eq!(excerpt(r#"{"key":"aHVudGVyMg=="}"#, 14), r#"{"key":"…"#);
        assert_eq!(excerpt("ééé", 3), "é…");
    }
}
