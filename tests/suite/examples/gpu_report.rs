//! Times the driver's calls on device 0, then replays each trace that is named through
//! stowmem, `cuMemAlloc` and `cuMemAllocAsync`.
//!
//! With `--list TRACE` it only prints the trace's operations, for `beside_pytorch.py`.
//!
//! No work runs on the memory. Each block is freed on the stream that allocated it.

use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use cudarc::driver::{CudaContext, DriverError, result};
use std::io::{BufWriter, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use stowmem::{Device, Stream};
use stowmem_core::backend::{Copies, EventKind, Streams};
use stowmem_core::{Backend, Error};
use stowmem_cuda::Cuda;
use stowmem_trace::{Op, Trace};

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

const SAMPLES: usize = 200;
const TIMED_PASSES: usize = 2;

/// Samples of each call's time, in the order of first use.
#[derive(Default)]
struct Stopwatch(Vec<(String, Vec<Duration>)>);

impl Stopwatch {
    fn time<T>(&mut self, name: &str, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let value = call();
        let time = start.elapsed();
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, samples)) => samples.push(time),
            None => self.0.push((name.to_owned(), vec![time])),
        }
        value
    }

    /// The median time of a call in microseconds, if it was made.
    fn median(&self, name: &str) -> Option<f64> {
        let mut samples = self.0.iter().find(|it| it.0 == name)?.1.clone();
        samples.sort();
        Some(samples[samples.len() / 2].as_secs_f64() * 1e6)
    }

    /// Prints a row for each pair of calls, as in the price list of `tests/peers`.
    fn print(&self) {
        println!("| Call | µs, median of {SAMPLES} |\n|---|--:|");
        for pair in self.0.chunks(2) {
            let names: Vec<_> = pair.iter().map(|it| it.0.as_str()).collect();
            let prices = names.iter().filter_map(|name| self.median(name));
            let prices: Vec<_> = prices.map(|price| format!("{price:.2}")).collect();
            println!("| {} | {} |", names.join("; "), prices.join("; "));
        }
    }
}

fn time_driver_calls(cuda: &Cuda) -> Result<(), Error> {
    let mut watch = Stopwatch::default();
    let [first, second] = [cuda.create_stream(0)?, cuda.create_stream(0)?];
    let event = cuda.create_event(EventKind::Ordering)?;
    let region = cuda.acquire(256.into())?;
    // SAFETY: every handle is live, each round waits for its work, and no work uses the pages.
    unsafe {
        for (pages, count) in cuda.pages().into_iter().flat_map(|it| [(it, 1), (it, 64)]) {
            let size = count * pages.page_size();
            let name = |call| format!("{call}, {} MiB", size >> 20);
            let address = pages.reserve(size)?;
            for _ in 0..SAMPLES {
                let chunk = watch.time(&name("`cuMemCreate`"), || pages.create(size))?;
                watch.time(&name("`cuMemRelease`"), || pages.destroy(chunk))?;
                let chunk = pages.create(size)?;
                watch.time(&name("`cuMemMap` and `cuMemSetAccess`"), || {
                    pages.map(address, chunk)
                })?;
                watch.time(&name("`cuMemUnmap`"), || pages.unmap(address, chunk))?;
                pages.destroy(chunk)?;
            }
            pages.unreserve(address, size)?;
        }
        for _ in 0..SAMPLES {
            let plain = watch.time("`cuMemAlloc`", || cuda.acquire((2 << 20).into()))?;
            watch.time("`cuMemFree`", || cuda.release(plain))?;
            cuda.fill(first, region.address, 0, region.size)?;
            watch.time("Recording an event", || cuda.record_event(event, first))?;
            watch.time("a stream wait", || cuda.wait_event(second, event))?;
            watch.time("A host wait for a small fill", || cuda.sync_stream(second))?;
            watch.time("`cuMemGetInfo`", || cuda.free_bytes())?;
            watch.time("A question about an event", || cuda.query_event(event))?;
            watch.time("the two about a stream", || cuda.stream_status(first))?;
        }
        cuda.release(region)?;
        cuda.destroy_event(event)?;
        cuda.destroy_stream(first)?;
        cuda.destroy_stream(second)?;
    }
    watch.print();
    Ok(())
}

/// Memory from the driver's own allocators: from its pool, if there is a stream.
struct DriverBlock<'a>(u64, Option<&'a Stream>);

