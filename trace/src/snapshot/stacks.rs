//! From a snapshot's frames to labels that say who allocated.

use super::record::{Record, Walk};
use crate::{
    Label, LabelId, Labels, ReadError,
    frames::{self, Frame, Interest},
    objects::Value,
};
use hashbrown::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Stacks {
    labels: HashMap<[Option<Value>; 2], LabelId>,
    frames: HashMap<[Option<Value>; 3], Frame>,
}

impl Stacks {
    /// The label for the `frames` of an entry or a block, and for its tag if it has one.
    pub fn label(
        &mut self,
        walk: &Walk<'_>,
        owner: Record<'_>,
        labels: &mut Labels,
    ) -> Result<LabelId, ReadError> {
        let list = owner
            .get("frames")
            .filter(|list| matches!(list, Value::List(_)));
        let tag_key = ["user_metadata", "category"]
            .into_iter()
            .find(|key| owner.text(key).is_some_and(|tag| !tag.is_empty()));
        let key = [list, tag_key.and_then(|key| owner.get(key))];
        if let Some(&id) = self.labels.get(&key) {
            return Ok(id);
        }
        let mut frames = Vec::new();
        for &frame in list.map_or(Ok(&[][..]), |list| walk.list(list, "frames"))? {
            let frame = walk.record(frame, "a frame")?;
            let key = ["filename", "name", "line"].map(|key| frame.get(key));
            let described = self.frames.entry(key).or_insert_with(|| {
                let [name, path] =
                    ["name", "filename"].map(|key| frame.text(key).unwrap_or_default());
                match path {
                    // A snapshot that was made from a profile.
                    b"none" => {
                        Frame::of_profiled_call(&frame.short_text("name").unwrap_or_default())
                    }
                    _ => Frame::new(name, path, frame.number("line").unwrap_or(0)),
                }
            });
            frames.push(described.clone());
        }
        // Python frames if there are any; named after the innermost that is most the user's own.
        let best = frames.iter().map(|frame| frame.interest).max();
        let least = best.map(|best| {
            if best >= Interest::Python {
                Interest::Python
            } else {
                best.min(Interest::Native)
            }
        });
        let name = frames.iter().find(|frame| Some(frame.interest) == best);
        let stack = frames.iter().filter(|frame| Some(frame.interest) >= least);
        let tag = tag_key
            .and_then(|key| owner.short_text(key))
            .unwrap_or_default();
        let id = labels.intern(Label {
            name: Arc::clone(name.map_or(&tag, |frame| &frame.text)),
            via: frames::via(frames.iter()),
            stack: stack.map(|frame| Arc::clone(&frame.text)).collect(),
            tag,
        });
        self.labels.insert(key, id);
        Ok(id)
    }
}
