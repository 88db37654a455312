//! The thread that plays the devices. It runs each stream's actions in order, once they
//! are due and what they wait for has run.

use super::clock::Clock;
use super::memory::Bytes;
use super::{ENDED, QUEUED, State, lock};
use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Host memory that an action touches.
pub(super) struct Span {
    start: usize,
    len: usize,
    _held: Option<Arc<Bytes>>,
}

impl Span {
    pub fn within(bytes: &Arc<Bytes>, range: Range<u64>) -> Self {
        Self {
            start: bytes.start + range.start as usize,
            len: (range.end - range.start) as usize,
            _held: Some(Arc::clone(bytes)),
        }
    }

    /// The caller's own memory, which it must keep valid.
    pub fn pageable(start: u64, len: u64) -> Self {
        Self {
            start: start as usize,
            len: len as usize,
            _held: None,
        }
    }
}

/// A host function and its argument.
#[derive(Clone, Copy)]
pub(super) struct Task(pub unsafe extern "C" fn(usize), pub usize);

pub(super) enum Action {
    Nothing,
    Fill(Vec<Span>, u8),
    Copy {
        to: Vec<Span>,
        from: Vec<Span>,
    },
    Call(Task),
    /// Notes the time.
    Stamp(Arc<OnceLock<Instant>>),
    /// Waits until a test opens the gate.
    Gate(u64),
}

pub(super) struct Queued {
    pub action: Action,
    /// Includes the stream's own earlier work.
    pub after: Clock,
    pub due: Instant,
}

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

pub(super) fn run() {
    let mut state = lock();
    loop {
        let now = Instant::now();
        let mut pause = Duration::from_secs(1);
        let mut has_moved = false;
        for stream in 0..state.streams.len() {
            while let Some(due) = state.next_due(stream) {
                if due > now {
                    pause = pause.min(due - now);
                    break;
                }
                state.run_next(stream);
                has_moved = true;
            }
        }
        if has_moved {
            ENDED.notify_all();
        } else {
            state = QUEUED.wait_timeout(state, pause).expect("no panic").0;
        }
    }
}

impl State {
    /// When the stream's next action may run, if only time holds it back.
    fn next_due(&self, stream: usize) -> Option<Instant> {
        let next = self.streams[stream].queue.front()?;
        let is_gated =
            matches!(next.action, Action::Gate(gate) if self.closed_gates.contains(&gate));
        (!is_gated && self.has_run(&next.after)).then_some(next.due)
    }

    fn run_next(&mut self, stream: usize) {
        let next = self.streams[stream]
            .queue
            .pop_front()
            .expect("a due action");
        match next.action {
            Action::Nothing | Action::Gate(_) => {}
            Action::Fill(spans, byte) => {
                for span in spans {
                    // SAFETY: the span holds its bytes, and only this thread runs actions.
                    unsafe { (span.start as *mut u8).write_bytes(byte, span.len) };
                }
            }
            Action::Copy { to, from } => copy(to, from),
            Action::Stamp(time) => _ = time.set(Instant::now()),
            Action::Call(task) => {
                self.known.join(&next.after);
                std::thread::spawn(move || call(task, stream));
                return;
            }
        }
        self.streams[stream].ended += 1;
    }
}

/// A host function has a thread of its own, so one that blocks holds up only its stream.
fn call(Task(function, data): Task, stream: usize) {
    IN_HOST_FUNCTION.set(true);
    // SAFETY: whoever queued it promised that this call is sound.
    unsafe { function(data) };
    lock().streams[stream].ended += 1;
    ENDED.notify_all();
    QUEUED.notify_all();
}

fn copy(to: Vec<Span>, mut from: Vec<Span>) {
    let mut sources = from.iter_mut().peekable();
    for mut target in to {
        while let Some(source) = sources.peek_mut().filter(|_| target.len > 0) {
            let len = target.len.min(source.len);
            // SAFETY: each span holds its bytes, or is memory that the caller keeps valid.
            unsafe { (source.start as *const u8).copy_to(target.start as *mut u8, len) };
            for span in [&mut target, &mut **source] {
                span.start += len;
                span.len -= len;
            }
            sources.next_if(|source| source.len == 0);
        }
    }
}
