//! The `rest` provider, through the file in examples/rest-provider and variants of it.

mod calls;
mod fake;
mod sync;

const EXAMPLE: &str = include_str!("../../../examples/rest-provider/watchers.yaml");
const KEYED: &str = "          headers:\n            Idempotency-Key: ${idempotencyKey}\n";

/// Edits that leave the API with no way to tell a repeated create.
const NO_KEYS: [(&str, &str); 2] = [(KEYED, ""), ("repeatableCreate: true", "repeatableCreate: false")];

/// The example, with each text replaced by another.
fn example(edits: &[(&str, &str)]) -> String {
    edits.iter().fold(EXAMPLE.to_owned(), |file, (old, new)| {
        assert!(file.contains(old), "the example has no {old:?}");
        file.replace(old, new)
    })
}
