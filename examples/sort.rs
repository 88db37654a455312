//! An out-of-core sort: concurrent queries that together need ten times the device.
//!
//! Each query waits in line for a grant, and attaches it to its stream. The sort
//! itself knows only the stream: its runs draw on the grant, and spill when it is used up.
//!
//! Run it with `cargo run --example sort`, and add `-- --cuda` for a GPU.

mod backend;

use std::time::Duration;
use stowmem::{Array, Budget, Device, Error, KIB, MIB, PinMut, Spillable, Stream, Wait};

const DEVICE_BYTES: u64 = 8 * MIB;
const QUERIES: u64 = 20;
const RUNS: usize = 8;
const RUN_BYTES: u64 = 512 * KIB;
/// What one query may have on the device.
const GRANT_BYTES: u64 = 3 * RUN_BYTES;

/// A key, then its payload.
type Row = [u64; 16];
const RUN_ROWS: usize = RUN_BYTES as usize / size_of::<Row>();

/// Stands in for a sorting kernel: sorts the rows of `runs` as one sequence, in
/// stream order, by way of `staging`.
fn sort_kernel(
    stream: &Stream,
    runs: &mut [PinMut],
    staging: &mut Array<Row>,
) -> Result<(), Error> {
    let slot = |index: usize| (index * RUN_ROWS) as u64..((index + 1) * RUN_ROWS) as u64;
    for (index, run) in runs.iter().enumerate() {
        stream.copy(staging.view_mut(slot(index))?, run)?;
    }
    let rows = staging.view_mut(..slot(runs.len()).start)?;
    stream.run_with([], [rows], |[], [rows]: [&mut [Row]; 1]| {
        rows.sort_by_key(|row| row[0])
    })?;
    for (index, run) in runs.iter_mut().enumerate() {
        stream.copy(run, staging.view(slot(index))?)?;
    }
    Ok(())
}

/// The pairs that Batcher's merge exchange compares, to sort `count` things.
fn network(count: usize) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    for merged in (0..count.next_power_of_two().ilog2()).map(|level| 1 << level) {
        for gap in (0..=usize::ilog2(merged)).rev().map(|level| 1 << level) {
            let lows =
                (gap % merged..count - gap).filter(|low| (low - gap % merged) / gap % 2 == 0);
            let within = lows.filter(|low| low / (2 * merged) == (low + gap) / (2 * merged));
            pairs.extend(within.map(|low| (low, low + gap)));
        }
    }
    pairs
}

/// Sorts whole runs of rows, with two runs on the device at a time.
fn sort(stream: &Stream, rows: &mut [Row]) -> Result<(), Error> {
    let mut staging = stream
        .device()
        .host_memory()?
        .default_stream()
        .alloc_array(2 * RUN_ROWS as u64)?;
    let mut runs: Vec<Spillable> = Vec::new();
    for rows in rows.chunks(RUN_ROWS) {
        let run = stream.alloc_spillable(RUN_BYTES)?;
        stream.upload(&mut run.pin_mut(stream)?, rows)?;
        runs.push(run);
    }
    for (low, high) in network(runs.len()) {
        let mut pair = [runs[low].pin_mut(stream)?, runs[high].pin_mut(stream)?];
        sort_kernel(stream, &mut pair, &mut staging)?;
    }
    for (run, rows) in runs.into_iter().zip(rows.chunks_mut(RUN_ROWS)) {
        stream.download(rows, &run.pin(stream)?)?;
    }
    stream.synchronize()
}

/// Runs one query, and checks its result.
fn query(device: &Device, queries: &Budget, number: u64) -> Result<(), Error> {
    let budget = queries.child(&format!("query {number}"), GRANT_BYTES)?;
    let grant = (budget.reserve_async(GRANT_BYTES)).wait_timeout(Duration::from_secs(600))?;
    let stream = device.new_stream()?;
    let attachment = stream.attach(grant).map_err(|refused| refused.error)?;

    let mut random = fastrand::Rng::with_seed(number);
    let mut keys: Vec<u64> = (0..RUNS * RUN_ROWS).map(|_| random.u64(..)).collect();
    let mut rows: Vec<Row> = keys.iter().map(|&key| [key; 16]).collect();
    sort(&stream, &mut rows)?;
    drop(attachment);

    keys.sort_unstable();
    let is_right = rows.into_iter().eq(keys.into_iter().map(|key| [key; 16]));
    assert!(is_right, "query {number} has the wrong result");
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let queries = Budget::new("queries", 4 * GRANT_BYTES)?;
    let device = Device::builder(backend::from_arguments()?)
        .limit(DEVICE_BYTES)
        .budget(&queries)
        .spill_to_host(DEVICE_BYTES)
        .spill_to_dir(std::env::temp_dir())
        .build()?;

    let hopeless = queries.reserve_async(DEVICE_BYTES).wait().unwrap_err();
    println!("a grant that can never fit fails at once: {hopeless}");

    std::thread::scope(|threads| {
        let (device, queries) = (&device, &queries);
        let start = |number| threads.spawn(move || query(device, queries, number));
        let running: Vec<_> = (0..QUERIES).map(start).collect();
        (running.into_iter()).try_for_each(|query| query.join().expect("a right result"))
    })?;

    let (total, peak) = (
        QUERIES * RUNS as u64 * RUN_BYTES,
        device.stats().peak_held_bytes,
    );
    assert!(total >= 10 * peak && queries.used_bytes() == 0);
    println!(
        "{QUERIES} queries sorted {} MiB, rightly, in {} MiB of the device",
        total / MIB,
        peak / MIB
    );
    Ok(())
}
