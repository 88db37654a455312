//! Mixed operations on eight threads and four streams, with spilling and contents checked.
//! It fails unless everything that the device holds levels off.
//!
//! Usage: `soak OPERATIONS [sim|host|cuda]`. Only the simulator can count events, and it also
//! reports any race between streams.

use fastrand::Rng;
use std::error::Error as AnyError;
use std::sync::Mutex;
use stowmem::cuda::Cuda;
use stowmem::host::{Host, SwapSpace};
use stowmem::sim::Sim;
use stowmem::{Buffer, Device, Error, KIB, MIB, Spillable, Stream, View};

const THREADS: u64 = 8;
const ROUNDS: u64 = 20;
/// Each thread's slots for small, large and spillable buffers.
const SMALL: usize = 64;
const LARGE: usize = 2;
const SPILLABLE: usize = 32;
const GAUGES: [&str; 6] = [
    "held KiB",
    "bookkeeping B",
    "events",
    "mappings",
    "file KiB",
    "resident KiB",
];

/// Memory, and the byte that it is full of.
type Slot<T> = Option<(T, u8)>;

struct Shared {
    streams: Vec<Stream>,
    /// Buffers pass from thread to thread through this.
    exchange: Mutex<Slot<Buffer>>,
}

struct Worker {
    rng: Rng,
    plain: Vec<Slot<Buffer>>,
    spillable: Vec<Slot<Spillable>>,
    checks: u64,
    shortages: u64,
}

fn expect_all(stream: &Stream, view: View<'_>, byte: u8) -> Result<(), Error> {
    let mut bytes = vec![!byte; view.len() as usize];
    stream.download(&mut bytes, view)?;
    assert!(bytes.iter().all(|&it| it == byte), "contents were lost");
    Ok(())
}

impl Worker {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            plain: (0..SMALL + LARGE).map(|_| None).collect(),
            spillable: (0..SPILLABLE).map(|_| None).collect(),
            checks: 0,
            shortages: 0,
        }
    }

    fn run(&mut self, shared: &Shared, operations: u64) {
        for _ in 0..operations {
            let stream = &shared.streams[self.rng.usize(..shared.streams.len())];
            let (small, large) = (self.rng.usize(..SMALL), SMALL + self.rng.usize(..LARGE));
            let outcome = match self.rng.u32(..1000) {
                0..2 => self.use_spillable(stream),
                2..6 => self.use_plain(stream, large, 3 * MIB / 2),
                6..30 => {
                    std::mem::swap(&mut self.plain[small], &mut shared.exchange.lock().unwrap());
                    Ok(())
                }
                _ => self.use_plain(stream, small, 8 * KIB),
            };
            if let Err(error) = outcome {
                assert!(error.is_out_of_memory(), "{error}");
                self.shortages += 1;
            }
        }
    }

    fn use_plain(&mut self, stream: &Stream, slot: usize, most_bytes: u64) -> Result<(), Error> {
        let (slot, new_byte) = (&mut self.plain[slot], self.rng.u8(..));
        let Some((buffer, byte)) = slot else {
            let mut buffer = stream.alloc(self.rng.u64(1..most_bytes))?;
            stream.fill(&mut buffer, new_byte)?;
            *slot = Some((buffer, new_byte));
            return Ok(());
        };
        match self.rng.u8(..16) {
            0 => {
                expect_all(stream, View::from(&*buffer), *byte)?;
                self.checks += 1;
            }
            1 => {
                let mut copy = stream.alloc(buffer.len())?;
                stream.copy(&mut copy, &*buffer)?;
                *buffer = copy;
            }
            2 => {
                stream.fill(buffer, new_byte)?;
                *byte = new_byte;
            }
            _ => *slot = None,
        }
        Ok(())
    }

    fn use_spillable(&mut self, stream: &Stream) -> Result<(), Error> {
        let slot = &mut self.spillable[self.rng.usize(..SPILLABLE)];
        let Some((buffer, byte)) = slot else {
            let buffer = stream.alloc_spillable(self.rng.u64(1..512 * KIB))?;
            let byte = self.rng.u8(..);
            stream.fill(&mut buffer.pin_mut(stream)?, byte)?;
            *slot = Some((buffer, byte));
            return Ok(());
        };
        expect_all(stream, View::from(&buffer.pin(stream)?), *byte)?;
        self.checks += 1;
        if self.rng.u8(..4) == 0 {
            *slot = None;
        }
        Ok(())
    }
}

