//! An event as one line for people.

use crate::{
    Cause, Event, EventType,
    object::{FieldChange, diff},
};

const MAX_FIELDS: usize = 8;
const MAX_VALUE_CHARS: usize = 48;
const MAX_NAME_CHARS: usize = 320;
/// These change along with whatever else does.
const NOISE: [&str; 4] = [
    "metadata.resourceVersion",
    "metadata.generation",
    "metadata.managedFields",
    r#"metadata.annotations["kubectl.kubernetes.io/last-applied-configuration"]"#,
];

const BOLD: u8 = 1;
const DIM: u8 = 2;
const RED: u8 = 31;
const GREEN: u8 = 32;
const YELLOW: u8 = 33;

#[derive(Clone, Copy)]
pub(super) struct Style {
    pub colour: bool,
}

impl Style {
    pub fn write(self, event: &Event, now: jiff::Timestamp, out: &mut Vec<u8>) {
        let colour = match event.kind {
            EventType::Added => GREEN,
            EventType::Updated => YELLOW,
            EventType::Deleted => RED,
        };
        let mut words = vec![
            self.paint(DIM, &now.strftime("%H:%M:%SZ").to_string()),
            self.paint(colour, &format!("{:7}", event.kind.as_str())),
            printable(&event.watcher, MAX_NAME_CHARS),
            self.paint(BOLD, &printable(event.key().as_str(), MAX_NAME_CHARS)),
        ];
        if event.cause != Cause::Watch {
            words.push(self.paint(DIM, &format!("({})", event.cause.as_str())));
        }
        let mut changes = event.old.as_ref().map_or_else(Vec::new, |old| diff(old.json(), event.object.json()));
        changes.retain(|change| !NOISE.iter().any(|noise| change.path.starts_with(noise)));
        words.extend(changes.iter().take(MAX_FIELDS).map(|change| self.field(change)));
        if changes.len() > MAX_FIELDS {
            words.push(self.paint(DIM, &format!(" and {} more", changes.len() - MAX_FIELDS)));
        }
        out.extend_from_slice(words.join(" ").as_bytes());
    }

    fn field(self, change: &FieldChange) -> String {
        let side = |colour, json: &Option<String>| match json {
            Some(json) => self.paint(colour, &printable(json, MAX_VALUE_CHARS)),
            None => self.paint(DIM, "(none)"),
        };
        let path = printable(&change.path, MAX_NAME_CHARS);
        format!(" {path}: {} → {}", side(RED, &change.old), side(GREEN, &change.new))
    }

    fn paint(self, code: u8, text: &str) -> String {
        if self.colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_owned() }
    }
}

/// The start of `text`, with all that a terminal would act on escaped.
fn printable(text: &str, limit: usize) -> String {
    let (mut out, mut characters) = (String::new(), text.chars());
    for character in characters.by_ref().take(limit) {
        match character {
            '"' | '\'' | '\\' => out.push(character),
            _ => out.extend(character.escape_debug()),
        }
    }
    out.extend(characters.next().map(|_| '…'));
    out
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Object;

    fn line(old: Value, new: Value) -> String {
        let object = |version, spec| {
            let metadata = json!({"namespace": "prod", "name": "db", "resourceVersion": version});
            Object::from_value(&json!({"metadata": metadata, "spec": spec})).unwrap()
        };
        let mut event = Event::new(EventType::Updated, Cause::Watch, "databases", object("2", new));
        event.old = Some(object("1", old));
        let mut out = Vec::new();
        Style { colour: false }.write(&event, jiff::Timestamp::UNIX_EPOCH, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn shows_the_changed_fields() {
        assert_eq!(
            line(json!({"size": 1}), json!({"size": 2, "tier": "gold"})),
            r#"00:00:00Z updated databases prod/db  spec.size: 1 → 2  spec.tier: (none) → "gold""#
        );
    }

    #[test]
    fn an_objects_text_cannot_drive_the_terminal() {
        let line = line(json!({}), json!({"\u{1b}[2J\n": "\u{9b}31m\u{202e}\u{7f}"}));
        assert!(line.chars().all(|character| !character.is_control() && character != '\u{202e}'), "{line:?}");
    }

    #[test]
    fn a_large_change_stays_short() {
        let fields = (0..100).map(|index| (format!("f{index}"), "x".repeat(1000))).collect();
        let line = line(json!({}), fields);
        assert!(line.len() < 1000 && line.ends_with("and 92 more"), "{line}");
    }
}
