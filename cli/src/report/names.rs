//! The texts and labels that a trace's page shows, each once. Those that come first get the room.

use hashbrown::HashMap;
use serde_json::{Value, json};
use stowmem_trace::{LabelId, Labels};

const MAX_CHARS: usize = 1500;
/// Among both texts and labels, 0 is the empty one, and this stands for all that have no room.
const LEFT_OUT: usize = 1;
/// About what an index takes, written out.
const INDEX_BYTES: usize = 4;

pub(super) struct Names<'a> {
    source: &'a Labels,
    texts: Vec<String>,
    text_indices: HashMap<String, usize>,
    /// Each is the indices of its name, its `via`, its tag and then its frames, innermost first.
    labels: Vec<Vec<usize>>,
    label_indices: HashMap<LabelId, usize>,
    bytes_left: usize,
}

impl<'a> Names<'a> {
    pub fn new(source: &'a Labels, room_bytes: usize) -> Self {
        Self {
            source,
            texts: vec![String::new(), "(name left out of this page)".into()],
            text_indices: HashMap::from([(String::new(), 0)]),
            labels: vec![vec![0, 0, 0], vec![LEFT_OUT, 0, LEFT_OUT]],
            label_indices: HashMap::from([(Labels::NONE, 0)]),
            bytes_left: room_bytes,
        }
    }

    pub fn label(&mut self, id: LabelId) -> usize {
        if let Some(&index) = self.label_indices.get(&id) {
            return index;
        }
        let label = &self.source[id];
        if !self.take_room((3 + label.stack.len()) * INDEX_BYTES) {
            return LEFT_OUT;
        }
        let texts = [&label.name, &label.via, &label.tag].into_iter();
        let texts = texts.chain(&*label.stack).map(|text| self.text(text));
        let texts = texts.collect();
        self.labels.push(texts);
        self.label_indices.insert(id, self.labels.len() - 1);
        self.labels.len() - 1
    }

    pub fn text(&mut self, text: &str) -> usize {
        let text = crate::text::cut_at(text, MAX_CHARS);
        if let Some(&index) = self.text_indices.get(&*text) {
            return index;
        }
        if !self.take_room(text.len() + INDEX_BYTES) {
            return LEFT_OUT;
        }
        self.text_indices.insert(text.to_string(), self.texts.len());
        self.texts.push(text.into());
        self.texts.len() - 1
    }

    pub fn labels(&self) -> Value {
        json!(self.labels)
    }

    pub fn into_texts(self) -> Vec<String> {
        self.texts
    }

    fn take_room(&mut self, bytes: usize) -> bool {
        let left = self.bytes_left.checked_sub(bytes);
        left.map(|left| self.bytes_left = left).is_some()
    }
}
