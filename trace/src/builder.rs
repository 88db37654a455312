//! Turns a reader's addresses into a [`Trace`]'s blocks and slots, keeping T1 to T3.

use super::{
    Action, Annotation, Block, Event, Format, Held, Incident, IncidentKind, LabelId, ReadError,
    Relabel, Trace, limits,
};
use hashbrown::HashMap;
use std::{cmp::Reverse, sync::Arc};

/// Where and when something happens.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub line: u32,
    pub stream: u64,
    /// Microseconds, on any clock.
    pub time_us: Option<u64>,
}

impl Origin {
    /// Before the recording began.
    pub fn before(stream: u64) -> Self {
        Self {
            line: 0,
            stream,
            time_us: None,
        }
    }
}

/// How often something odd was seen, for a note.
struct Oddity {
    what: String,
    count: u64,
    first_line: u32,
}

#[derive(Default)]
pub(super) struct Builder {
    pub trace: Trace,
    /// Blocks by address.
    live: HashMap<u64, u32>,
    live_bytes: u64,
    spare_slots: Vec<u32>,
    streams: HashMap<u64, u16>,
    first_time_us: Option<u64>,
    oddities: Vec<Oddity>,
}

impl Builder {
    pub fn new(format: Format) -> Self {
        let mut builder = Self::default();
        builder.trace.format = format;
        builder
    }

    pub fn knows_stream(&self, stream: u64) -> bool {
        self.streams.contains_key(&stream)
    }

    pub fn allocate(
        &mut self,
        origin: Origin,
        address: u64,
        size: u64,
        label: LabelId,
    ) -> Result<(), ReadError> {
        if size == 0 {
            self.skip(origin.line, "skipped allocations of 0 bytes");
            return Ok(());
        }
        let block = self.trace.blocks.len() as u32;
        if self.live.insert(address, block).is_some() {
            return Err(ReadError::new(format!(
                "{address:#x} is allocated while still live: \
                 a free is missing, or the rows are repeated or out of order"
            )));
        }
        self.live_bytes = (self.live_bytes.checked_add(size))
            .ok_or_else(|| ReadError::new("the live blocks add up to more than 2^64 bytes"))?;
        let slot = self.spare_slots.pop().unwrap_or_else(|| {
            self.trace.slots += 1;
            (self.trace.slots - 1) as u32
        });
        self.trace.blocks.push(Block { size, slot, label });
        self.trace.addresses.push(address);
        self.push(origin, Action::Allocate, block)?;
        if self.live_bytes > self.trace.peak_live {
            self.trace.peak_live = self.live_bytes;
            self.trace.peak_at = self.trace.events.len();
        }
        Ok(())
    }

    /// As [`Builder::allocate`], for a recorder that may have missed a free.
    pub fn allocate_over(
        &mut self,
        origin: Origin,
        address: u64,
        size: u64,
        label: LabelId,
    ) -> Result<(), ReadError> {
        if size > 0 && self.live.contains_key(&address) {
            let what = "blocks allocated again with no free between, which was added";
            self.remark(origin.line, what);
            self.free(origin, address, None)?;
        }
        self.allocate(origin, address, size, label)
    }

    /// Says that the blocks so far were live before the recording began.
    pub fn begin_recording(&mut self) {
        self.trace.blocks_before = self.trace.blocks.len();
    }

    pub fn relabel(&mut self, block: u32, label: LabelId) {
        let at = self.trace.events.len();
        self.trace.relabels.push(Relabel { at, block, label });
    }

    pub fn annotate(&mut self, name: &Arc<str>, from: usize, to: usize) {
        let (name, to) = (Arc::clone(name), to.max(from));
        self.trace.annotations.push(Annotation { name, from, to });
    }

    /// How many events came before a time, counting those from before the recording.
    pub fn events_before(&self, time_us: u64) -> usize {
        let since = time_us.saturating_sub(self.first_time_us.unwrap_or(0));
        let timed = self.trace.times_us.partition_point(|&time| time < since);
        timed.max(self.trace.blocks_before)
    }

    /// Frees the block at `address`, whose size the file gives as `size`.
    pub fn free(
        &mut self,
        origin: Origin,
        address: u64,
        size: Option<u64>,
    ) -> Result<(), ReadError> {
        let Some(index) = self.live.remove(&address) else {
            let what = match size {
                Some(0) => "skipped frees of 0 bytes",
                _ => {
                    "skipped frees of unknown blocks (if the recording began mid-run, the program had more live than is shown)"
                }
            };
            self.skip(origin.line, what);
            return Ok(());
        };
        let block = self.trace.blocks[index as usize];
        if size.is_some_and(|size| size != block.size) {
            let what = "frees whose size differs from the allocation's, which is the one used";
            self.remark(origin.line, what);
        }
        self.live_bytes -= block.size;
        self.spare_slots.push(block.slot);
        self.push(origin, Action::Free, index)
    }

    pub fn empty_cache(&mut self, origin: Origin) -> Result<(), ReadError> {
        self.push(origin, Action::EmptyCache, 0)
    }

