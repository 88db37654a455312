//! What a sparse buffer holds beyond its backed ranges, and how 64 tasks share a
//! budget that fits four. It fails if either misses its target.

use cpu_time::ProcessTime;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Barrier, Condvar, Mutex};
use std::time::{Duration, Instant};
use stowmem::host::Host;
use stowmem::{Budget, Device, Error, GIB, KIB, MIB, Wait};

const TOKENS: u64 = 4096;
const WINDOW: u64 = 500;
const TOKEN_BYTES: u64 = 100 * KIB;

const TASKS: u64 = 64;
const SEATS: u64 = 4;
const TURN: Duration = Duration::from_millis(1);
const SPAN: Duration = Duration::from_secs(2);

const CHUNK_BYTES: u64 = 2 * MIB;

/// The most bytes beyond the tokens.
#[derive(Default)]
struct Excess {
    /// That the backend held.
    held: u64,
    /// In the pages that the tokens lie in, which no allocator can do without.
    floor: u64,
    /// That the backend held beyond those pages.
    avoidable: u64,
}

/// Grows a sparse cache, which keeps the last `window` tokens. The window moves
/// `stride` bytes at a time.
fn sparse_excess(window: u64, stride: u64) -> Result<Excess, Error> {
    let host = Host::builder().page_size(CHUNK_BYTES).build()?;
    let stream = Device::new(host.clone())?.new_stream()?;
    let (mut cache, mut most) = (stream.alloc_sparse(64 * GIB)?, Excess::default());
    for tokens in 1..=TOKENS {
        let start = tokens.saturating_sub(window) * TOKEN_BYTES / stride * stride;
        let end = tokens * TOKEN_BYTES;
        cache.release(&stream, ..start)?;
        stream.synchronize()?;
        cache.back(&stream, start..end)?;
        // This gives back the chunks whose release was waiting for the stream.
        stream.device().stats();
        let pages = (end.div_ceil(CHUNK_BYTES) - start / CHUNK_BYTES) * CHUNK_BYTES;
        most.held = most.held.max(host.held_bytes() - (end - start));
        most.floor = most.floor.max(pages - (end - start));
        most.avoidable = most.avoidable.max(host.held_bytes() - pages);
    }
    Ok(most)
}

/// The same for a growing cache in a plain buffer, which doubles when it is full.
fn doubling_excess() -> Result<u64, Error> {
    let host = Host::new();
    let stream = Device::new(host.clone())?.new_stream()?;
    let (mut cache, mut excess) = (stream.alloc(TOKEN_BYTES)?, 0);
    for len in (1..=TOKENS).map(|tokens| tokens * TOKEN_BYTES) {
        if len > cache.len() {
            cache = stream.alloc(2 * cache.len())?;
        }
        excess = excess.max(host.held_bytes() - len);
    }
    Ok(excess)
}

struct Contest {
    /// Of each task, least first.
    turns: Vec<u64>,
    /// The most turns that others began during one wait.
    longest_wait: u64,
    /// CPU time over wall time.
    cores: f64,
}

/// Has every task take turns until the time is up. `take_turn` gets a seat, and calls its argument in it.
fn contest(take_turn: impl Fn(&mut dyn FnMut()) + Sync) -> Contest {
    let (begun, longest_wait) = (AtomicU64::new(0), AtomicU64::new(0));
    let start = Barrier::new(TASKS as usize);
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    let task = || {
        start.wait();
        let mut turns = 0;
        while wall.elapsed() < SPAN {
            let before = begun.load(Ordering::Relaxed);
            take_turn(&mut || {
                let others = begun.fetch_add(1, Ordering::Relaxed) - before;
                longest_wait.fetch_max(others, Ordering::Relaxed);
                std::thread::sleep(TURN);
            });
            turns += 1;
        }
        turns
    };
    let mut turns: Vec<u64> = std::thread::scope(|threads| {
        let tasks: Vec<_> = (0..TASKS).map(|_| threads.spawn(task)).collect();
        tasks
            .into_iter()
            .map(|task| task.join().expect("no panic"))
            .collect()
    });
    turns.sort_unstable();
    Contest {
        turns,
        longest_wait: longest_wait.into_inner(),
        cores: cpu.elapsed().as_secs_f64() / wall.elapsed().as_secs_f64(),
    }
}

