//! PyTorch memory snapshots: the allocator's final state, and the events that led to it.
//!
//! S1. A block is born at `alloc` and dies at `free_completed`.
//! S2. A block that is first seen dying, or is live at the end and never seen,
//!     was there before the recording began. Those come first, in address order.
//! S3. What the program held is worked backwards from its final segments.

mod annotations;
mod pools;
mod record;
mod stacks;

use super::{
    Devices, Format, Held, IncidentKind, LabelId, Labels, ReadError, Trace,
    builder::{Builder, Origin},
    devices::Candidate,
    error::quote,
    objects::{Document, Value},
};
use hashbrown::HashSet;
use pools::Pools;
use record::{Record, Walk};
use stacks::Stacks;
use std::collections::BTreeMap;

pub(super) fn read(document: &Document, wanted: Devices) -> Result<Vec<Trace>, ReadError> {
    let walk = Walk::new(&document.objects);
    let devices = devices(&walk, document.root)
        .map_err(|error| error.within("not a PyTorch memory snapshot"))?;
    let is_failure = |&entry: &Value| {
        walk.record(entry, "it")
            .is_ok_and(|entry| entry.text("action") == Some(b"oom"))
    };
    let candidates = devices.iter().map(|(&number, device)| Candidate {
        number: Some(number),
        failed: devices.len() > 1 && device.entries.iter().any(is_failure),
        entries: device.entries.len(),
        held: device.held,
    });
    let root = walk.record(document.root, "it").ok();
    wanted.read(candidates.collect(), |number| {
        read_device(&walk, root, &devices[&number.unwrap_or(0)])
    })
}

fn read_device<'a>(
    walk: &Walk<'a>,
    root: Option<Record<'a>>,
    device: &Device<'a>,
) -> Result<Trace, ReadError> {
    let in_entry =
        |index: usize| move |error: ReadError| error.within(format!("trace entry {}", index + 1));
    let mut entries = (device.entries.iter().enumerate())
        .map(|(index, &entry)| Entry::read(walk, entry).map_err(in_entry(index)))
        .collect::<Result<Vec<_>, _>>()?;
    let mut pools = Pools::default();
    pools.assign(walk, &device.segments, &mut entries)?;
    let mut builder = Builder::new(Format::Snapshot);
    builder.trace.pools = pools.list();
    builder.trace.expandable_segments = expandable_segments(walk, root, device, &entries);
    let mut reader = Reader {
        walk,
        stacks: Stacks::default(),
        held: 0,
        pools_hold: vec![0; builder.trace.pools.len() + 1],
        pools,
        builder,
    };
    reader.take_beginning(&device.segments, &entries)?;
    for (index, entry) in entries.iter().enumerate() {
        (reader.take(entry, index as u32 + 1)).map_err(in_entry(index))?;
    }
    let mut builder = reader.builder;
    if is_from_a_profile(&entries) {
        builder.trace.held.clear();
        builder.note("this snapshot was made from a profile, so it has no held bytes or streams");
    }
    if let Some(list) = root.and_then(|root| root.get("external_annotations"))
        && let Err(error) = annotations::add(walk, list, &mut builder)
    {
        builder.note(format!("left out annotations: {error}"));
    }
    builder.finish()
}

