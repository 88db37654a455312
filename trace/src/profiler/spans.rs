//! The calls that a profiler timed. Those that are open at an allocation are its stack.

use crate::{
    Label, LabelId, Labels,
    builder::Builder,
    frames::{self, Frame, Interest},
    limits,
};
use hashbrown::HashMap;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Python,
    Operator,
    Annotation,
    Step,
}

struct Span {
    start: f64,
    end: f64,
    thread: u32,
    name: u32,
}

/// Every thread's calls.
#[derive(Default)]
pub(super) struct Spans {
    all: Vec<Span>,
    names: Vec<(Frame, Kind)>,
    /// For each kind, indices into `names`.
    ids: [HashMap<Box<str>, u32>; 4],
    /// Whether some calls were left out, for want of room for their names.
    pub overflowed: bool,
}

impl Kind {
    pub fn of(category: &str, name: &str) -> Option<Self> {
        match category {
            "python_function" => Some(Self::Python),
            "cpu_op" | "Operator" | "user_annotation" if name.starts_with("ProfilerStep#") => {
                Some(Self::Step)
            }
            // Before PyTorch 1.12, annotations are filed as operators.
            "cpu_op" | "Operator" if !name.contains('#') => Some(Self::Operator),
            "cpu_op" | "Operator" | "user_annotation" => Some(Self::Annotation),
            _ => None,
        }
    }
}

impl Spans {
    pub fn push(&mut self, kind: Kind, name: &str, thread: u32, start: f64, end: f64) {
        let name = frames::without_address(name);
        let mut tails = name.len().saturating_sub(limits::NAME_BYTES)..;
        let name = tails.find_map(|start| name.get(start..)).unwrap_or(name);
        let ids = &mut self.ids[kind as usize];
        let name = match ids.get(name) {
            Some(&id) => id,
            None if self.names.len() == limits::SPAN_NAMES => return self.overflowed = true,
            None => {
                ids.insert(name.into(), self.names.len() as u32);
                let frame = match kind {
                    Kind::Python => Frame::of_profiled_call(name),
                    _ => Frame::plain(name),
                };
                self.names.push((frame, kind));
                self.names.len() as u32 - 1
            }
        };
        self.all.push(Span {
            start,
            end,
            thread,
            name,
        });
    }

    /// Must come between the last `push` and the first look.
    pub fn sort(&mut self) {
        self.all.sort_unstable_by(|a, b| {
            (a.thread.cmp(&b.thread).then(a.start.total_cmp(&b.start)))
                .then(b.end.total_cmp(&a.end))
        });
    }

    pub fn has_python(&self) -> bool {
        !self.ids[Kind::Python as usize].is_empty()
    }

    /// The name, start and end of each step and annotation.
    pub fn annotations(&self) -> impl Iterator<Item = (&Arc<str>, f64, f64)> {
        self.all
            .iter()
            .filter_map(|span| match &self.names[span.name as usize] {
                (frame, Kind::Annotation | Kind::Step) => Some((&frame.text, span.start, span.end)),
                _ => None,
            })
    }
}

/// Follows each thread's open calls forwards in time.
pub(super) struct Stacks<'a> {
    spans: &'a Spans,
    threads: HashMap<u32, Thread<'a>>,
    labels: HashMap<Vec<u32>, LabelId>,
    frames_kept: usize,
}

struct Thread<'a> {
    to_come: &'a [Span],
    open: Vec<&'a Span>,
}

impl<'a> Stacks<'a> {
    pub fn new(spans: &'a Spans) -> Self {
        let threads = spans.all.chunk_by(|a, b| a.thread == b.thread);
        let threads = threads.map(|to_come| {
            (
                to_come[0].thread,
                Thread {
                    to_come,
                    open: Vec::new(),
                },
            )
        });
        Self {
            spans,
            threads: threads.collect(),
            labels: HashMap::new(),
            frames_kept: 0,
        }
    }

    /// The label for what `thread` is doing at `time`, which is no earlier than the last.
    pub fn label(&mut self, thread: u32, time: f64, line: u32, builder: &mut Builder) -> LabelId {
        let names = &self.spans.names;
        let Some(Thread { to_come, open }) = self.threads.get_mut(&thread) else {
            return Labels::NONE;
        };
        open.retain(|span| span.end >= time);
        while let Some((span, later)) = to_come.split_first().filter(|next| next.0.start <= time) {
            // A step's name has its number, which would set each step's stacks apart.
            let counts = span.end >= time && names[span.name as usize].1 != Kind::Step;
            if counts && open.len() == limits::SPAN_DEPTH {
                builder.remark(
                    line,
                    "calls left out of stacks that are over the limit of depth",
                );
            } else if counts {
                open.push(span);
            }
            *to_come = later;
        }
        let key: Vec<u32> = open.iter().map(|span| span.name).collect();
        if let Some(&id) = self.labels.get(&key) {
            return id;
        }
        let outwards = || key.iter().rev().map(|&name| &names[name as usize]);
        let mut label = owner(outwards());
        if self.frames_kept > limits::SPAN_FRAMES {
            builder.remark(
                line,
                "blocks with a name but no stack, past the limit of frames",
            );
            return builder.trace.labels.intern(label);
        }
        // A label costs about as much as this many frames.
        self.frames_kept += key.len() + 16;
        label.stack = outwards().map(|name| Arc::clone(&name.0.text)).collect();
        let id = builder.trace.labels.intern(label);
        self.labels.insert(key, id);
        id
    }
}

/// A label's `name` and `via`, from the open calls, innermost first.
///
/// A profiler gives only a function's first line, so the operator tells its blocks apart. The
/// innermost is nearly always `aten::empty`, and the outermost says more.
fn owner<'a>(calls: impl Iterator<Item = &'a (Frame, Kind)> + Clone) -> Label {
    let is_own = |call: &&(Frame, Kind)| call.0.interest == Interest::Own;
    let own = calls.clone().find(is_own);
    let from_own = calls.clone().take_while(|call| !is_own(call));
    let operator = from_own.filter(|call| call.1 == Kind::Operator).last();
    let text =
        |call: Option<&(Frame, Kind)>| call.map_or_else(Arc::default, |it| it.0.text.clone());
    let in_library = Some(frames::via(calls.clone().map(|call| &call.0)));
    Label {
        name: text(own.or(operator).or(calls.clone().next())),
        via: (in_library.filter(|via| !via.is_empty())).unwrap_or_else(|| text(own.and(operator))),
        ..Label::default()
    }
}
