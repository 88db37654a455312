//! Work as the caller describes it, checked and turned into actions when it is queued.

use super::clock::Clock;
use super::engine::{Action, Span, Task};
use super::memory::{Bytes, HOST, Kind, Touch};
use super::{Answer, State, require};
use crate::Rule;
use std::ops::Range;
use std::sync::Arc;

/// One end of a fill or a copy.
#[derive(Clone)]
pub(super) enum End {
    /// Memory that the stream's device can use.
    Local(u64),
    /// The same, or any device's `cuMemAlloc` memory.
    Unified(u64),
    /// Memory that this device owns and can use.
    Peer(u64, usize),
    /// Pinned or pageable host memory.
    Host(u64),
    /// A copy of pageable memory, taken during the call.
    Staged(Arc<Bytes>),
}

#[derive(Clone)]
pub(super) enum Work {
    Fill { to: End, byte: u8, len: u64 },
    Copy { to: End, from: End, len: u64 },
    Task(Task),
}

/// The part of a range that lies in one mapping.
struct Piece {
    mapping: u64,
    range: Range<u64>,
    writes: bool,
}

impl State {
    /// Queues work, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: usize, work: Work) -> Answer {
        let mut pieces = Vec::new();
        let device = self.streams[stream].device;
        let mut resolve = |end, len, writes| self.resolve(device, end, len, writes, &mut pieces);
        let action = match &work {
            Work::Fill { to, byte, len } => Action::Fill(resolve(to, *len, true)?, *byte),
            Work::Copy { to, from, len } => Action::Copy {
                to: resolve(to, *len, true)?,
                from: resolve(from, *len, false)?,
            },
            Work::Task(task) => Action::Call(*task),
        };
        if self.is_capturing(stream) {
            return self.capture_work(stream, work);
        }
        self.push(stream, action)?;
        let races = pieces
            .iter()
            .filter(|piece| self.touch(stream, piece))
            .count();
        if races > 0 {
            self.report(Rule::Race);
        }
        Ok(())
    }

    /// Copies from the host. Pageable memory is read before the call returns.
    ///
    /// # Safety
    /// Unless it is pinned, `from` is valid for reading `len` bytes.
    pub unsafe fn upload(&mut self, stream: usize, to: u64, from: *const u8, len: u64) -> Answer {
        let mut source = End::Host(from as u64);
        if len > 0 && self.memory.find(from as u64).is_none() && !self.is_capturing(stream) {
            let staged = Bytes::new(len)?;
            // SAFETY: the caller's promise, and the new bytes are as many.
            unsafe { from.copy_to(staged.start as *mut u8, len as usize) };
            source = End::Staged(staged);
        }
        let (to, from) = (End::Unified(to), source);
        self.submit(stream, Work::Copy { to, from, len })
    }

    /// Copies to the host, and gives what the caller waits for: with pageable memory, the copy.
    pub fn download(&mut self, stream: usize, to: u64, from: u64, len: u64) -> Answer<Clock> {
        let blocks = self.memory.find(to).is_none() && !self.is_capturing(stream);
        let (to, from) = (End::Host(to), End::Unified(from));
        self.submit(stream, Work::Copy { to, from, len })?;
        Ok(match blocks {
            true => self.streams[stream].clock.clone(),
            false => Clock::default(),
        })
    }

    /// Allocates in stream order: other streams must wait for this one before they use it.
    pub fn allocate_on(&mut self, stream: usize, len: u64) -> Answer<u64> {
        let start = self.allocate(self.streams[stream].device, len, Kind::Pooled)?;
        self.push(stream, Action::Nothing)?;
        let piece = Piece {
            mapping: start,
            range: 0..len,
            writes: true,
        };
        self.touch(stream, &piece);
        Ok(start)
    }

    fn resolve(
        &self,
        device: usize,
        end: &End,
        len: u64,
        writes: bool,
        pieces: &mut Vec<Piece>,
    ) -> Answer<Vec<Span>> {
        let (start, user) = match *end {
            End::Staged(ref bytes) => return Ok(vec![Span::within(bytes, 0..len)]),
            End::Host(at) if self.memory.find(at).is_none() => {
                return Ok(vec![Span::pageable(at, len)]);
            }
            End::Local(at) | End::Unified(at) | End::Host(at) => (at, device),
            End::Peer(at, owner) => (at, owner),
        };
        let (mut spans, mut done) = (Vec::new(), 0);
        while done < len {
            let (at, mapping, physical) =
                self.memory.find(start + done).ok_or(Rule::Inaccessible)?;
            let owner = physical.owner;
            let is_open = match (physical.kind, end) {
                (_, End::Host(_)) => owner == HOST,
                (_, End::Peer(..)) if owner != user => false,
                (Kind::Pinned, _) | (Kind::Plain, End::Unified(_)) => true,
                (Kind::Virtual, _) => mapping.open_to[user],
                (Kind::Plain, _) => owner == user || self.devices[owner].shares_plain,
                (Kind::Pooled, _) => owner == user || self.devices[owner].shares_pool,
            };
            // Only mapped pages join up: two allocations that touch are still two.
            require(
                is_open && (done == 0 || physical.kind == Kind::Virtual),
                Rule::Inaccessible,
            )?;
            let offset = start + done - at;
            let range = offset..offset + (len - done).min(mapping.len - offset);
            done += range.end - range.start;
            spans.push(Span::within(&physical.bytes, range.clone()));
            pieces.push(Piece {
                mapping: at,
                range,
                writes,
            });
        }
        Ok(spans)
    }

    /// Notes that the stream's newest work uses a piece, and says whether that is a race.
    fn touch(&mut self, stream: usize, piece: &Piece) -> bool {
        let Piece { range, writes, .. } = piece;
        let clock = &self.streams[stream].clock;
        let tick = clock.of(stream);
        let mapping = self
            .memory
            .mappings
            .get_mut(&piece.mapping)
            .expect("just resolved");
        mapping.used.raise(stream, tick);
        let physical = self
            .memory
            .physicals
            .get_mut(&mapping.physical)
            .expect("mapped");
        let mut races = false;
        physical.touches.retain(|old| {
            if old.tick <= self.known.of(old.stream) {
                return false;
            }
            let is_before = old.tick <= clock.of(old.stream);
            let overlaps = old.range.start < range.end && range.start < old.range.end;
            races |= overlaps && !is_before && (*writes || old.writes);
            // Whatever would race with a superseded use races with this one too.
            let is_inside = range.start <= old.range.start && old.range.end <= range.end;
            !(is_before && is_inside && (*writes || !old.writes))
        });
        physical.touches.push(Touch {
            range: range.clone(),
            stream,
            tick,
            writes: *writes,
        });
        races
    }
}
