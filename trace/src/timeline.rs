//! PyTorch's raw memory timelines: `[time, action, bytes, category]`, with no addresses.
//!
//! A free, or a write in place, is of the latest live block with its size and category.

use super::{
    Format, LabelId, ReadError, Trace,
    builder::{Builder, Origin},
    limits,
};
use hashbrown::HashMap;

const CATEGORIES: [&str; 8] = [
    "parameter",
    "optimizer state",
    "input",
    "temporary",
    "activation",
    "gradient",
    "autograd detail",
    "unknown category",
];

pub(super) struct Timeline {
    builder: Builder,
    labels: [LabelId; CATEGORIES.len()],
    /// By size and category. A block's index stands in for its address.
    live: HashMap<(u64, usize), Vec<u32>>,
    /// The block, and its category, between the two entries of a write in place.
    written: Option<(u32, usize)>,
    entries: u32,
}

impl Default for Timeline {
    fn default() -> Self {
        let mut builder = Builder::new(Format::MemoryTimeline);
        builder.note("a memory timeline has no addresses, streams, stacks or held bytes: blocks go by their category, and frees are matched by size");
        Self {
            labels: CATEGORIES.map(|name| builder.trace.labels.tag(name.as_bytes())),
            builder,
            live: HashMap::new(),
            written: None,
            entries: 0,
        }
    }
}

impl Timeline {
    pub fn take(&mut self, entry: [i64; 4]) -> Result<(), ReadError> {
        if self.entries as usize == limits::EVENTS {
            return Err(ReadError::over_limit(limits::EVENTS, "entries"));
        }
        self.entries += 1;
        (self.apply(entry)).map_err(|error| error.within(format!("trace entry {}", self.entries)))
    }

    fn apply(&mut self, [time, action, bytes, category]: [i64; 4]) -> Result<(), ReadError> {
        /// As microseconds since 1970, this is thousands of years away.
        const NANOSECONDS_FROM: u64 = 10u64.pow(17);
        let micros = |time: u64| {
            if time >= NANOSECONDS_FROM {
                time / 1000
            } else {
                time
            }
        };
        let (line, size) = (self.entries, bytes.unsigned_abs());
        let origin = Origin {
            line,
            stream: 0,
            time_us: u64::try_from(time).ok().map(micros),
        };
        let category = usize::try_from(category)
            .unwrap_or(usize::MAX)
            .min(CATEGORIES.len() - 1);
        let label = self.labels[category];
        let next = self.builder.trace.blocks.len() as u32;
        if let Some((block, was)) = self.written.take() {
            if action != 3 || bytes < 0 || size != self.builder.trace.blocks[block as usize].size {
                return Err(ReadError::new(
                    "the second half of a write in place is missing",
                ));
            }
            if was != category {
                self.builder.relabel(block, label);
            }
            self.live.entry((size, category)).or_default().push(block);
            return Ok(());
        }
        match (action, bytes.signum()) {
            (1..=4, 0) => self.builder.skip(line, "skipped entries of 0 bytes"),
            (1 | 2, 1) => {
                let is_early = action == 1
                    && self.builder.trace.blocks_before == self.builder.trace.events.len();
                let origin = if is_early { Origin::before(0) } else { origin };
                self.builder.allocate(origin, next.into(), size, label)?;
                self.builder.trace.blocks_before += usize::from(is_early);
                self.live.entry((size, category)).or_default().push(next);
            }
            (3, -1) => self.written = self.find(size, category),
            (3, 1) => self.builder.skip(line, "skipped writes to unknown blocks"),
            (4, -1) => {
                let block = self.find(size, category).map_or(next, |found| found.0);
                self.builder.free(origin, block.into(), Some(size))?;
            }
            (1..=4, _) => {
                return Err(ReadError::new(format!(
                    "action {action} can't be of {bytes} bytes"
                )));
            }
            _ => self.builder.skip(
                line,
                &format!("skipped entries with the unknown action {action}"),
            ),
        }
        Ok(())
    }

    /// Takes out a live block of this size, from another category if need be.
    fn find(&mut self, size: u64, category: usize) -> Option<(u32, usize)> {
        [category]
            .into_iter()
            .chain(0..CATEGORIES.len())
            .find_map(|category| {
                let blocks = self.live.get_mut(&(size, category))?;
                let block = blocks.pop();
                if blocks.is_empty() {
                    self.live.remove(&(size, category));
                }
                Some((block?, category))
            })
    }

    pub fn finish(mut self) -> Result<Trace, ReadError> {
        self.builder.trace.addresses = Vec::new();
        self.builder.finish()
    }
}
