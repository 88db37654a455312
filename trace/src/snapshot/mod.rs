//! PyTorch memory snapshots: the allocator's final state, and the events that led to it.
//!
//! S1. A block is born at `alloc` and dies at `free_completed`.
//! S2. A block that is first seen dying, or is live at the end and never seen,
//!     was there before the recording began. Those come first, in address order.
//! S3. What the program held is worked backwards from its final segments.

mod record;
mod stacks;

use super::{
    Format, IncidentKind, LabelId, Labels, ReadError, Trace,
    builder::{Builder, Origin},
    error::quote,
    pickle::{Pickle, Value},
};
use hashbrown::HashSet;
use record::{Record, Walk};
use stacks::Stacks;
use std::collections::BTreeMap;

pub(super) fn read(pickle: &Pickle, device: Option<u32>) -> Result<Trace, ReadError> {
    let walk = Walk::new(pickle);
    let mut devices = devices(&walk, pickle.root)
        .map_err(|error| error.within("not a PyTorch memory snapshot"))?;
    let mut reader = Reader {
        walk: &walk,
        builder: Builder::new(Format::Snapshot),
        stacks: Stacks::default(),
        held: 0,
    };
    let number = choose(&devices, device, &mut reader.builder.trace.notes)?;
    reader.builder.trace.device = Some(number);
    let Device {
        segments, entries, ..
    } = devices.remove(&number).unwrap_or_default();

    let in_entry =
        |index: usize| move |error: ReadError| error.within(format!("trace entry {}", index + 1));
    let entries = (entries.iter().enumerate())
        .map(|(index, &entry)| Entry::read(&walk, entry).map_err(in_entry(index)))
        .collect::<Result<Vec<_>, _>>()?;
    reader.take_beginning(&segments, &entries)?;
    for (index, entry) in entries.iter().enumerate() {
        reader
            .take(entry, index as u32 + 1)
            .map_err(in_entry(index))?;
    }
    reader.builder.finish()
}

/// One device's part of a snapshot.
#[derive(Default)]
struct Device<'a> {
    segments: Vec<Record<'a>>,
    held: u64,
    entries: &'a [Value],
}

/// The devices that have segments or events.
fn devices<'a>(walk: &Walk<'a>, root: Value) -> Result<BTreeMap<u32, Device<'a>>, ReadError> {
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    let (segments, traces) = match root {
        Value::List(_) => (root, None),
        _ => {
            let root = walk.record(root, "the pickled value")?;
            (root.need("segments")?, root.get("device_traces"))
        }
    };
    let mut devices = BTreeMap::<u32, Device>::new();
    for &segment in walk.list(segments, "\"segments\"")? {
        let segment = walk.record(segment, "a segment")?;
        let number = u32::try_from(segment.number("device").unwrap_or(0))
            .map_err(|_| ReadError::new("a segment's device number is too large"))?;
        let device = devices.entry(number).or_default();
        device.held = (device.held).saturating_add(segment.need_number("total_size")?);
        device.segments.push(segment);
    }
    if let Some(traces) = traces {
        for (number, &entries) in (0..).zip(walk.list(traces, "\"device_traces\"")?) {
            let entries = walk.list(entries, "a device's trace")?;
            if !entries.is_empty() {
                devices.entry(number).or_default().entries = entries;
            }
        }
    }
    Ok(devices)
}

fn choose(
    devices: &BTreeMap<u32, Device<'_>>,
    asked: Option<u32>,
    notes: &mut Vec<String>,
) -> Result<u32, ReadError> {
    let busiest =
        (devices.iter().rev()).max_by_key(|(_, device)| (device.entries.len(), device.held));
    let Some((&busiest, _)) = busiest else {
        return Err(ReadError::new(
            "there are no allocations: the snapshot is empty",
        ));
    };
    let numbers: Vec<_> = devices.keys().take(64).map(u32::to_string).collect();
    let numbers = numbers.join(", ");
    match asked {
        Some(asked) if devices.contains_key(&asked) => Ok(asked),
        Some(asked) => Err(ReadError::new(format!(
            "the snapshot has nothing on device {asked}; its devices are {numbers}"
        ))),
        None => {
            if devices.len() > 1 {
                notes.push(format!(
                    "using device {busiest}, the busiest of devices {numbers}; choose with --device"
                ));
            }
            Ok(busiest)
        }
    }
}

/// One entry of a device's trace.
struct Entry<'a> {
    kind: Kind,
    size: u64,
    record: Record<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Allocate {
        address: u64,
    },
    Free {
        address: u64,
    },
    Grow,
    Shrink,
    Failure,
    /// Says nothing that other entries don't.
    Redundant,
    Unknown,
}

impl<'a> Entry<'a> {
    fn read(walk: &Walk<'a>, entry: Value) -> Result<Self, ReadError> {
        let record = walk.record(entry, "it")?;
        let address = record.need_number("addr");
        let kind = match record.need_text("action")? {
            b"alloc" => Kind::Allocate { address: address? },
            b"free_completed" | b"free" => Kind::Free { address: address? },
            b"segment_alloc" | b"segment_map" => Kind::Grow,
            b"segment_free" | b"segment_unmap" => Kind::Shrink,
            b"oom" => Kind::Failure,
            b"free_requested" | b"snapshot" => Kind::Redundant,
            _ => Kind::Unknown,
        };
        let size = match kind {
            Kind::Redundant | Kind::Unknown => 0,
            _ => record.need_number("size")?,
        };
        Ok(Self { kind, size, record })
    }

