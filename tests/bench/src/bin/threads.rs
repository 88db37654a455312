//! How small allocations scale with threads, and how long the slowest warm ones take.
//!
//! Rounds are short and interleaved, and each rate is the best of them, so that a
//! moment with free cores is enough. `threads [ROUNDS]`.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;
use stowmem::sim::Sim;
use stowmem::{Buffer, Device, Error, KIB, MIB, Stream};

const THREAD_COUNTS: [usize; 3] = [1, 2, 8];
const ALLOCATIONS_PER_ROUND: usize = 160_000;
const LIVE: usize = 16;
const SAMPLES: usize = 500_000;

/// A stream with a ring of live buffers, of which each step replaces the oldest.
struct Worker {
    stream: Stream,
    lens: Vec<u64>,
    live: [Option<Buffer>; LIVE],
}

impl Worker {
    fn new(device: &Device, seed: u64, most_bytes: u64) -> Result<Self, Error> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut worker = Self {
            stream: device.new_stream()?,
            lens: (0..1024).map(|_| rng.u64(1..=most_bytes)).collect(),
            live: Default::default(),
        };
        worker.churn(8192)?;
        Ok(worker)
    }

    fn churn(&mut self, steps: usize) -> Result<(), Error> {
        for (step, &len) in self.lens.iter().cycle().take(steps).enumerate() {
            self.live[step % LIVE] = Some(black_box(self.stream.alloc(len)?));
        }
        Ok(())
    }

    /// The median and 99.9th percentile in nanoseconds, less the clock's own time.
    fn latencies(&mut self) -> Result<[f64; 2], Error> {
        let (mut times, mut clock) = (Vec::new(), Vec::new());
        for (step, &len) in self.lens.iter().cycle().take(SAMPLES).enumerate() {
            let [before, start] = [Instant::now(), Instant::now()];
            let buffer = black_box(self.stream.alloc(len)?);
            times.push(start.elapsed());
            clock.push(start - before);
            self.live[step % LIVE] = Some(buffer);
        }
        times.sort_unstable();
        clock.sort_unstable();
        Ok([SAMPLES / 2, SAMPLES - SAMPLES / 1000]
            .map(|rank| times[rank].saturating_sub(clock[SAMPLES / 2]).as_secs_f64() * 1e9))
    }
}

/// Allocations a second, from the first thread's start to the last one's end.
fn rate(workers: &mut [Worker]) -> Result<f64, Error> {
    let (barrier, steps) = (
        &Barrier::new(workers.len()),
        ALLOCATIONS_PER_ROUND / workers.len(),
    );
    let spans = std::thread::scope(|scope| {
        let run = |worker: &mut Worker| {
            barrier.wait();
            let start = Instant::now();
            worker.churn(steps).map(|()| (start, Instant::now()))
        };
        let threads: Vec<_> = (workers.iter_mut())
            .map(|it| scope.spawn(move || run(it)))
            .collect();
        let joined = threads.into_iter().map(|it| it.join().expect("no panic"));
        joined.collect::<Result<Vec<_>, Error>>()
    })?;
    let (start, end) = (spans.iter()).fold(spans[0], |all, it| (all.0.min(it.0), all.1.max(it.1)));
    Ok(ALLOCATIONS_PER_ROUND as f64 / (end - start).as_secs_f64())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rounds = std::env::args().nth(1).map_or(Ok(200), |text| {
        text.parse::<std::num::NonZeroU32>().map(u32::from)
    })?;
    let device = Device::new(Sim::builder().lag(0).build()?)?;
    let workers = (0..8).map(|seed| Worker::new(&device, seed, 16 * KIB));
    let mut workers = workers.collect::<Result<Vec<_>, Error>>()?;
    let mut best = [0f64; 3];
    for _ in 0..rounds {
        for (best, count) in best.iter_mut().zip(THREAD_COUNTS) {
            *best = best.max(rate(&mut workers[..count])?);
        }
    }
    println!(
        "{} cores, best of {rounds} rounds",
        std::thread::available_parallelism()?
    );
    for ((count, rate), target) in
        THREAD_COUNTS
            .iter()
            .zip(best)
            .zip(["", "at least 1.7", "at least 1"])
    {
        let (millions, ratio) = (rate / 1e6, rate / best[0]);
        println!("{count} threads {millions:7.1} million a second {ratio:5.2}x  {target}");
    }
    for (name, most_bytes) in [("up to 16 KiB", 16 * KIB), ("up to 8 MiB", 8 * MIB)] {
        let [median, tail] = Worker::new(&device, 0, most_bytes)?.latencies()?;
        let ratio = tail / median;
        println!("{name:12} median {median:4.0} ns, 99.9th {tail:5.0} ns {ratio:5.1}x  at most 20");
    }
    Ok(())
}
