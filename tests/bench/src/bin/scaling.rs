//! What calls cost at 1, 10 and 100 times the size, in CPU time on the simulator.
//!
//! Usage: `scaling [WORD [SIZE]]`, for just the rows that have the word in their name, starting at
//! another size than 1,000.

use cpu_time::ProcessTime;
use std::num::NonZeroU16;
use std::time::Duration;
use stowmem::sim::Sim;
use stowmem::{
    Budget, ClassPool, Contents, Device, DeviceBuilder, Error, KIB, Limit, Request, Spillable,
    Stream, Tier,
};

const PAGE: u64 = 4 * KIB;
const CALLS: u64 = 200;

/// The time of one call, among so many of whatever the row names.
type Row = fn(u64) -> Result<Duration, Error>;

const ROWS: [(&str, Row); 22] = [
    (
        "Allocating a page, freeing it and a `trim`, among live blocks",
        trimming_again,
    ),
    ("`trim`, for each block, with all but one freed", |count| {
        trimming(count, usize::MAX)
    }),
    (
        "`trim`, for each block, with every other one freed",
        |count| trimming(count, 2),
    ),
    (
        "`trim`, for each block that a class pool holds idle",
        trimming_classes,
    ),
    (
        "`trim`, for each buffer that it evicts",
        trimming_spillables,
    ),
    ("`back(..len)` of one more page, among pages", growing),
    (
        "`release` on a busy stream, among released pages",
        releasing,
    ),
    ("A new tag, among live tags", |count| tagging(count, true)),
    ("A new tag, after dead tags", |count| tagging(count, false)),
    (
        "Freeing what two lagging streams used, among such frees",
        lagging,
    ),
    ("A budget's first spillable, among budgets", first_spillable),
    ("A spilling pin, among class pools", beside_pools),
    ("A spilling pin, among resident buffers", |count| {
        spilling(count, false)
    }),
    (
        "A spilling pin, among resident buffers of mixed sizes",
        mixed,
    ),
    ("A spilling pin, among plain buffers", |count| {
        among_plain(count, 1, false)
    }),
    (
        "A spilling pin, among holes between plain buffers",
        |count| among_plain(count, 2, false),
    ),
    ("The same, of a buffer that keeps its address", |count| {
        among_plain(count, 2, true)
    }),
    (
        "A spilling pin, beside another device's buffers",
        beside_a_sibling,
    ),
    (
        "A spilling pin with every tier full, among written buffers",
        exchanging,
    ),
    ("A spilling pin, among tenants", |count| {
        spilling(count, true)
    }),
    ("Evicting for 16 pages, among scattered buffers", scattered),
    ("Sleep and wake of one buffer, among other tags", sleeping),
];

fn builder() -> Result<(Sim, DeviceBuilder), Error> {
    let sim = Sim::builder().page_size(PAGE).build()?;
    Ok((sim.clone(), Device::builder(sim)))
}

fn stream(limit: impl Into<Limit>) -> Result<Stream, Error> {
    builder()?.1.limit(limit).build()?.new_stream()
}

/// Makes `count` calls, and then gives the mean time of a few more.
fn time_after(
    count: u64,
    mut call: impl FnMut(u64) -> Result<(), Error>,
) -> Result<Duration, Error> {
    (0..count).try_for_each(&mut call)?;
    let start = ProcessTime::now();
    (count..count + CALLS).try_for_each(call)?;
    Ok(start.elapsed() / CALLS as u32)
}

/// One trim of all that can go, shared among `count` blocks.
fn time_to_trim_each(count: u64, stream: &Stream) -> Result<Duration, Error> {
    let start = ProcessTime::now();
    assert!(stream.device().trim(0)? > 0);
    Ok(start.elapsed() / count as u32)
}

fn mixed_sizes(count: u64) -> impl Iterator<Item = u64> {
    let mut rng = fastrand::Rng::with_seed(count);
    (0..count).map(move |_| rng.u64(1..2 * PAGE))
}

fn trimming_again(count: u64) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let blocks = (0..count).map(|_| stream.alloc(PAGE));
    let _kept: Vec<_> = blocks.collect::<Result<_, _>>()?;
    time_after(1, |_| {
        drop(stream.alloc(PAGE)?);
        stream.device().trim(0).map(drop)
    })
}

/// Frees all but every `stride`th block.
fn trimming(count: u64, stride: usize) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let blocks = mixed_sizes(count).map(|size| stream.alloc(size));
    let blocks: Vec<_> = blocks.collect::<Result<_, _>>()?;
    let _kept: Vec<_> = blocks.into_iter().step_by(stride).collect();
    time_to_trim_each(count, &stream)
}