    fn growth(&self) -> i128 {
        match self.kind {
            Kind::Grow => self.size.into(),
            Kind::Shrink => -i128::from(self.size),
            _ => 0,
        }
    }

    fn stream(&self) -> u64 {
        self.record.number("stream").unwrap_or(0)
    }
}

/// A block from before the recording began.
struct Early {
    origin: Origin,
    size: u64,
    label: LabelId,
}

impl Early {
    fn new(size: u64, stream: u64, label: LabelId) -> Self {
        let origin = Origin {
            line: 0,
            stream,
            time_us: None,
        };
        Self {
            origin,
            size,
            label,
        }
    }
}

struct Reader<'a, 'w> {
    walk: &'w Walk<'a>,
    builder: Builder,
    stacks: Stacks,
    held: i128,
}

impl<'a> Reader<'a, '_> {
    /// S2 and S3.
    fn take_beginning(
        &mut self,
        segments: &[Record<'a>],
        entries: &[Entry<'a>],
    ) -> Result<(), ReadError> {
        let (mut seen, mut early) = (HashSet::new(), BTreeMap::new());
        for entry in entries {
            self.held -= entry.growth();
            match entry.kind {
                Kind::Allocate { address } => drop(seen.insert(address)),
                Kind::Free { address } if seen.insert(address) => {
                    early.insert(
                        address,
                        Early::new(entry.size, entry.stream(), Labels::NONE),
                    );
                }
                _ => {}
            }
        }
        for &segment in segments {
            (self.take_segment(segment, &seen, &mut early))
                .map_err(|error| error.within("in a segment"))?;
        }

        self.hold(0);
        for (address, block) in early {
            (self.builder).allocate(block.origin, address, block.size, block.label)?;
        }
        let trace = &mut self.builder.trace;
        trace.blocks_before = trace.blocks.len();
        if (entries.iter())
            .all(|entry| !matches!(entry.kind, Kind::Allocate { .. } | Kind::Free { .. }))
        {
            let note = "the snapshot has no allocation events, so its live blocks are taken in address order";
            trace.notes.push(note.to_owned());
        } else if trace.blocks_before > 0 {
            trace.notes.push(format!(
                "the recording began mid-run: {} blocks that were already live come first",
                trace.blocks_before
            ));
        }
        Ok(())
    }

    fn take_segment(
        &mut self,
        segment: Record<'a>,
        seen: &HashSet<u64>,
        early: &mut BTreeMap<u64, Early>,
    ) -> Result<(), ReadError> {
        self.held += i128::from(segment.need_number("total_size")?);
        let stream = segment.number("stream").unwrap_or(0);
        let mut next = segment.need_number("address")?;
        for &block in self.walk.list(segment.need("blocks")?, "\"blocks\"")? {
            let block = self.walk.record(block, "a block")?;
            let address = block.number("address").unwrap_or(next);
            let extent = block.need_number("size")?;
            next = next.saturating_add(extent);
            if block.need_text("state")? == b"inactive" || seen.contains(&address) {
                continue;
            }
            // Before PyTorch 2.1, the request and its frames are in a history.
            let history = block
                .get("history")
                .map(|list| self.walk.list(list, "\"history\""));
            let latest = history.transpose()?.and_then(<[Value]>::first);
            let latest = latest
                .map(|&item| self.walk.record(item, "a history"))
                .transpose()?;
            let size = (block.number("requested_size"))
                .or_else(|| latest?.number("real_size"))
                .unwrap_or(extent);
            let label = self.label(latest.unwrap_or(block))?;
            early.insert(address, Early::new(size, stream, label));
        }
        Ok(())
    }

    fn take(&mut self, entry: &Entry<'a>, line: u32) -> Result<(), ReadError> {
        let origin = Origin {
            line,
            stream: entry.stream(),
            time_us: entry.record.number("time_us"),
        };
        match entry.kind {
            Kind::Allocate { address } => {
                if self.builder.is_live(address) {
                    self.builder.remark(
                        line,
                        "blocks allocated again with no free between, which was added",
                    );
                    self.builder.free(origin, address, None)?;
                }
                let label = self.label(entry.record)?;
                self.builder.allocate(origin, address, entry.size, label)?;
            }
            Kind::Free { address } => self.builder.free(origin, address, Some(entry.size))?,
            Kind::Grow | Kind::Shrink => drop(self.hold(entry.growth())),
            Kind::Failure => {
                let held = self.hold(0);
                let capacity =
                    (entry.record.number("device_free")).map(|free| held.saturating_add(free));
                let label = self.label(entry.record)?;
                (self.builder).incident(
                    origin,
                    IncidentKind::Failure,
                    entry.size,
                    capacity,
                    label,
                )?;
            }
            Kind::Redundant => {}
            Kind::Unknown => {
                let action = quote(entry.record.need_text("action")?);
                self.builder.skip(
                    line,
                    &format!("skipped entries with the unknown action {action}"),
                );
            }
        }
        Ok(())
    }

    /// Changes what the program holds, and gives the new figure.
    fn hold(&mut self, growth: i128) -> u64 {
        self.held += growth;
        let held = self.held.clamp(0, u64::MAX.into()) as u64;
        self.builder.hold(held);
        held
    }

    fn label(&mut self, owner: Record<'a>) -> Result<LabelId, ReadError> {
        (self.stacks).label(self.walk, owner, &mut self.builder.trace.labels)
    }
}