/// In the order of [`GAUGES`].
fn gauges(device: &Device, sim: &Sim, space: &SwapSpace) -> Result<[u64; 6], Box<dyn AnyError>> {
    let (stats, on_sim) = (device.stats(), sim.outstanding());
    let maps = std::fs::read_to_string("/proc/self/maps")?.lines().count();
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let resident = resident.ok_or("no VmRSS")?.trim_end_matches("kB").trim();
    Ok([
        stats.held_bytes / KIB,
        stats.bookkeeping_bytes,
        on_sim.events as u64,
        (maps + on_sim.chunks) as u64,
        std::fs::metadata(space.path())?.len() / KIB,
        resident.parse()?,
    ])
}

fn main() -> Result<(), Box<dyn AnyError>> {
    const USAGE: &str = "usage: soak OPERATIONS [sim|host|cuda]";
    let mut args = std::env::args().skip(1);
    let operations: u64 = args.next().and_then(|it| it.parse().ok()).ok_or(USAGE)?;
    let sim = Sim::builder().lag(32).build()?;
    let builder = match args.next().as_deref() {
        None | Some("sim") => Device::builder(sim.clone()),
        Some("host") => Device::builder(Host::new()),
        Some("cuda") => Device::builder(Cuda::open(0)?),
        Some(_) => return Err(USAGE.into()),
    };
    let space = SwapSpace::create(std::env::temp_dir())?;
    let builder = builder.limit(32 * MIB).spill_to_host(8 * MIB);
    let device = builder.spill_to_space(space.clone()).build()?;
    let streams = (0..4).map(|_| device.new_stream());
    let shared = Shared {
        streams: streams.collect::<Result<_, _>>()?,
        exchange: Mutex::default(),
    };
    let mut workers: Vec<_> = (0..THREADS).map(Worker::new).collect();

    let each = operations.div_ceil(ROUNDS * THREADS);
    let mut peaks = [[0; GAUGES.len()]; 2];
    println!(
        "{:>14}{}",
        "operations",
        GAUGES.map(|it| format!("{it:>14}")).concat()
    );
    for round in 0..ROUNDS {
        std::thread::scope(|scope| {
            for worker in &mut workers {
                scope.spawn(|| worker.run(&shared, each));
            }
        });
        device.check()?;
        sim.assert_no_violations();
        let now = gauges(&device, &sim, &space)?;
        let done = (round + 1) * THREADS * each;
        println!("{done:>14}{}", now.map(|it| format!("{it:>14}")).concat());
        let half = &mut peaks[usize::from(round >= ROUNDS / 2)];
        *half = std::array::from_fn(|gauge| half[gauge].max(now[gauge]));
    }

    let sum = |count: fn(&Worker) -> u64| workers.iter().map(count).sum::<u64>();
    let spilled = device.spill_stats();
    println!(
        "{} buffers read back, {} shortages, {} MiB spilled to the host and {} MiB to the file",
        sum(|worker| worker.checks),
        sum(|worker| worker.shortages),
        spilled.host.written_bytes / MIB,
        spilled.file.written_bytes / MIB,
    );
    drop((workers, shared, device));
    sim.assert_clean();
    for ((name, first), second) in GAUGES.into_iter().zip(peaks[0]).zip(peaks[1]) {
        if second > first + first / 4 {
            return Err(format!("{name} rose from {first} to {second} between the halves").into());
        }
    }
    println!("No gauge's peak in the second half is a quarter above that of the first.");
    Ok(())
}