fn trimming_classes(count: u64) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let pool = ClassPool::builder(&stream.device()).build()?;
    let blocks = mixed_sizes(count).map(|size| pool.alloc(&stream, size));
    drop(blocks.collect::<Result<Vec<_>, _>>()?);
    time_to_trim_each(count, &stream)
}

fn trimming_spillables(count: u64) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let buffers = mixed_sizes(count).map(|size| stream.spillable_zeros(size));
    let mut buffers: Vec<_> = buffers.collect::<Result<_, _>>()?;
    scatter(&mut buffers, &stream)?;
    time_to_trim_each(count, &stream)
}

/// Pins the buffers in two orders, so that their ages say nothing of their places.
fn scatter(buffers: &mut [Spillable], stream: &Stream) -> Result<(), Error> {
    for _ in 0..2 {
        (buffers.iter()).try_for_each(|it| it.pin(stream).map(drop))?;
        fastrand::Rng::with_seed(buffers.len() as u64).shuffle(buffers);
    }
    Ok(())
}

fn growing(count: u64) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let mut cache = stream.alloc_sparse((count + CALLS) * PAGE)?;
    time_after(count, |at| cache.back(&stream, ..(at + 1) * PAGE))
}

fn releasing(count: u64) -> Result<Duration, Error> {
    let (sim, builder) = builder()?;
    let stream = builder.build()?.new_stream()?;
    let mut cache = stream.alloc_sparse((count + CALLS) * PAGE)?;
    cache.back(&stream, ..)?;
    sim.work(stream.raw(), 0, 0);
    time_after(count, |at| cache.release(&stream, ..(at + 1) * PAGE))
}

fn tagging(count: u64, keeps: bool) -> Result<Duration, Error> {
    let (stream, mut kept) = (stream(Limit::Unlimited)?, Vec::new());
    time_after(count, |at| {
        let tag = at.reverse_bits().to_string();
        kept.extend(Some(stream.alloc(Request::new(256).tag(&tag))?).filter(|_| keeps));
        Ok(())
    })
}

fn lagging(count: u64) -> Result<Duration, Error> {
    let (sim, builder) = builder()?;
    let device = builder.build()?;
    let streams = [device.new_stream()?, device.new_stream()?];
    streams.iter().for_each(|it| sim.work(it.raw(), 0, 0));
    time_after(count, |_| {
        streams[0].alloc(PAGE).map(|it| it.record_use(&streams[1]))
    })
}

fn first_spillable(count: u64) -> Result<Duration, Error> {
    let (stream, mut kept) = (stream(Limit::Unlimited)?, Vec::new());
    let server = Budget::new("server", Limit::Unlimited)?;
    time_after(count, |_| {
        let query = server.child("query", Limit::Unlimited)?;
        kept.push(stream.spillable_zeros(Request::new(PAGE).budget(&query))?);
        Ok(())
    })
}

fn beside_pools(count: u64) -> Result<Duration, Error> {
    let stream = stream(PAGE)?;
    let pool = |_| ClassPool::builder(&stream.device()).build();
    let pools = (0..count).map(pool).collect::<Result<Vec<_>, _>>()?;
    (pools.iter()).try_for_each(|pool| pool.alloc(&stream, 256).map(drop))?;
    taking_turns(&stream, Request::new(PAGE))
}

/// Pins a new buffer each time, on a device with room for `count`.
fn spilling(count: u64, has_budgets: bool) -> Result<Duration, Error> {
    let (stream, mut kept) = (stream(count * PAGE)?, Vec::new());
    time_after(count + 1, |_| {
        let (tenant, request) = (Budget::new("tenant", Limit::Unlimited)?, Request::new(PAGE));
        let buffer = stream.spillable_zeros(if has_budgets {
            request.budget(&tenant)
        } else {
            request
        })?;
        buffer.pin(&stream)?;
        kept.push(buffer);
        Ok(())
    })
}

/// Pins at random among twice as many as fit, until the heap is in pieces.
fn mixed(count: u64) -> Result<Duration, Error> {
    let (stream, mut rng) = (stream(count * PAGE)?, fastrand::Rng::with_seed(count));
    let buffers = (0..2 * count).map(|_| stream.spillable_zeros(rng.u64(1..2 * PAGE)));
    let buffers: Vec<_> = buffers.collect::<Result<_, _>>()?;
    let mut away = std::iter::repeat_with(|| &buffers[rng.usize(..buffers.len())])
        .filter(|it| it.tier().is_none());
    time_after(2 * count, |_| {
        away.next().map_or(Ok(()), |it| it.pin(&stream).map(drop))
    })
}

