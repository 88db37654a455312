//! Tags and call stacks, each kept once.

use hashbrown::HashMap;
use std::{ops::Index, sync::Arc};

/// An index into [`Labels`].
pub type LabelId = u32;

/// What a block is for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Label {
    /// The innermost frame of the user's own code, or failing that of a library, or else the
    /// tag. It is empty if there is none of these.
    pub name: Arc<str>,
    /// Where `name` is the user's code, the innermost frame that it led to in a library other
    /// than PyTorch or, in a profiler's trace, the operator that it called; empty if there is neither.
    pub via: Arc<str>,
    /// The frames, innermost first.
    pub stack: Arc<[Arc<str>]>,
    /// What the program called the block; empty if nothing.
    pub tag: Arc<str>,
}

/// A trace's labels.
#[derive(Debug)]
pub struct Labels {
    all: Vec<Label>,
    ids: HashMap<Label, LabelId>,
    tags: HashMap<Box<[u8]>, LabelId>,
}

impl Labels {
    /// The label of a block with no tag and no stack.
    pub const NONE: LabelId = 0;

    pub(super) fn intern(&mut self, label: Label) -> LabelId {
        *self.ids.entry(label).or_insert_with_key(|label| {
            self.all.push(label.clone());
            (self.all.len() - 1) as LabelId
        })
    }

    pub(super) fn tag(&mut self, tag: &[u8]) -> LabelId {
        if let Some(&id) = self.tags.get(tag) {
            return id;
        }
        let text: Arc<str> = String::from_utf8_lossy(tag).into();
        let id = self.intern(Label {
            name: Arc::clone(&text),
            tag: text,
            ..Label::default()
        });
        self.tags.insert(tag.into(), id);
        id
    }
}

impl Default for Labels {
    fn default() -> Self {
        Self {
            all: vec![Label::default()],
            ids: HashMap::from([(Label::default(), Self::NONE)]),
            tags: HashMap::new(),
        }
    }
}

impl Index<LabelId> for Labels {
    type Output = Label;
    fn index(&self, id: LabelId) -> &Label {
        &self.all[id as usize]
    }
}
