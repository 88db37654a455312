//! Spilling beside plain I/O, pinning beside allocating, and on a GPU, swapping beside a bare copy.
//!
//! `cargo run --release -p stowmem-bench --bin spill -- [DIR] [MIB] [ROUNDS]`
//!
//! Contenders take turns, and each keeps its best round. Steps that stay in memory are
//! timed by the process's CPU time; those that wait for a disk or a GPU, by the clock.

use cpu_time::ProcessTime;
use rustix::fs::{Advice, fadvise};
use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use stowmem::cuda::Cuda;
use stowmem::host::{Host, SwapSpace};
use stowmem::{Device, KIB, MIB, Spillable, Tier};

const BUFFER_BYTES: usize = 64 << 20;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

struct Seconds {
    cpu: f64,
    clock: f64,
}

fn timed<T>(step: impl FnOnce() -> Fallible<T>) -> Fallible<Seconds> {
    let (cpu, clock) = (ProcessTime::now(), Instant::now());
    step()?;
    Ok(Seconds {
        cpu: cpu.elapsed().as_secs_f64(),
        clock: clock.elapsed().as_secs_f64(),
    })
}

/// The least of each figure over `rounds`.
fn best<const N: usize>(
    rounds: u32,
    mut round: impl FnMut() -> Fallible<[[f64; N]; 2]>,
) -> Fallible<[[f64; N]; 2]> {
    let mut best = [[f64::INFINITY; N]; 2];
    for _ in 0..rounds {
        let figures = round()?;
        for (best, figure) in best
            .as_flattened_mut()
            .iter_mut()
            .zip(figures.as_flattened())
        {
            *best = best.min(*figure);
        }
    }
    Ok(best)
}

fn print_speeds<const N: usize>(
    peer: &str,
    steps: [&str; N],
    bytes: usize,
    seconds: [[f64; N]; 2],
) {
    println!("{:28}{peer:>10}   stowmem  ratio", "GB/s");
    for (step, name) in steps.iter().enumerate() {
        let [theirs, ours] = seconds.map(|seconds| bytes as f64 / seconds[step] / 1e9);
        println!("{name:28}{theirs:10.2}{ours:10.2}{:7.2}", ours / theirs);
    }
}

const FILE_STEPS: [&str; 6] = [
    "spill to the page cache",
    "restore from it",
    "  both",
    "spill and flush",
    "restore cold",
    "  both",
];

/// `restore` times itself, so that it can check and drop its pages afterwards.
fn time_file_steps(
    spill: impl FnOnce() -> Fallible<()>,
    restore: impl Fn() -> Fallible<Seconds>,
    flush: impl FnOnce() -> Fallible<()>,
) -> Fallible<[f64; 6]> {
    let (out, back) = (timed(spill)?, restore()?.cpu);
    let (flushed, cold) = (out.clock + timed(flush)?.clock, restore()?.clock);
    Ok([out.cpu, back, out.cpu + back, flushed, cold, flushed + cold])
}

fn plain_file(dir: &Path, piece: &[u8], count: usize) -> Fallible<[f64; 6]> {
    let (file, data) = (tempfile::tempfile_in(dir)?, piece.repeat(count));
    let offsets = || (0..).step_by(BUFFER_BYTES);
    let restore = || {
        let mut fresh = vec![0; data.len()];
        let mut pieces = fresh.chunks_mut(BUFFER_BYTES).zip(offsets());
        let seconds = timed(|| Ok(pieces.try_for_each(|(out, at)| file.read_exact_at(out, at))?))?;
        assert!(fresh == data, "the bytes changed");
        Ok(seconds)
    };
    let mut pieces = data.chunks(BUFFER_BYTES).zip(offsets());
    time_file_steps(
        || Ok(pieces.try_for_each(|(bytes, at)| file.write_all_at(bytes, at))?),
        restore,
        || {
            file.sync_data()?;
            Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
        },
    )
}

fn move_all(buffers: &[Spillable], tier: Tier) -> Fallible<()> {
    Ok(buffers.iter().try_for_each(|buffer| buffer.move_to(tier))?)
}

fn spill_file(dir: &Path, piece: &[u8], count: usize) -> Fallible<[f64; 6]> {
    let space = SwapSpace::create(dir)?;
    let device = Device::builder(Host::new())
        .spill_to_space(space.clone())
        .build()?;
    let stream = device.default_stream();
    let dirty = |_| {
        let buffer = stream.alloc_spillable(piece.len() as u64)?;
        stream.upload(&mut buffer.pin_mut(stream)?, piece)?;
        Ok(buffer)
    };
    let buffers = (0..count).map(dirty).collect::<Fallible<Vec<_>>>()?;
    let restore = || {
        device.trim(0)?;
        assert_eq!(device.stats().held_bytes, 0, "the pages are not fresh");
        let seconds = timed(|| move_all(&buffers, Tier::Device))?;
        for buffer in &buffers {
            assert!(
                buffer.pin(stream)?.as_slice::<u8>()? == piece,
                "the bytes changed"
            );
        }
        move_all(&buffers, Tier::File)?;
        Ok(seconds)
    };
    time_file_steps(
        || move_all(&buffers, Tier::File),
        restore,
        || Ok(space.flush()?),
    )
}