impl<'a> DriverBlock<'a> {
    fn new(size: u64, stream: Option<&'a Stream>) -> Fallible<Option<Self>> {
        // SAFETY: the stream is live, and the memory is never read.
        let address = unsafe {
            match stream {
                Some(stream) => result::malloc_async(stream.raw().0 as _, size as usize),
                None => result::malloc_sync(size as usize),
            }
        };
        match address {
            Err(DriverError(CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            address => Ok(Some(Self(address?, stream))),
        }
    }
}

impl Drop for DriverBlock<'_> {
    fn drop(&mut self) {
        // SAFETY: the block is freed once, as it was allocated, and no work uses it.
        let _ = unsafe {
            match self.1 {
                Some(stream) => result::free_async(self.0, stream.raw().0 as _),
                None => result::free_sync(self.0),
            }
        };
    }
}

/// One pass that watches the device's free memory, then timed ones. `allocate` gives
/// `None` when it runs out.
fn replay<T>(
    cuda: &Cuda,
    trace: &Trace,
    allocate: impl Fn(u64, usize) -> Fallible<Option<T>>,
) -> Fallible<String> {
    cuda.sync_device()?;
    let free_at_start = cuda.free_bytes()?;
    let (mut least_free, mut best) = (free_at_start, Duration::MAX);
    for pass in 0..=TIMED_PASSES {
        let mut live = Vec::from_iter((0..trace.slots).map(|_| None));
        let start = Instant::now();
        for op in trace.ops() {
            match op {
                Op::Allocate { slot, size, stream } => {
                    let Some(block) = allocate(size, stream.into())? else {
                        return Ok("doesn't fit".to_owned());
                    };
                    live[slot as usize] = Some(block);
                    if pass == 0 {
                        least_free = least_free.min(cuda.free_bytes()?);
                    }
                }
                Op::Free { slot, .. } => live[slot as usize] = None,
                Op::EmptyCache => {}
            }
        }
        if pass > 0 {
            best = best.min(start.elapsed());
        }
    }
    let nanoseconds = best.as_nanos() as f64 / trace.events.len() as f64;
    let held = (free_at_start - least_free) as f64 / trace.peak_live as f64;
    Ok(format!("{nanoseconds:.0} ns, {held:.3}x"))
}

fn compare(cuda: &Cuda, trace: &Trace) -> Fallible<[String; 3]> {
    let device = Device::new(cuda.clone())?;
    let streams = (0..trace.streams).map(|_| device.new_stream());
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    let plain = replay(cuda, trace, |size, _| DriverBlock::new(size, None))?;
    let pooled = replay(cuda, trace, |size, on| {
        DriverBlock::new(size, Some(&streams[on]))
    })?;
    let ours = replay(cuda, trace, |size, on| match streams[on].alloc(size) {
        Err(error) if error.is_out_of_memory() => Ok(None),
        buffer => Ok(Some(buffer?)),
    })?;
    Ok([ours, plain, pooled])
}

/// Prints each operation's slot, its size or 0 for a free, and its stream.
fn list(trace: &Trace) -> Fallible<()> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    for op in trace.ops() {
        match op {
            Op::Allocate { slot, size, stream } => writeln!(out, "{slot} {size} {stream}")?,
            Op::Free { slot, .. } => writeln!(out, "{slot} 0 0")?,
            Op::EmptyCache => {}
        }
    }
    Ok(out.flush()?)
}

fn report() -> Fallible<()> {
    if let [flag, path] = &Vec::from_iter(std::env::args_os().skip(1))[..]
        && flag == "--list"
    {
        return list(&Trace::open(path, None)?);
    }
    let cuda = Cuda::open(0)?;
    // This binds the context to the thread, as the driver's own allocators need.
    let _context = CudaContext::new(0)?;
    println!("Device 0: {}\n", cuda.name());
    time_driver_calls(&cuda)?;
    println!("\nWarm time per operation, and peak held over peak live bytes");
    println!(
        "{:<22} {:<22} {:<22} Trace",
        "stowmem", "cuMemAlloc", "cuMemAllocAsync"
    );
    for path in std::env::args_os().skip(1) {
        let trace = Trace::open(&path, None).map_err(|error| format!("{path:?}: {error}"))?;
        let [ours, plain, pooled] = compare(&cuda, &trace)?;
        println!("{ours:<22} {plain:<22} {pooled:<22} {path:?}");
    }
    Ok(())
}

fn main() -> ExitCode {
    report().map_or_else(
        |error| {
            eprintln!("gpu_report: {error}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}
