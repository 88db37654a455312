//! Turns a reader's addresses into a [`Trace`]'s blocks and slots, keeping T1 to T3.

use super::{
    Action, Block, Event, Format, Held, Incident, IncidentKind, LabelId, ReadError, Trace, limits,
};
use hashbrown::HashMap;

/// Where and when something happens.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub line: u32,
    pub stream: u64,
    /// Microseconds, on any clock.
    pub time_us: Option<u64>,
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

    pub fn is_live(&self, address: u64) -> bool {
        self.live.contains_key(&address)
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
        for odd in self.oddities {
            let (what, place) = (odd.what, trace.place(odd.first_line));
            trace.notes.push(match odd.count {
                1 => format!("{what}: 1, at {place}"),
                count => format!("{what}: {count}, the first at {place}"),
            });
        }
        if trace.blocks.is_empty() && trace.failures().next().is_none() {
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
        let index = u16::try_from(self.streams.len()).map_err(|_| {
            ReadError::new(format!("over the limit of {} streams", limits::STREAMS))
        })?;
        self.streams.insert(handle, index);
        Ok(index)
    }

    fn push(&mut self, origin: Origin, action: Action, block: u32) -> Result<(), ReadError> {
        if self.trace.events.len() == limits::EVENTS {
            let cause = format!("over the limit of {} events", limits::EVENTS);
            return Err(ReadError::new(cause));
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