/// Two buffers take turns in the last room of a device, where every `stride`th of many small ones has been kept.
fn among_plain(count: u64, stride: usize, keeps_address: bool) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let plain = (0..count).map(|_| stream.alloc(Request::new(PAGE / 4).tag("plain")));
    let plain: Vec<_> = plain.collect::<Result<_, _>>()?;
    let mut kept: Vec<_> = plain.into_iter().step_by(stride).collect();
    let device = stream.device();
    (device.held_budget()).set_limit(device.stats().held_bytes);
    kept.extend(std::iter::from_fn(|| stream.alloc(2 * PAGE).ok()));
    (device.held_budget()).set_limit(device.stats().held_bytes + 2 * PAGE);
    let request = Request::new(2 * PAGE);
    taking_turns(
        &stream,
        if keeps_address {
            request.keep_address()
        } else {
            request
        },
    )
}

fn exchanging(count: u64) -> Result<Duration, Error> {
    let (bytes, scratch) = (count * PAGE / 2, std::env::temp_dir());
    let builder = builder()?.1.limit(bytes).spill_to_host(bytes);
    let device = (builder.spill_to_dir(scratch).spill_file_limit(PAGE)).build()?;
    let stream = device.default_stream();
    let buffers = Vec::from_iter(std::iter::from_fn(|| stream.alloc_spillable(PAGE).ok()));
    let mut away = (buffers.iter().cycle()).filter(|it| it.tier() != Some(Tier::Device));
    time_after(2, |_| {
        away.next().map_or(Ok(()), |it| it.pin(stream).map(drop))
    })
}

fn beside_a_sibling(count: u64) -> Result<Duration, Error> {
    let both = Budget::new("both", (count + 3) * PAGE)?;
    let stream = || builder()?.1.held_within(&both).build()?.new_stream();
    let (ours, theirs) = (stream()?, stream()?);
    let plain = (0..count).map(|_| theirs.alloc(PAGE));
    let _kept: Vec<_> = plain.collect::<Result<_, _>>()?;
    taking_turns(&ours, Request::new(2 * PAGE))
}

/// Pins each of two buffers in turn, where only one fits.
fn taking_turns(stream: &Stream, request: Request<'_>) -> Result<Duration, Error> {
    let buffers = [
        stream.spillable_zeros(request)?,
        stream.spillable_zeros(request)?,
    ];
    time_after(4, |at| {
        let buffer = &buffers[at as usize % 2];
        assert_eq!(buffer.tier(), None);
        buffer.pin(stream).map(drop)
    })
}

fn scattered(count: u64) -> Result<Duration, Error> {
    // Large enough for all the calls.
    let (count, mut kept) = (count + 32 * CALLS, Vec::new());
    let stream = stream(count * PAGE)?;
    let buffers = (0..count).map(|_| stream.spillable_zeros(PAGE));
    let mut buffers: Vec<Spillable> = buffers.collect::<Result<_, _>>()?;
    scatter(&mut buffers, &stream)?;
    time_after(0, |_| stream.alloc(16 * PAGE).map(|it| kept.push(it)))
}

fn sleeping(count: u64) -> Result<Duration, Error> {
    let stream = stream(Limit::Unlimited)?;
    let sleeper =
        |at: u64| stream.spillable_zeros(Request::new(PAGE).keep_address().tag(&at.to_string()));
    let (buffers, device) = (
        (0..count).map(sleeper).collect::<Result<Vec<_>, _>>()?,
        stream.device(),
    );
    time_after(0, |_| {
        device.wake("0")?;
        assert_eq!(buffers[0].tier(), Some(Tier::Device));
        device.sleep("0", Contents::Discard).map(drop)
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let word = std::env::args().nth(1).unwrap_or_default();
    let least = std::env::args().nth(2).map_or(Ok(1_000), |it| {
        it.parse::<NonZeroU16>().map(NonZeroU16::get)
    })?;
    let [small, medium, large] = [1, 10, 100].map(|times| times * u64::from(least));
    println!("| One call, in µs | {small} | {medium} | {large} |\n|---|--:|--:|--:|");
    for (name, row) in ROWS.into_iter().filter(|it| it.0.contains(&word)) {
        print!("| {name} |");
        for count in [small, medium, large] {
            print!(" {:.2} |", row(count)?.as_secs_f64() * 1e6);
        }
        println!();
    }
    Ok(())
}
