//! A device on the simulator, with lagging streams, spilling, sparse buffers, capture,
//! waiting, worker threads and injected faults. After every step:
//!
//! - the simulator has seen no race, no early release and no dead handle;
//! - buffers are aligned, disjoint and backed, and pinned ones have not moved;
//! - what is read is what was written;
//! - the statistics and the budget say what the model does, and limits hold;
//! - waiters are served in order, and as soon as they fit;
//! - full tiers keep no buffer from being read;
//! - an error is a shortage or the injected fault.
//!
//! At the end the whole capacity can be allocated, and nothing is left.

mod actions;
mod checks;
mod item;
mod waiting;

pub use actions::ACTIONS;

use crate::{Counts, FileFault, Target, random_script, steps};
use item::Item;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use stowmem::core::backend::Streams;
use stowmem::host::SwapSpace;
use stowmem::internal::settle;
use stowmem::sim::{Call, Fault, Outstanding, Sim};
use stowmem::{
    Budget, Device, Error, Graph, GraphPool, KIB, MIB, Request, Reservation, Stream, Tier,
};

/// That of the largest device, which the sizes of requests are shares of.
const CAPACITY: u64 = 8 * MIB;
const TENANT_LIMIT: u64 = 2 * MIB;
const HOST_LIMIT: u64 = 2 * MIB;
const FILE_LIMIT: u64 = 4 * MIB;
/// The streams from this index on are the caller's, and are destroyed without notice.
const FIRST_BORROWED: usize = 3;

/// The std adapter.
pub static ADAPTER: Target = Target {
    run: |script| {
        let (settings, steps) = steps(script);
        let mut world = World::new(settings);
        let mut fault = None;
        for &step in steps {
            match step {
                [224..=255, nth, how, _] => fault = Some(Injection::from_bytes(nth % 8, how)),
                _ => _ = world.step(step, fault.take()),
            }
        }
        world.finish()
    },
    seed: random_script,
};

/// Takes, of each kind of step in `scripts`, the one that calls the backend most, up to
/// `most_calls`. Fails each of its calls on the backend or the file in turn, once and from
/// then on. Counts the faults by kind of step.
pub fn sweep(scripts: &[Vec<u8>], most_calls: u64) -> Counts {
    let mut busiest = BTreeMap::new();
    for script in scripts {
        let (settings, steps) = steps(script);
        let mut world = World::new(settings);
        for (at, &step) in steps.iter().enumerate() {
            let before = world.sim.total_calls();
            world.act(step, None);
            let calls = world.sim.total_calls() - before;
            let most = busiest
                .entry(actions::of(step[0]).0)
                .or_insert((0, at, script));
            if (most.0 + 1..=most_calls).contains(&calls) {
                *most = (calls, at, script);
            }
        }
        world.finish();
    }

    let mut counts = Counts::new();
    for (name, (_, at, script)) in busiest {
        let (settings, steps) = steps(script);
        for how in [0, 1, 4, 5] {
            for nth in 0.. {
                let mut world = World::new(settings);
                (steps[..at].iter()).for_each(|&step| _ = world.act(step, None));
                let struck = world.step(steps[at], Some(Injection::from_bytes(nth, how)));
                // The same call must now work, or fail for an honest shortage.
                world.step(steps[at], None);
                world.finish();
                if !struck {
                    break;
                }
                counts.add(name, true);
            }
        }
    }
    counts
}

#[derive(Clone, Copy)]
enum Injection {
    Backend(Fault),
    File { nth: u8, lasting: bool },
}

impl Injection {
    fn from_bytes(nth: u8, how: u8) -> Self {
        let (fault, lasting) = (Fault::nth(nth.into()), how & 1 == 1);
        let fault = if lasting { fault.from_then_on() } else { fault };
        // Another program has taken the memory.
        let taken = Error::DeviceFull {
            requested_bytes: 1,
            free_bytes: 0,
        };
        match how / 2 % 4 {
            0 | 1 => Self::Backend(fault),
            2 => Self::File { nth, lasting },
            _ => Self::Backend(fault.of(Call::Create).with_error(taken)),
        }
    }
}

