//! The tags and frames that the page shows, each once and within a budget.

use hashbrown::HashMap;
use serde_json::Value;
use stowmem_trace::{LabelId, Labels};

const BUDGET_BYTES: usize = 1_000_000;
const MAX_CHARS: usize = 300;
/// Stands for every text past the budget.
const LEFT_OUT: usize = 1;

pub(super) struct Names<'a> {
    labels: &'a Labels,
    indices: HashMap<&'a str, usize>,
    texts: Vec<Value>,
    bytes: usize,
}

impl<'a> Names<'a> {
    pub fn new(labels: &'a Labels) -> Self {
        Self {
            labels,
            indices: HashMap::from([("", 0)]),
            texts: vec!["".into(), "(name left out)".into()],
            bytes: 0,
        }
    }

    /// The index of a label's name; 0 if it has none.
    pub fn name(&mut self, label: LabelId) -> usize {
        self.index(&self.labels[label].name)
    }

    /// The indices of a label's frames.
    pub fn stack(&mut self, label: LabelId) -> Vec<usize> {
        let frames = self.labels[label].stack.iter();
        frames.map(|frame| self.index(frame)).collect()
    }

    fn index(&mut self, text: &'a str) -> usize {
        *self.indices.entry(text).or_insert_with(|| {
            if self.bytes > BUDGET_BYTES {
                return LEFT_OUT;
            }
            let shown = match text.char_indices().nth(MAX_CHARS) {
                Some((end, _)) => Value::from(format!("{}…", &text[..end])),
                None => Value::from(text),
            };
            self.bytes += super::embed(&shown).len() + 1;
            self.texts.push(shown);
            self.texts.len() - 1
        })
    }

    pub fn into_json(self) -> Value {
        self.texts.into()
    }
}