    pub fn incident(
        &mut self,
        origin: Origin,
        kind: IncidentKind,
        size: u64,
        capacity: Option<u64>,
        label: LabelId,
    ) -> Result<(), ReadError> {
        let stream = self.stream(origin.stream)?;
        self.trace.incidents.push(Incident {
            kind,
            at: self.trace.events.len(),
            line: origin.line,
            stream,
            size,
            live: self.live_bytes,
            held: self.trace.held.last().map(|held| held.bytes),
            capacity,
            label,
        });
        Ok(())
    }

    /// Says what the recording program holds from now on.
    pub fn hold(&mut self, bytes: u64) {
        if self.trace.held.last().map(|held| held.bytes) != Some(bytes) {
            let at = self.trace.events.len();
            self.trace.held.push(Held { at, bytes });
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.trace.notes.push(note.into());
    }

    /// Leaves a row out, and says so.
    pub fn skip(&mut self, line: u32, what: &str) {
        self.trace.skipped_rows += 1;
        self.remark(line, what);
    }

    /// Counts something odd towards a note.
    pub fn remark(&mut self, line: u32, what: &str) {
        const KINDS: usize = 20;
        let known = |what: &str| self.oddities.iter().position(|odd| odd.what == what);
        let what = match known(what) {
            None if self.oddities.len() >= KINDS => "other rows skipped or in doubt",
            _ => what,
        };
        match known(what) {
            Some(index) => self.oddities[index].count += 1,
            None => self.oddities.push(Oddity {
                what: what.to_owned(),
                count: 1,
                first_line: line,
            }),
        }
    }

    pub fn finish(self) -> Result<Trace, ReadError> {
        let mut trace = self.trace;
        trace.streams = self.streams.len();
        if !matches!(trace.format, Format::RmmLog | Format::Snapshot) {
            trace.stream_handles.clear();
        }
        if (1..trace.events.len()).contains(&trace.blocks_before) {
            trace.notes.push(format!(
                "the recording began mid-run: {} blocks that were already live come first",
                trace.blocks_before
            ));
        }
        trace.notes.extend(held_below_live(&trace));
        (trace.annotations)
            .sort_unstable_by_key(|it| (it.from, Reverse(it.to), Arc::clone(&it.name)));
        for odd in self.oddities {
            let (what, place) = (odd.what, trace.place(odd.first_line));
            trace.notes.push(match odd.count {
                1 => format!("{what}: 1, at {place}"),
                count => format!("{what}: {count}, the first at {place}"),
            });
        }
        if trace.blocks.is_empty() && trace.problem.is_empty() && trace.failures().next().is_none()
        {
            let notes = trace.notes.iter().map(|note| format!("; {note}"));
            let notes: String = notes.collect();
            return Err(ReadError::new(format!("there are no allocations{notes}")));
        }
        if !trace.times_us.is_empty() {
            let last = trace.times_us[trace.times_us.len() - 1];
            trace.times_us.resize(trace.events.len(), last);
        }
        Ok(trace)
    }

    fn stream(&mut self, handle: u64) -> Result<u16, ReadError> {
        if let Some(&index) = self.streams.get(&handle) {
            return Ok(index);
        }
        let index = u16::try_from(self.streams.len())
            .map_err(|_| ReadError::over_limit(limits::STREAMS, "streams"))?;
        self.trace.stream_handles.push(handle);
        self.streams.insert(handle, index);
        Ok(index)
    }

    fn push(&mut self, origin: Origin, action: Action, block: u32) -> Result<(), ReadError> {
        if self.trace.events.len() == limits::EVENTS {
            return Err(ReadError::over_limit(limits::EVENTS, "events"));
        }
        let stream = self.stream(origin.stream)?;
        if let Some(now) = origin.time_us {
            // Threads log slightly out of order, and some events have no time.
            let times = &mut self.trace.times_us;
            let last = times.last().copied().unwrap_or(0);
            times.resize(self.trace.events.len(), last);
            let first = *self.first_time_us.get_or_insert(now);
            times.push(now.saturating_sub(first).max(last));
        }
        self.trace.events.push(Event {
            action,
            stream,
            block,
            line: origin.line,
        });
        Ok(())
    }
}

/// A warning, if the file has more bytes live at some point than it says were held.
fn held_below_live(trace: &Trace) -> Option<String> {
    let mut changes = trace.held.iter().peekable();
    let (mut held, mut worst) = (None, (0, 0));
    for (done, live) in (1..).zip(trace.live_bytes()) {
        // A file may give the new figure just before an event, or just after.
        let mut most = held;
        while let Some(change) = changes.next_if(|change| change.at <= done) {
            held = Some(change.bytes);
            most = most.max(held);
        }
        if let Some(most) = most.filter(|_| done >= trace.blocks_before)
            && live.saturating_sub(most) > worst.0
        {
            worst = (live - most, trace.events[done - 1].line);
        }
    }
    let (excess, place) = (worst.0, trace.place(worst.1));
    (excess > 0).then(|| {
        format!(
            "the file's held bytes are below its live ones, by {excess} bytes at {place}, which \
             can't be: it lacks some frees or some of what was held, so trust neither figure"
        )
    })
}
