//! What a workload costs in driver calls and in waits.

use crate::{finish, on_sim, streams_of};
use stowmem::sim::{Call, Sim};
use stowmem::{Buffer, Device, GIB, KIB, MIB, Request};

fn page_calls(sim: &Sim) -> u64 {
    [Call::Create, Call::Destroy, Call::Map, Call::Unmap]
        .map(|call| sim.calls(call))
        .iter()
        .sum()
}

#[test]
fn a_workload_that_repeats_makes_no_page_call_once_it_is_warm() {
    for seed in 0..8 {
        let sim = Sim::builder()
            .capacity(80 * GIB)
            .lag(0)
            .contents(false)
            .build()
            .unwrap();
        let device = Device::new(sim.clone()).unwrap();
        let step = || {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut live: Vec<Option<Buffer>> = (0..24).map(|_| None).collect();
            for _ in 0..400 {
                let (slot, len) = (random.usize(..24), random.u64(1..8) << random.u32(16..28));
                live[slot] = Some(device.default_stream().alloc(len).unwrap());
            }
            drop(live);
            page_calls(&sim)
        };
        let calls = [(); 12].map(|()| step());
        assert_eq!(calls[7], calls[11], "seed {seed}: {calls:?}");
        finish(&sim, device);
    }
}

#[test]
fn a_request_polls_a_few_streams_however_many_are_busy() {
    for count in [16, 256, 1000] {
        let sim = Sim::builder()
            .capacity(80 * GIB)
            .contents(false)
            .build()
            .unwrap();
        let device = Device::new(sim.clone()).unwrap();
        let streams: Vec<_> = (0..count).map(|_| device.new_stream().unwrap()).collect();
        let mut live: Vec<Option<Buffer>> = (0..count).map(|_| None).collect();
        let mut random = fastrand::Rng::with_seed(1);
        for index in (0..4).flat_map(|_| 0..count) {
            let (stream, before) = (&streams[index], sim.calls(Call::QueryEvent));
            let buffer = stream.alloc(random.u64(300 * KIB..4 * MIB)).unwrap();
            assert!(sim.calls(Call::QueryEvent) - before <= 4, "{count} streams");
            sim.work(stream.raw(), buffer.address(), 1);
            live[index] = Some(buffer);
        }
        assert_eq!(sim.calls(Call::QueryStream) + sim.calls(Call::WaitEvent), 0);
        drop((live, streams));
        finish(&sim, device);
    }
}

#[test]
fn a_stream_waits_for_anothers_memory_only_when_the_device_is_full() {
    for (capacity, waits) in [(8 * GIB, 0), (4 * MIB, 1)] {
        on_sim(capacity, |sim, _, a, b| {
            a.fill(&mut a.alloc(4 * MIB).unwrap(), 1).unwrap();
            b.fill(&mut b.alloc(4 * MIB).unwrap(), 2).unwrap();
            assert_eq!(sim.calls(Call::WaitEvent), waits);
        });
    }
}

#[test]
fn a_reader_waits_for_the_write_alone_unless_the_caller_has_the_address() {
    for (is_exposed, left_on_a) in [(false, 1), (true, 0)] {
        on_sim(GIB, |sim, _, a, b| {
            let [mut from, mut to, other] = [&a, &b, &a].map(|it| it.alloc(MIB).unwrap());
            a.fill(&mut from, 7).unwrap();
            let later = if is_exposed { &from } else { &other };
            sim.work(a.raw(), later.address(), MIB);
            b.copy(&mut to, &from).unwrap();
            assert_eq!(crate::ends(&b, &to), [7, 7]);
            assert_eq!(sim.pending(), left_on_a);
        });
    }
}

#[test]
fn a_chunk_that_falls_due_is_no_reason_to_wait_for_another_stream() {
    on_sim(GIB, |sim, _, a, b| {
        let mut sparse = a.alloc_sparse(2 * MIB).unwrap();
        sparse.back(&a, ..).unwrap();
        a.fill(sparse.view_mut(..).unwrap(), 1).unwrap();
        b.fill(&mut b.alloc(64 * MIB).unwrap(), 1).unwrap();
        sparse.release(&a, ..).unwrap();
        sim.finish(a.raw());
        a.alloc(64 * MIB).unwrap();
        assert_eq!(sim.calls(Call::WaitEvent), 0);
    });
}

#[test]
fn a_trim_forgets_the_peak() {
    on_sim(16 * GIB, |sim, device, a, _| {
        let grow = |bytes: u64| {
            let before = page_calls(sim);
            let buffers: Vec<_> = (0..bytes / (64 * MIB))
                .map(|_| a.alloc(64 * MIB).unwrap())
                .collect();
            let calls = page_calls(sim) - before;
            drop(buffers);
            device.trim(0).unwrap();
            calls
        };
        let [first, _, again] = [4 * GIB, 16 * GIB - 256 * MIB, 4 * GIB].map(grow);
        assert!(again <= 2 * first, "{first}, then {again}");
    });
}

#[test]
fn a_device_of_one_page_serves_blocks_of_every_size() {
    for (seed, has_pages) in (0..20).flat_map(|seed| [(seed, true), (seed, false)]) {
        let sim = Sim::builder().pages(has_pages).build().unwrap();
        let device = Device::builder(sim.clone()).limit(2 * MIB).build().unwrap();
        let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::<Buffer>::new());
        let [stream] = streams_of(&device);
        for _ in 0..300 {
            let len = KIB << random.u32(..=9);
            while live.iter().map(Buffer::len).sum::<u64>() + len > MIB {
                live.swap_remove(random.usize(..live.len()));
            }
            live.push(
                stream
                    .alloc(len)
                    .unwrap_or_else(|error| panic!("seed {seed}: {error}")),
            );
        }
        drop((live, stream));
        finish(&sim, device);
    }
}

#[test]
fn a_limit_that_could_serve_nothing_is_refused_and_any_other_serves() {
    for (has_pages, granule) in [(true, 256), (false, 2 * MIB), (false, 256)] {
        let sim = Sim::builder()
            .pages(has_pages)
            .granule(granule)
            .build()
            .unwrap();
        let small = stowmem::Budget::new("small", MIB).unwrap();
        let builder = || Device::builder(sim.clone());
        for builder in [builder().limit(MIB), builder().held_within(&small)] {
            match builder.build() {
                Ok(device) => drop(device.default_stream().alloc(Request::new(KIB)).unwrap()),
                Err(error) => assert!(error.to_string().contains("limit is less than"), "{error}"),
            }
        }
    }
}
