//! When a reservation guarantees that an allocation succeeds, as docs/waiting.md states it.

use stowmem::{Budget, Device, GIB, KIB, MIB, Request};
use stowmem_sim::Sim;

const PAGE: u64 = 64 * KIB;
/// With the margin, 128 pages: so a chunk is one page.
const RESERVED: u64 = 7 * MIB;
const MOST_BUFFERS: usize = 8;

/// How many requests within a reservation fail, as buffers of all sizes come and go on three streams.
fn failures(pages: bool, margin: u64, seed: u64) -> usize {
    let sim = Sim::builder().page_size(PAGE).pages(pages).contents(false);
    let sim = sim.capacity(RESERVED + margin).build().unwrap();
    let budget = Budget::new("all", RESERVED).unwrap();
    let device = Device::builder(sim.clone())
        .budget(&budget)
        .build()
        .unwrap();
    let streams = [(); 3].map(|()| device.new_stream().unwrap());
    let attachment = streams[0]
        .attach(budget.reserve(RESERVED).unwrap())
        .unwrap();
    let (mut random, mut live, mut failures) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
    for _ in 0..400 {
        let room = attachment.budget().headroom_bytes();
        if room == 0 || live.len() == MOST_BUFFERS || (!live.is_empty() && random.u8(..3) == 0) {
            live.swap_remove(random.usize(..live.len()));
            continue;
        }
        let len = (room >> random.u32(..12).saturating_sub(3)).max(1);
        let stream = &streams[random.usize(..3)];
        match stream.alloc(Request::new(len).budget(attachment.budget())) {
            Ok(buffer) => {
                sim.work(stream.raw(), buffer.address(), buffer.len());
                live.push(buffer);
            }
            Err(_) => failures += 1,
        }
    }
    sim.assert_no_violations();
    failures
}

#[test]
fn with_pages_and_two_chunks_a_buffer_to_spare_a_reservation_never_fails() {
    let margin = 2 * PAGE * MOST_BUFFERS as u64;
    let total = |pages, margin| {
        (0..6)
            .map(|seed| failures(pages, margin, seed))
            .sum::<usize>()
    };
    assert_eq!(total(true, margin), 0);
    assert!(
        total(true, 0) > 0 && total(false, margin) > 0,
        "the workload is too easy"
    );
}

#[test]
fn sparse_buffers_need_no_margin() {
    let sim = Sim::builder()
        .page_size(PAGE)
        .capacity(RESERVED)
        .build()
        .unwrap();
    let device = Device::new(sim.clone()).unwrap();
    let (budget, mut random) = (
        Budget::new("all", RESERVED).unwrap(),
        fastrand::Rng::with_seed(1),
    );
    let mut caches = [(); 3].map(|()| {
        let stream = device.new_stream().unwrap();
        (
            stream
                .alloc_sparse(Request::new(GIB).budget(&budget))
                .unwrap(),
            stream,
        )
    });
    for _ in 0..200 {
        let (cache, stream) = &mut caches[random.usize(..3)];
        cache.release(stream, random.u64(..64 * MIB)..).unwrap();
        let start = random.u64(..1024) * PAGE;
        let range = start..start + budget.headroom_bytes();
        cache.back(stream, range.clone()).unwrap();
        sim.work(stream.raw(), cache.address() + start, range.end - start);
    }
    sim.assert_no_violations();
}
