//! PyTorch profiler traces: `[memory]` events among the calls that were timed.
//!
//! F1. Events are grouped by thread in the file, and are put in order of time here.
//! F2. A block that is first seen dying was there before the recording began. On an
//!     accelerator, what else the first event's total shows is one more such block.

mod event;
mod spans;

pub(super) use event::Event;

use super::{
    Devices, Format, IncidentKind, Labels, ReadError, Trace,
    builder::{Builder, Origin},
    devices::Candidate,
    limits,
};
use hashbrown::{HashMap, HashSet};
use serde_json::Value;
use spans::{Kind, Spans, Stacks};
use std::collections::BTreeMap;

/// What has been kept of a trace's events.
#[derive(Default)]
pub(super) struct Profile {
    pub events: usize,
    /// By device; `None` is the CPU.
    changes: BTreeMap<Option<u32>, Vec<Change>>,
    device_bytes: HashMap<u64, u64>,
    threads: HashMap<(i64, i64), u32>,
    spans: Spans,
}

/// An allocation, a free or a failure.
#[derive(Clone, Copy)]
struct Change {
    time: f64,
    /// [`Trace::NO_ADDRESS`] for a failure.
    address: u64,
    /// Negative for a free.
    bytes: i64,
    allocated_after: i64,
    reserved_after: u64,
    thread: u32,
    line: u32,
}

impl Change {
    fn is_failure(&self) -> bool {
        self.address == Trace::NO_ADDRESS
    }

    fn allocated_before(&self) -> i64 {
        (self.allocated_after).saturating_sub(if self.is_failure() { 0 } else { self.bytes })
    }
}

impl Profile {
    pub fn take_devices(&mut self, properties: &Value) {
        let devices = properties.as_array().into_iter().flatten();
        let size =
            |device: &Value| Some((device["id"].as_u64()?, device["totalGlobalMem"].as_u64()?));
        self.device_bytes = devices.filter_map(size).collect();
    }

    pub fn take(&mut self, event: &Event) -> Result<(), ReadError> {
        self.events += 1;
        if self.events > limits::EVENTS {
            return Err(ReadError::over_limit(limits::EVENTS, "events"));
        }
        let name = event.name.as_str().unwrap_or_default();
        if ["[memory]", "[OutOfMemory]"].contains(&name) {
            let taken = self.take_change(event, name == "[OutOfMemory]");
            return taken.map_err(|error| error.within(format!("trace event {}", self.events)));
        }
        if let Some(kind) = Kind::of(event.category.as_str().unwrap_or_default(), name)
            && let (Some(start), Some(duration)) = (event.time.as_f64(), event.duration.as_f64())
        {
            let thread = self.thread(event)?;
            self.spans.push(kind, name, thread, start, start + duration);
        }
        Ok(())
    }

    fn take_change(&mut self, event: &Event, failed: bool) -> Result<(), ReadError> {
        let need =
            |key: &str| ReadError::new(format!("{key:?} must be a whole number, in plain digits"));
        let whole = |value: &Value, key| value.as_i64().ok_or_else(|| need(key));
        let args = event.args.as_ref().ok_or_else(|| need("Bytes"))?;
        let device = match whole(&args.device_type, "Device Type")? {
            0 => None,
            _ => Some(u32::try_from(whole(&args.device_id, "Device Id")?).unwrap_or(0)),
        };
        // Some versions write addresses as signed numbers.
        let address = (args.address.as_u64()).or(args.address.as_i64().map(i64::cast_unsigned));
        let address = match address.filter(|&address| address != Trace::NO_ADDRESS) {
            _ if failed => Trace::NO_ADDRESS,
            address => address.ok_or_else(|| need("Addr"))?,
        };
        let change = Change {
            time: (event.time.as_f64()).ok_or_else(|| ReadError::new("\"ts\" must be a number"))?,
            address,
            bytes: whole(&args.bytes, "Bytes")?,
            allocated_after: args.total_allocated.as_i64().unwrap_or(0),
            reserved_after: args.total_reserved.as_u64().unwrap_or(0),
            thread: self.thread(event)?,
            line: self.events as u32,
        };
        self.changes.entry(device).or_default().push(change);
        match self.changes.len() > limits::DEVICES {
            true => Err(ReadError::over_limit(limits::DEVICES, "devices")),
            false => Ok(()),
        }
    }

    fn thread(&mut self, event: &Event) -> Result<u32, ReadError> {
        // Older traces write these numbers as strings.
        let id = |id: &Value| {
            id.as_i64()
                .or_else(|| id.as_str()?.parse().ok())
                .unwrap_or(0)
        };
        let next = self.threads.len();
        if next > limits::THREADS {
            return Err(ReadError::over_limit(limits::THREADS, "threads"));
        }
        Ok(*self
            .threads
            .entry((id(&event.process), id(&event.thread)))
            .or_insert(next as u32))
    }