/// `profile_plot` adds categories, and makes up one segment that spans every address.
fn is_from_a_profile(entries: &[Entry<'_>]) -> bool {
    entries.iter().any(|it| it.record.get("category").is_some())
        && entries.iter().all(|it| it.growth() == 0)
}

/// What the segments show counts for more than the setting, which can be changed mid-run.
fn expandable_segments(
    walk: &Walk<'_>,
    root: Option<Record<'_>>,
    device: &Device<'_>,
    entries: &[Entry<'_>],
) -> Option<bool> {
    let maps = entries
        .iter()
        .any(|entry| entry.record.text("action") == Some(b"segment_map"));
    let segments = device
        .segments
        .iter()
        .filter_map(|segment| segment.number("is_expandable"));
    let settings = root.and_then(|root| walk.record(root.get("allocator_settings")?, "it").ok());
    let setting = settings.and_then(|settings| settings.number("expandable_segments"));
    (segments.chain(setting).chain(maps.then_some(1)).max()).map(|flag| flag != 0)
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
            let root = walk.record(root, "the outermost value")?;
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

/// One entry of a device's trace.
struct Entry<'a> {
    kind: Kind,
    size: u64,
    pool: u16,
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
        Ok(Self {
            kind,
            size,
            pool: 0,
            record,
        })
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
    size: u64,
    stream: u64,
    label: LabelId,
    pool: u16,
}

struct Reader<'a, 'w> {
    walk: &'w Walk<'a>,
    builder: Builder,
    stacks: Stacks,
    pools: Pools,
    held: i128,
    /// By the pool's number.
    pools_hold: Vec<i128>,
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
            self.count(-entry.growth(), entry.pool);
            match entry.kind {
                Kind::Allocate { address } => drop(seen.insert(address)),
                Kind::Free { address } if seen.insert(address) => {
                    let (size, stream, pool) = (entry.size, entry.stream(), entry.pool);
                    early.insert(
                        address,
                        Early {
                            size,
                            stream,
                            label: Labels::NONE,
                            pool,
                        },
                    );
                }
                _ => {}
            }
        }
        for &segment in segments {
            (self.take_segment(segment, &seen, &mut early))
                .map_err(|error| error.within("in a segment"))?;
        }

        for pool in 0..self.pools_hold.len() {
            self.hold(0, pool as u16);
        }
        for (address, block) in early {
            self.allocate(
                Origin::before(block.stream),
                address,
                block.size,
                block.label,
                block.pool,
            )?;
        }
        self.builder.begin_recording();
        if (entries.iter())
            .all(|entry| !matches!(entry.kind, Kind::Allocate { .. } | Kind::Free { .. }))
        {
            self.builder.note("the snapshot has no allocation events, so its live blocks are taken in address order");
        }
        Ok(())
    }

    fn take_segment(
        &mut self,
        segment: Record<'a>,
        seen: &HashSet<u64>,
        early: &mut BTreeMap<u64, Early>,
    ) -> Result<(), ReadError> {
        let pool = self
            .pools
            .named(self.walk, segment, "segment_pool_id")?
            .unwrap_or(0);
        self.count(segment.need_number("total_size")?.into(), pool);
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
            early.insert(
                address,
                Early {
                    size,
                    stream,
                    label,
                    pool,
                },
            );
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
                let label = self.label(entry.record)?;
                self.allocate(origin, address, entry.size, label, entry.pool)?;
            }
            Kind::Free { address } => self.builder.free(origin, address, Some(entry.size))?,
            Kind::Grow | Kind::Shrink => drop(self.hold(entry.growth(), entry.pool)),
            Kind::Failure => {
                let held = self.hold(0, 0);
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

    fn allocate(
        &mut self,
        origin: Origin,
        address: u64,
        size: u64,
        label: LabelId,
        pool: u16,
    ) -> Result<(), ReadError> {
        self.builder.allocate_over(origin, address, size, label)?;
        let trace = &mut self.builder.trace;
        if !trace.pools.is_empty() {
            trace.block_pools.resize(trace.blocks.len(), pool);
        }
        Ok(())
    }

    /// Changes what a pool holds, and gives the program's new total.
    fn hold(&mut self, growth: i128, pool: u16) -> u64 {
        let clamp = |held: i128| held.clamp(0, u64::MAX.into()) as u64;
        self.count(growth, pool);
        self.builder.hold(clamp(self.held));
        if let Some(private) = usize::from(pool).checked_sub(1) {
            let trace = &mut self.builder.trace;
            let (at, bytes) = (trace.events.len(), clamp(self.pools_hold[private + 1]));
            trace.pools[private].held.push(Held { at, bytes });
        }
        clamp(self.held)
    }

    fn count(&mut self, growth: i128, pool: u16) {
        self.held += growth;
        self.pools_hold[usize::from(pool)] += growth;
    }

    fn label(&mut self, owner: Record<'a>) -> Result<LabelId, ReadError> {
        (self.stacks).label(self.walk, owner, &mut self.builder.trace.labels)
    }
}