fn pins() -> Fallible<()> {
    const CALLS: u32 = 100_000;
    fn nanoseconds<T>(call: impl Fn() -> Result<T, stowmem::Error>) -> Fallible<f64> {
        let calls = || Ok((0..CALLS).try_for_each(|_| call().map(|made| drop(black_box(made))))?);
        Ok(timed(calls)?.cpu * 1e9 / f64::from(CALLS))
    }
    let device = Device::new(Host::new())?;
    let (stream, other) = (device.new_stream()?, device.new_stream()?);
    let buffer = stream.alloc_spillable(4 * MIB)?;
    let [[small, large, _], pins] = best(30, || {
        let alloc = |len: u64| nanoseconds(|| stream.alloc(len));
        let read = |stream| nanoseconds(|| buffer.pin(stream));
        let write = nanoseconds(|| buffer.pin_mut(&stream))?;
        Ok([
            [alloc(KIB)?, alloc(4 * MIB)?, 0.0],
            [read(&stream)?, write, read(&other)?],
        ])
    })?;
    println!(
        "An allocation and its free take {small:.1} ns for 1 KiB, and {large:.1} ns for 4 MiB."
    );
    println!(
        "{:28}        ns  allocations, of the cheaper kind",
        "pin and unpin"
    );
    for (name, pin) in ["to read", "to write", "to read on another stream"]
        .iter()
        .zip(pins)
    {
        println!("{name:28}{pin:10.1}  {:.2}", pin / small.min(large));
    }
    Ok(())
}

fn swap_on_gpu(cuda: Cuda, count: usize, rounds: u32) -> Fallible<()> {
    println!("Between pinned memory and the device {:?}:", cuda.name());
    let len = BUFFER_BYTES as u64;
    let count = count.min((cuda.free_bytes()? / len / 4).max(1) as usize);
    let device = Device::builder(cuda)
        .spill_to_host(stowmem::Limit::Unlimited)
        .build()?;
    let (stream, host) = (device.new_stream()?, device.host_memory()?);
    let pair = |_| Ok((stream.alloc(len)?, host.default_stream().alloc(len)?));
    let mut pairs = (0..count).map(pair).collect::<Fallible<Vec<_>>>()?;
    let buffers = (0..count).map(|_| stream.alloc_spillable(len));
    let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    // The first round pins the tier's memory, as the plain side has already.
    let seconds = best(rounds + 1, || {
        // On one stream, each of these is one asynchronous copy of the driver's and nothing else.
        let mut copy_all = |out: bool| {
            timed(|| {
                for (near, far) in &mut pairs {
                    let (to, from) = if out { (far, near) } else { (near, far) };
                    stream.copy(to, &*from)?;
                }
                Ok(stream.synchronize()?)
            })
        };
        let plain = [copy_all(true)?.clock, copy_all(false)?.clock];
        for buffer in &buffers {
            stream.fill(&mut buffer.pin_mut(&stream)?, 7)?;
        }
        device.synchronize()?;
        let swap = |tier| timed(|| move_all(&buffers, tier));
        Ok([plain, [swap(Tier::Host)?.clock, swap(Tier::Device)?.clock]])
    })?;
    print_speeds(
        "memcpy",
        ["swap out", "swap in"],
        count * BUFFER_BYTES,
        seconds,
    );
    Ok(())
}

fn run() -> Fallible<()> {
    const USAGE: &str = "usage: spill [DIR] [MIB] [ROUNDS], with numbers from 1 to 65535";
    let mut args = std::env::args_os().skip(1);
    let dir = args.next().map_or(".".into(), PathBuf::from);
    let mut number = |default| match args.next() {
        None => Ok(default),
        Some(text) => (text.to_str().and_then(|text| text.parse().ok()))
            .map(std::num::NonZeroU16::get)
            .ok_or(USAGE),
    };
    let (count, rounds) = (
        usize::from(number(2048)?).div_ceil(BUFFER_BYTES >> 20),
        number(3)?.into(),
    );

    pins()?;
    let mut piece = vec![0; BUFFER_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut piece);
    println!("\n{count} dirty buffers of 64 MiB, to a file in {dir:?}, best of {rounds}:");
    let seconds = best(rounds, || {
        Ok([
            plain_file(&dir, &piece, count)?,
            spill_file(&dir, &piece, count)?,
        ])
    })?;
    print_speeds("plain", FILE_STEPS, count * BUFFER_BYTES, seconds);

    println!();
    match Cuda::open(0) {
        Ok(cuda) => swap_on_gpu(cuda, count, rounds)?,
        Err(error) => println!("Swapping on a GPU was not measured: {error}"),
    }
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("spill: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