/// A graph that fills one part of an item through a temporary.
struct Captured {
    graph: Graph,
    item: u32,
    part: usize,
    byte: u8,
}

/// What the handler panics with, when the settings ask for that.
struct HandlerPanic;

struct World {
    sim: Sim,
    capacity: u64,
    page: u64,
    has_pages: bool,
    lacking_tier: Option<Tier>,
    /// Reading the statistics polls the streams, so some runs do it seldom.
    compare_every: u32,
    steps: u32,
    device: Device,
    tenant: Budget,
    /// In the order in which they joined its line.
    waiters: Vec<waiting::Waiter>,
    reservations: Vec<Reservation>,
    space: SwapSpace,
    file_fault: FileFault,
    streams: Vec<Stream>,
    items: Vec<Item>,
    next_id: u32,
    /// Memory that is out by address alone.
    addresses: Vec<Range<u64>>,
    pool: GraphPool,
    graphs: Vec<Captured>,
    /// What was freed last, and the stream that was passed.
    freed: Vec<(Range<u64>, u64)>,
    /// Whether the backend has refused to destroy a handle, which a drop can't try again.
    lost_a_handle: bool,
    counts: Counts,
}

impl World {
    fn new([backend, lag, tiers, tuning]: [u8; 4]) -> Self {
        let (page, has_pages) = ([64 * KIB, MIB][usize::from(backend & 1)], backend & 6 != 6);
        let capacity = [2 * MIB, 3 * MIB, 4 * MIB, CAPACITY][usize::from(backend / 64)];
        let mut sim = Sim::builder().capacity(capacity).page_size(page);
        sim = sim.pages(has_pages);
        if lag >= 128 {
            sim = sim.lag(u64::from(lag % 32));
        }
        let sim = sim.build().unwrap();
        let (space, file_fault) = (
            SwapSpace::with_capacity(std::env::temp_dir(), 2 * FILE_LIMIT).unwrap(),
            FileFault::default(),
        );
        space.intercept(file_fault.hook());
        let mut device = Device::builder(sim.clone())
            .slack_percent(u32::from(tuning % 4) * 4)
            .wait_only_when_full(tuning & 4 != 0)
            .poison(tuning >= 224);
        let lacking_tier = [None, Some(Tier::Host), Some(Tier::File), None][usize::from(tiers % 4)];
        // Half the runs have tiers that are soon full.
        let shrink = if tiers & 8 == 0 { 1 } else { 16 };
        if lacking_tier != Some(Tier::Host) {
            device = device.spill_to_host(HOST_LIMIT / shrink);
        }
        if lacking_tier != Some(Tier::File) {
            device = (device.spill_to_space(space.clone())).spill_file_limit(FILE_LIMIT / shrink);
        }
        if tiers >= 192 {
            // This unwinds without the panic hook, which a fuzzer takes for a crash.
            device = device.on_shortage(|_| resume_unwind(Box::new(HandlerPanic)));
        }
        let device = device.build().unwrap();
        let mut world = Self {
            capacity,
            page,
            has_pages,
            lacking_tier,
            compare_every: if tuning & 8 == 0 { 1 } else { 16 },
            steps: 0,
            tenant: Budget::new("tenant", TENANT_LIMIT).unwrap(),
            waiters: Vec::new(),
            reservations: Vec::new(),
            space,
            file_fault,
            streams: vec![device.default_stream().clone()],
            items: Vec::new(),
            next_id: 0,
            addresses: Vec::new(),
            pool: GraphPool::like(&device, Request::default().tag(actions::SLEEPERS)).unwrap(),
            graphs: Vec::new(),
            freed: Vec::new(),
            lost_a_handle: false,
            counts: Counts::new(),
            sim,
            device,
        };
        for index in 1..=FIRST_BORROWED {
            world.streams.push(world.new_stream(index).unwrap());
        }
        world
    }

    fn new_stream(&self, index: usize) -> Result<Stream, Error> {
        if index < FIRST_BORROWED {
            return self.device.new_stream();
        }
        let raw = self.sim.create_stream(0)?;
        // SAFETY: the stream is live until the last call that passes it.
        unsafe { self.device.borrow_stream(raw) }.inspect_err(|_| {
            // SAFETY: nobody has it.
            let _ = unsafe { self.sim.destroy_stream(raw) };
        })
    }

