//! Stream capture. A graph is its work in the order of capture, which every dependency
//! agrees with; its addresses are looked up again at each launch.

use super::clock::Clock;
use super::work::Work;
use super::{Answer, Refusal, State, require};
use crate::Rule;
use std::cell::Cell;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;
const INVALIDATED: Refusal = Refusal::Code(901);
const IMPLICIT: Refusal = Refusal::Code(906);

pub(super) struct Capture {
    origin: usize,
    mode: u32,
    thread: libc::pthread_t,
    work: Vec<Work>,
    /// The newest work of every stream in it.
    newest: Clock,
    is_spoilt: bool,
}

/// A stream's or an event's place in a capture.
#[derive(Clone)]
pub(super) struct Membership {
    capture: u64,
    after: Clock,
}

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub(super) fn exchange_mode(mode: &mut u32) -> Answer {
    require(*mode <= RELAXED, Rule::BadArgument)?;
    *mode = MODE.replace(*mode);
    Ok(())
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it can't fail.
    unsafe { libc::pthread_self() }
}

impl State {
    pub fn is_capturing(&self, stream: usize) -> bool {
        self.streams[stream].capture.is_some()
    }

    /// A `CUstreamCaptureStatus`. The default stream has none while a blocking one is captured.
    pub fn capture_status(&self, stream: usize) -> Answer<u32> {
        let mut partners = self.implicit_partners(stream).into_iter();
        require(!partners.any(|it| self.is_capturing(it)), IMPLICIT)?;
        let member = self.streams[stream].capture.as_ref();
        Ok(member.map_or(0, |it| 1 + u32::from(self.captures[&it.capture].is_spoilt)))
    }

    /// A number that the streams of one capture share, or 0.
    pub fn capture_id(&self, stream: usize) -> u64 {
        (self.streams[stream].capture.as_ref()).map_or(0, |it| it.capture)
    }

    pub fn spoil<T>(&mut self, member: &Membership, rule: Rule) -> Answer<T> {
        self.captures
            .entry(member.capture)
            .and_modify(|it| it.is_spoilt = true);
        Err(rule.into())
    }

    pub fn bar_if_capturing(&mut self, stream: usize, rule: Rule) -> Answer {
        let member = self.streams[stream].capture.clone();
        member.map_or(Ok(()), |member| self.spoil(&member, rule))
    }

    /// Guards a call that allocates, frees or waits, by the thread's and the captures' modes.
    pub fn bar_during_capture(&mut self) -> Answer {
        let mut is_barred = false;
        for capture in self.captures.values_mut().filter(|_| MODE.get() != RELAXED) {
            let is_own = capture.thread == this_thread() && capture.mode != RELAXED;
            if is_own || (capture.mode == GLOBAL && MODE.get() == GLOBAL) {
                capture.is_spoilt = true;
                is_barred = true;
            }
        }
        require(!is_barred, Rule::BarredInCapture)
    }

    pub fn begin_capture(&mut self, origin: usize, mode: u32) -> Answer {
        let is_default = origin == self.streams[origin].device;
        require(!is_default && !self.is_capturing(origin), Rule::BadCapture)?;
        require(mode <= RELAXED, Rule::BadArgument)?;
        let capture = self.new_handle();
        let begun = Capture {
            origin,
            mode,
            thread: this_thread(),
            work: Vec::new(),
            newest: Clock::default(),
            is_spoilt: false,
        };
        self.captures.insert(capture, begun);
        let after = Clock::default();
        self.streams[origin].capture = Some(Membership { capture, after });
        Ok(())
    }

    pub fn capture_work(&mut self, stream: usize, work: Work) -> Answer {
        let member = self.streams[stream]
            .capture
            .as_mut()
            .expect("a capturing stream");
        let capture = self.captures.get_mut(&member.capture).expect("its capture");
        require(!capture.is_spoilt, INVALIDATED)?;
        capture.work.push(work);
        member.after.raise(stream, capture.work.len() as u64);
        capture.newest.join(&member.after);
        Ok(())
    }

    /// Makes a stream wait for a captured event, which draws it into that capture.
    pub fn join_capture(&mut self, stream: usize, event: Membership) -> Answer {
        let is_default = stream == self.streams[stream].device;
        if is_default || !self.captures.contains_key(&event.capture) {
            return self.spoil(&event, Rule::CrossedCapture);
        }
        let member = self.streams[stream].capture.get_or_insert(event.clone());
        if member.capture != event.capture {
            return self.spoil(&event, Rule::CrossedCapture);
        }
        member.after.join(&event.after);
        Ok(())
    }

    /// Ends the capture that the stream began, if any, and gives its last place in it.
    pub fn abandon_capture(&mut self, stream: usize) -> Option<(Capture, Clock)> {
        let Membership { capture, after } = self.streams[stream].capture.clone()?;
        if self.captures[&capture].origin != stream {
            return None;
        }
        for stream in self.streams.iter_mut() {
            stream.capture.take_if(|it| it.capture == capture);
        }
        Some((self.captures.remove(&capture)?, after))
    }

    /// The capture ends even when this fails, by an injected fault too.
    pub fn end_capture(&mut self, stream: usize) -> Answer<u64> {
        let (capture, after) = self.abandon_capture(stream).ok_or(Rule::BadCapture)?;
        self.check_health()?;
        require(
            capture.mode == RELAXED || capture.thread == this_thread(),
            Rule::BadCapture,
        )?;
        require(!capture.is_spoilt, INVALIDATED)?;
        require(after.covers(&capture.newest), Rule::CrossedCapture)?;
        Ok(self.add_graph(capture.work))
    }

    pub fn graph(&self, handle: u64) -> Answer<Vec<Work>> {
        Ok(self.graphs.get(&handle).ok_or(Rule::DeadHandle)?.clone())
    }

    pub fn add_graph(&mut self, work: Vec<Work>) -> u64 {
        let handle = self.new_handle();
        self.graphs.insert(handle, work);
        handle
    }

    pub fn destroy_graph(&mut self, handle: u64) -> Answer {
        require(self.graphs.remove(&handle).is_some(), Rule::DeadHandle)
    }
}
