//! The leader's progress, as an annotation of its Lease.

use std::sync::Once;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt as _;
use serde::{Deserialize, Serialize};

use crate::ownership::Progress;

const ANNOTATION: &str = "crwatcher.io/progress";
/// Half of what the API server allows for all annotations of an object.
const MAX_LEN: usize = 128 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Note {
    /// Names the writer's state, which may outlive its process.
    pub by: String,
    /// The writer's identity. Holders that are not crwatcher leave the note as they found it.
    pub holder: String,
    pub marks: Progress,
}

impl Note {
    /// One that cannot be read has no marks, so it ends in a replay.
    pub fn read(lease: &Lease) -> Option<Self> {
        lease.annotations().get(ANNOTATION).map(|text| serde_json::from_str(text).unwrap_or_default())
    }

    pub fn write(mut self, lease: &mut Lease) {
        loop {
            let text = serde_json::to_string(&self).unwrap_or_default();
            if text.len() <= MAX_LEN {
                lease.annotations_mut().insert(ANNOTATION.to_owned(), text);
                return;
            }
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("not all progress fits on the Lease: a takeover will replay the rest"));
            let fitting = self.marks.len() * MAX_LEN / text.len() * 9 / 10;
            self.marks = self.marks.into_iter().take(fitting).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_is_cut_to_fit_and_a_broken_one_has_no_marks() {
        let marks: Progress = (0..10_000).map(|n| (format!("watcher-{n}/webhook/0/"), Default::default())).collect();
        let mut lease = Lease::default();
        Note { marks, ..Note::default() }.write(&mut lease);
        assert!(lease.annotations()[ANNOTATION].len() <= MAX_LEN);
        assert!(Note::read(&lease).unwrap().marks.len() > 1_000);

        lease.annotations_mut().insert(ANNOTATION.into(), "{".into());
        assert_eq!(Note::read(&lease), Some(Note::default()));
    }
}