    fn handles_destroyed(&self) -> [u64; 4] {
        use Call::{DestroyEvent, DestroyGraph, DestroyStream, Unreserve};
        [DestroyEvent, DestroyGraph, DestroyStream, Unreserve].map(|call| self.sim.calls(call))
    }

    /// Acts, and checks all that must hold.
    fn step(&mut self, step: [u8; 4], fault: Option<Injection>) -> bool {
        let struck = self.act(step, fault);
        let at = format!("step {}, {}", self.steps, actions::of(step[0]).0);
        self.check_memory(&at);
        if self.steps.is_multiple_of(self.compare_every) {
            self.check_figures(&at);
        }
        struck
    }

    /// Tells whether the fault struck.
    fn act(&mut self, [kind, a, b, c]: [u8; 4], fault: Option<Injection>) -> bool {
        let (name, action) = actions::of(kind);
        match fault {
            Some(Injection::Backend(fault)) => self.sim.inject(fault),
            Some(Injection::File { nth, lasting }) => self.file_fault.inject(nth, lasting),
            None => {}
        }
        let (destroyed, at) = (self.handles_destroyed(), usize::from(c % 4));
        let step = actions::Step {
            stream: self.streams[at].clone(),
            at,
            part: usize::from(c / 4 % 4),
            how: c / 16,
            a,
            b,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| action(self, &step)));
        drop(step);
        settle(&self.tenant);
        let struck = self.sim.clear_faults() | self.file_fault.clear();
        settle(&self.tenant);
        self.lost_a_handle |= struck && destroyed != self.handles_destroyed();
        self.counts.add("faults", struck);
        self.steps += 1;
        let at = format!("step {}, {name}", self.steps);
        match outcome {
            Ok(Ok(())) | Ok(Err(Error::WouldBlock { .. } | Error::NoRoomToGrow { .. })) => {}
            Ok(Err(error)) if error.is_out_of_memory() => self.counts.add("exhaustion", true),
            Ok(Err(Error::Backend(_))) if struck => {}
            Ok(Err(error)) => panic!("{at}: {error}"),
            Err(payload) if payload.is::<HandlerPanic>() => self.counts.add("handler panics", true),
            Err(_) => panic!("{at}"),
        }
        struck
    }

    fn finish(mut self) -> Counts {
        let stream = self.streams[1].clone();
        self.graphs.clear();
        self.waiters.clear();
        self.reservations.clear();
        settle(&self.tenant);
        for range in self.addresses.drain(..) {
            // SAFETY: the address is out, and ours.
            unsafe { stream.free_raw(range.start, 0) }.unwrap();
        }
        // Those on the device go first, which leaves room for each of the rest.
        self.items.sort_by_key(|item| item.resident_len() > 0);
        while let Some(mut item) = self.items.pop() {
            (0..item::PARTS).for_each(|part| item.verify(&stream, part).unwrap());
        }
        self.check_figures("the end");
        let spilled = self.device.spill_stats();
        let mut counts = std::mem::take(&mut self.counts);
        counts.add("KiB spilled to the host", spilled.host.written_bytes / KIB);
        counts.add(
            "KiB borrowed for exchanges",
            spilled.borrowed.written_bytes / KIB,
        );
        counts.add("KiB spilled to the file", spilled.file.written_bytes / KIB);

        stream
            .fill(&mut stream.alloc(self.capacity).unwrap(), 0)
            .unwrap();
        self.device.trim(0).unwrap();
        assert_eq!((self.sim.held_bytes(), self.space.held_bytes()), (0, 0));
        let (sim, lost_a_handle) = (self.sim.clone(), self.lost_a_handle);
        // SAFETY: the stream is ours, and is not passed again.
        unsafe { sim.destroy_stream(self.streams[FIRST_BORROWED].raw()) }.unwrap();
        drop((self, stream));
        sim.assert_no_violations();
        let left = sim.outstanding();
        assert_eq!((left.regions, left.chunks, left.host_regions), (0, 0, 0));
        assert!(lost_a_handle || left == Outstanding::default(), "{left:?}");
        counts
    }
}
