//! From a snapshot's frames to labels that say who allocated.

use super::record::{Record, Walk};
use crate::{Label, LabelId, Labels, ReadError, pickle::Value};
use hashbrown::HashMap;
use std::rc::Rc;

const MAX_FRAMES: usize = 48;
/// C++ names run to thousands of bytes.
const MAX_TEXT_BYTES: usize = 160;

/// How much a frame tells the user, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    Machinery,
    Native,
    Torch,
    Caller,
}

#[derive(Default)]
pub(super) struct Stacks {
    by_list: HashMap<Value, LabelId>,
    frames: HashMap<[Option<Value>; 3], (Rc<str>, Interest)>,
}

impl Stacks {
    /// The label for the `frames` of an entry or a block.
    pub fn label(
        &mut self,
        walk: &Walk<'_>,
        owner: Record<'_>,
        labels: &mut Labels,
    ) -> Result<LabelId, ReadError> {
        let Some(list @ Value::List(_)) = owner.get("frames") else {
            return Ok(Labels::NONE);
        };
        if let Some(&id) = self.by_list.get(&list) {
            return Ok(id);
        }
        let mut frames = Vec::new();
        for &frame in walk.list(list, "frames")? {
            let frame = walk.record(frame, "a frame")?;
            let key = ["filename", "name", "line"].map(|key| frame.get(key));
            frames.push(
                self.frames
                    .entry(key)
                    .or_insert_with(|| describe(frame))
                    .clone(),
            );
        }
        // Python frames if there are any; named after the innermost outside PyTorch.
        let best = frames.iter().map(|frame| frame.1).max();
        let least = best.min(Some(Interest::Torch));
        let name = frames.iter().find(|frame| Some(frame.1) == best);
        let stack = frames.iter().filter(|frame| Some(frame.1) >= least);
        let id = labels.intern(Label {
            name: name.map(|frame| Rc::clone(&frame.0)).unwrap_or_default(),
            stack: stack
                .take(MAX_FRAMES)
                .map(|frame| Rc::clone(&frame.0))
                .collect(),
        });
        self.by_list.insert(list, id);
        Ok(id)
    }
}

fn describe(frame: Record<'_>) -> (Rc<str>, Interest) {
    let (name, path) = (frame.text("name"), frame.text("filename"));
    let (name, path) = (name.unwrap_or_default(), path.unwrap_or_default());
    let name = String::from_utf8_lossy(&name[..name.len().min(MAX_TEXT_BYTES)]);
    let path = String::from_utf8_lossy(&path[path.len().saturating_sub(MAX_TEXT_BYTES)..]);
    let parts: Vec<&str> = path.split(['/', '\\']).collect();
    let file = parts[parts.len().saturating_sub(2)..].join("/");

    let interest = if path.ends_with(".py") || path.starts_with('<') {
        let in_torch = parts
            .iter()
            .any(|part| ["torch", "torch_npu"].contains(part));
        if in_torch {
            Interest::Torch
        } else {
            Interest::Caller
        }
    } else if is_machinery(&name) {
        Interest::Machinery
    } else {
        Interest::Native
    };
    // A C++ name's parameters say nothing about who allocated.
    let name = name.replace("(anonymous namespace)::", "");
    let name = name.split('(').next().unwrap_or_default();
    let text = match (file.as_str(), frame.number("line").unwrap_or(0)) {
        ("" | "??", _) => name.to_owned(),
        (file, 0) => format!("{name} ({file})"),
        (file, line) => format!("{name} ({file}:{line})"),
    };
    (text.into(), interest)
}

/// Whether a native frame belongs to unwinding, allocating or dispatching.
fn is_machinery(name: &str) -> bool {
    const SIGNS: [&str; 9] = [
        "torch::unwind",
        "CapturedTraceback",
        "gather",
        "c10::",
        "at::detail::",
        "at::native::",
        "at::_ops::",
        "(anonymous namespace)",
        "at::TensorIterator",
    ];
    name.is_empty() || SIGNS.iter().any(|sign| name.contains(sign))
}