    pub fn finish(mut self, devices: Devices) -> Result<Vec<Trace>, ReadError> {
        if self.changes.is_empty() {
            return Err(ReadError::new(
                "this profiler trace has no [memory] events: record it with profile_memory=True",
            ));
        }
        self.spans.sort();
        let candidates = self.changes.iter().map(|(&number, changes)| Candidate {
            number,
            failed: changes.iter().any(Change::is_failure),
            entries: changes.len(),
            held: 0,
        });
        devices.read(candidates.collect(), |number| {
            let changes = self.changes.remove(&number).unwrap_or_default();
            let mut trace = read(changes, number.is_none(), &self.spans)?;
            trace.device_bytes =
                number.and_then(|number| self.device_bytes.get(&u64::from(number)).copied());
            Ok(trace)
        })
    }
}

fn read(mut changes: Vec<Change>, on_cpu: bool, spans: &Spans) -> Result<Trace, ReadError> {
    put_in_order(&mut changes);
    let mut builder = Builder::new(Format::ProfilerTrace);
    builder.note(match spans.has_python() {
        true => "a profiler trace has no streams, and gives the line at which each function starts, not the line that allocates",
        false => "a profiler trace has no streams, and this one has no Python stacks: record with with_stack=True to see your code",
    });
    if spans.overflowed {
        builder.note("stacks lack some calls: the trace is over the limit of different names");
    }
    take_beginning(&changes, on_cpu, &mut builder)?;

    let says_held = changes.iter().any(|change| change.reserved_after > 0);
    let (mut stacks, start) = (Stacks::new(spans), changes[0].time);
    let micros = |time: f64| (time - start) as u64;
    // Each annotation's ends, as the changes before them.
    let place = |time: f64| changes.partition_point(|change| change.time < time) as u32;
    let annotations = spans.annotations().filter(|&(_, _, end)| end >= start);
    let annotations: Vec<_> = annotations
        .map(|(name, from, to)| (name, place(from), place(to)))
        .collect();
    let mut events_before = Vec::with_capacity(changes.len() + 1);
    for change in changes {
        let Change {
            time,
            address,
            thread,
            line,
            ..
        } = change;
        events_before.push(builder.trace.events.len() as u32);
        let origin = Origin {
            line,
            stream: 0,
            time_us: Some(micros(time)),
        };
        let size = change.bytes.unsigned_abs();
        // Memory is reserved before an allocation, and released after a free.
        if change.bytes < 0 && !change.is_failure() {
            builder.free(origin, address, Some(size))?;
        }
        if says_held {
            builder.hold(change.reserved_after);
        }
        if change.is_failure() {
            let label = stacks.label(thread, time, line, &mut builder);
            builder.incident(origin, IncidentKind::Failure, size, None, label)?;
        } else if change.bytes >= 0 {
            let label = stacks.label(thread, time, line, &mut builder);
            let allocated = builder.allocate_over(origin, address, size, label);
            allocated.map_err(|error| error.within(format!("trace event {line}")))?;
        }
    }
    events_before.push(builder.trace.events.len() as u32);
    for (name, from, to) in annotations {
        builder.annotate(
            name,
            events_before[from as usize] as usize,
            events_before[to as usize] as usize,
        );
    }
    builder.finish()
}

/// F1. Of changes at one time, each is the one whose total follows from the last.
fn put_in_order(changes: &mut [Change]) {
    const LOOK_AHEAD: usize = 64;
    changes.sort_unstable_by(|a, b| a.time.total_cmp(&b.time).then(a.line.cmp(&b.line)));
    for at in 1..changes.len() {
        let (total, time) = (changes[at - 1].allocated_after, changes[at].time);
        let mut tied = changes[at..]
            .iter()
            .take(LOOK_AHEAD)
            .take_while(|change| change.time == time);
        if let Some(next) = tied.position(|change| change.allocated_before() == total) {
            changes[at..=at + next].rotate_right(1);
        }
    }
}

/// F2.
fn take_beginning(
    changes: &[Change],
    on_cpu: bool,
    builder: &mut Builder,
) -> Result<(), ReadError> {
    let mut seen = HashSet::new();
    let firsts = changes
        .iter()
        .filter(|change| !change.is_failure() && seen.insert(change.address));
    let mut early: Vec<_> = firsts
        .filter(|change| change.bytes < 0)
        .map(|change| (change.address, change.bytes.unsigned_abs()))
        .collect();
    drop(seen);
    early.sort_unstable();
    // The CPU's total keeps counting blocks that were freed while no profiler ran.
    let total = if on_cpu {
        0
    } else {
        changes[0].allocated_before().max(0) as u64
    };
    let rest = early
        .iter()
        .fold(total, |rest, block| rest.saturating_sub(block.1));
    for (address, size) in (rest > 0)
        .then_some((Trace::NO_ADDRESS, rest))
        .into_iter()
        .chain(early)
    {
        builder.allocate(Origin::before(0), address, size, Labels::NONE)?;
    }
    builder.begin_recording();
    Ok(())
}