fn contests() -> Result<[(&'static str, Contest); 3], Error> {
    let budget = Budget::new("seats", SEATS * MIB)?;
    let in_line = contest(|turn| {
        let _seat = budget.reserve_async(MIB).wait().expect("a seat fits");
        turn();
    });
    let retrying = contest(|turn| {
        let _seat = loop {
            match budget.reserve(MIB) {
                Ok(seat) => break seat,
                Err(_) => std::thread::yield_now(),
            }
        };
        turn();
    });
    let (seats, freed) = (Mutex::new(SEATS), Condvar::new());
    let semaphore = contest(|turn| {
        let lock = || seats.lock().expect("no panic");
        *freed
            .wait_while(lock(), |free| *free == 0)
            .expect("no panic") -= 1;
        turn();
        *lock() += 1;
        freed.notify_one();
    });
    Ok([
        ("waiting in line", in_line),
        ("retrying", retrying),
        ("condition variable", semaphore),
    ])
}

fn main() -> Result<ExitCode, Error> {
    let growing = sparse_excess(TOKENS, 1)?;
    let by_chunks = sparse_excess(WINDOW, CHUNK_BYTES)?;
    let by_tokens = sparse_excess(WINDOW, 1)?;
    let chunks = |bytes: u64| bytes as f64 / CHUNK_BYTES as f64;
    println!(
        "| {TOKENS} tokens of {} KiB | Most chunks held beyond the tokens | Of those, in pages that hold tokens |\n|---|--:|--:|",
        TOKEN_BYTES / KIB
    );
    for (name, excess) in [
        ("sparse, growing", &growing),
        ("sparse, a window released by chunks", &by_chunks),
        ("sparse, a window released by tokens", &by_tokens),
    ] {
        let (held, floor) = (chunks(excess.held), chunks(excess.floor));
        println!("| {name} | {held:.3} | {floor:.3} |");
    }
    println!("| plain, doubling | {:.3} | |", chunks(doubling_excess()?));

    let contests = contests()?;
    println!(
        "\n| {TASKS} tasks, {SEATS} seats | Turns | Fewest for a task | Most | Longest wait, in turns | Cores busy |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (
        name,
        Contest {
            turns,
            longest_wait,
            cores,
        },
    ) in &contests
    {
        let (all, fewest, most) = (turns.iter().sum::<u64>(), turns[0], turns[turns.len() - 1]);
        println!("| {name} | {all} | {fewest} | {most} | {longest_wait} | {cores:.2} |");
    }

    let Contest { turns, cores, .. } = &contests[0].1;
    let targets = [
        (
            "under one chunk more, for a range that starts on a chunk",
            growing.held.max(by_chunks.held) < CHUNK_BYTES,
        ),
        (
            "under one for each ragged end, and no page without a backed byte",
            by_tokens.held < 2 * CHUNK_BYTES
                && growing.avoidable + by_chunks.avoidable + by_tokens.avoidable == 0,
        ),
        (
            "none starves: each has half the turns of any other",
            2 * turns[0] >= turns[turns.len() - 1],
        ),
        (
            "no core spins: under a quarter of one is busy, and half as much as with retries",
            *cores < 0.25 && 2.0 * cores < contests[1].1.cores,
        ),
    ];
    println!();
    for (target, is_met) in targets {
        println!("{}: {target}", if is_met { "met" } else { "MISSED" });
    }
    Ok(ExitCode::from(u8::from(
        targets.iter().any(|(_, is_met)| !is_met),
    )))
}
