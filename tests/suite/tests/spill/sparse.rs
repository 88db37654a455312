//! Sparse buffers that spill, and all else that sleeps beside large spillable buffers.

use crate::rig::*;
use crate::sleeping::sleeper;
use stowmem::sim::{Call, Fault, Sim};
use stowmem::{Budget, Contents, DeviceBuilder, Error, GraphPool, KIB, Request, Tier};

everywhere!(needing pages:
    a_sparse_buffer_comes_back_with_the_same_ranges,
    small_sleepers_share_pages,
);

fn a_sparse_buffer_comes_back_with_the_same_ranges(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder.spill_to_host(8 * M), 16 * M);
    let (stream, ranges) = (&rig.stream, [5..1000, 3 * M - 1..7 * M + 9, 60 * M..61 * M]);
    let cache = stream.alloc_sparse(Request::new(64 * M).tag("kv")).unwrap();
    let (address, cache) = (cache.address(), cache.into_spillable().unwrap());
    let contents = |range: &std::ops::Range<u64>| pattern(range.start, range.end - range.start);
    let mut pin = cache.pin_mut(stream).unwrap();
    for range in &ranges {
        pin.back(stream, range.clone()).unwrap();
        (stream.upload(pin.view_mut(range.clone()).unwrap(), &contents(range))).unwrap();
    }
    let backed_bytes = pin.backed_bytes();
    drop(pin);
    let holds = |contents: &dyn Fn(&std::ops::Range<u64>) -> Vec<u8>| {
        let pin = cache.pin(stream).unwrap();
        assert_eq!(
            (pin.address(), pin.backed_ranges().collect()),
            (address, ranges.to_vec())
        );
        assert!(matches!(pin.view(..5), Err(Error::NotBacked { .. })));
        assert!(
            ranges
                .iter()
                .all(|it| rig.bytes(pin.view(it.clone()).unwrap()) == contents(it))
        );
    };

    drop(stream.alloc(16 * M).unwrap());
    assert_eq!(rig.device.spill_stats().host.stored_bytes, backed_bytes);
    cache.move_to(Tier::File).unwrap();
    holds(&contents);
    drop(cache.pin_mut(stream).unwrap());
    cache.move_to(Tier::File).unwrap();
    cache.move_to(Tier::Host).unwrap();
    holds(&contents);
    assert_eq!(rig.device.sleep("kv", Contents::Discard), Ok(backed_bytes));
    assert_eq!(rig.device.stats().held_bytes, 0);
    rig.device.wake("kv").unwrap();
    holds(&|range| vec![0; (range.end - range.start) as usize]);

    cache.pin_mut(stream).unwrap().release(stream, ..).unwrap();
    assert_eq!(rig.device.spill_stats().device.stored_bytes, 0);
    cache.move_to(Tier::Host).unwrap();
    assert_eq!(cache.pin(stream).unwrap().backed_bytes(), 0);
}

fn small_sleepers_share_pages(builder: DeviceBuilder) {
    let rig = Rig::new(builder.spill_to_host(16 * M));
    let budget = Budget::new("model", 16 * M).unwrap();
    let len = |seed| if seed % 50 == 7 { M + 1 } else { 4 * KIB };
    let small = |seed| {
        rig.filled(
            sleeper(len(seed), "model").budget(&budget).align(1024),
            seed,
        )
    };
    let (mut buffers, other): (Vec<_>, _) = (
        (0..200).map(small).collect(),
        rig.filled(sleeper(1, "other"), 0),
    );
    assert!(rig.device.stats().held_bytes <= 10 * M && budget.used_bytes() <= 8 * M);

    buffers[3].move_to(Tier::Host).unwrap();
    drop(buffers.pop());
    rig.device.sleep("model", Contents::Keep).unwrap();
    let page = rig.device.page_size().unwrap();
    assert_eq!(
        (rig.device.stats().held_bytes, budget.used_bytes()),
        (page, 0)
    );
    rig.assert_holds(&buffers[100], 100);
    assert_eq!(rig.device.stats().held_bytes, 2 * page);
    rig.device.wake("model").unwrap();
    for (seed, buffer) in (0..).zip(&buffers) {
        let address = buffer.try_pin(&rig.stream).unwrap().address();
        assert_eq!((Some(address), address % 1024), (buffer.kept_address(), 0));
        rig.assert_holds(buffer, seed);
    }
    rig.assert_holds(&other, 0);
}

#[test]
fn small_sleepers_hold_no_more_than_their_budget() {
    let rig = Rig::new(host().spill_to_host(16 * M));
    let (page, tags) = (rig.device.page_size().unwrap(), ["a", "b", "c", "d", "e"]);
    let budget = Budget::new("tenant", 2 * page).unwrap();
    let small = |seed| rig.filled(sleeper(256, tags[seed as usize % 5]).budget(&budget), seed);
    let buffers: Vec<_> = (0..15).map(small).collect();
    for (seed, buffer) in (0..).zip(&buffers) {
        rig.assert_holds(buffer, seed);
        assert_eq!(budget.used_bytes(), 2 * page);
        assert_eq!(rig.device.stats().handed_out_bytes, 2 * page);
    }
}

#[test]
fn a_sparse_buffer_that_cannot_come_back_evicts_nothing() {
    let rig = Rig::new(host().limit(16 * M).spill_to_host(64 * M));
    let mut cache = rig.stream.alloc_sparse(64 * M).unwrap();
    (0..6).for_each(|at| {
        cache
            .back(&rig.stream, at * 8 * M..(at * 8 + 2) * M)
            .unwrap()
    });
    let cache = cache.into_spillable().unwrap();
    cache.move_to(Tier::Host).unwrap();
    let _plain = rig.stream.alloc(8 * M).unwrap();
    let others = [0, 1, 2, 3].map(|seed| rig.filled(2 * M, seed));

    assert!(cache.pin(&rig.stream).unwrap_err().is_out_of_memory());
    assert!(others.iter().all(|it| it.tier() == Some(Tier::Device)));
}

#[test]
fn a_shared_page_outlives_the_work_of_all_its_buffers() {
    on_sim(Sim::builder(), |sim, builder| {
        let rig = Rig::new(builder);
        let other = rig.device.new_stream().unwrap();
        let busy = other.alloc_spillable(sleeper(KIB, "t")).unwrap();
        let quiet = rig.stream.alloc_spillable(sleeper(KIB, "t")).unwrap();
        sim.work(other.raw(), busy.pin_mut(&other).unwrap().address(), KIB);
        drop((busy, quiet));
        rig.stream.synchronize().unwrap();
        assert_eq!(rig.device.stats().waiting_bytes, 2 * M);
        rig.device.trim(0).unwrap();
    });
}

fn a_graph_pool_sleeps(builder: DeviceBuilder, keeps_a_temporary: bool) {
    // With no temporary alive, there is nothing to keep, and so no tier is needed.
    let rig = Rig::new(if keeps_a_temporary {
        builder.spill_to_host(16 * M)
    } else {
        builder
    });
    let (stream, held) = (&rig.stream, || rig.device.stats().held_bytes);
    let pool = GraphPool::like(&rig.device, Request::default().tag("decode")).unwrap();
    let (mut output, mut kept) = (stream.alloc(2 * M).unwrap(), None);
    let fill = pool.capture(|stream| {
        assert_eq!(
            rig.device.sleep("decode", Contents::Keep),
            Err(Error::Capturing)
        );
        stream.fill(kept.insert(stream.alloc(8 * M)?), 7)
    });
    let copy =
        pool.capture(|stream| stream.copy(&mut output, kept.as_ref().unwrap().view(..2 * M)?));
    let (fill, copy, _kept) = (
        fill.unwrap(),
        copy.unwrap(),
        kept.filter(|_| keeps_a_temporary),
    );
    fill.on(stream).launch().unwrap();

    for wakes in [true, false] {
        assert_eq!(rig.device.sleep("graphs", Contents::Keep), Ok(0));
        assert_eq!(rig.device.sleep("decode", Contents::Keep), Ok(8 * M));
        assert_eq!((held(), pool.held_bytes()), (2 * M, 0));
        if wakes {
            rig.device.wake("decode").unwrap();
            assert_eq!(held(), 10 * M);
        }
        stream.fill(&mut output, 0).unwrap();
        if !keeps_a_temporary {
            fill.on(stream).launch().unwrap();
        }
        copy.on(stream).writes(&mut output).launch().unwrap();
        assert!(rig.bytes(&output) == vec![7; 2 * M as usize]);
        assert_eq!(rig.device.trim(0).map(|_| held()), Ok(10 * M));
    }
}

#[test]
fn a_graph_pool_sleeps_and_its_graphs_still_work() {
    for keeps in [false, true] {
        on_sim(Sim::builder().lag(3), |_, builder| {
            a_graph_pool_sleeps(builder, keeps)
        });
        a_graph_pool_sleeps(host(), keeps);
    }
    stowmem_standin::run(|_| {
        let cuda = stowmem::cuda::Cuda::open(0).unwrap();
        a_graph_pool_sleeps(stowmem::Device::builder(cuda), true);
    });
}

#[test]
fn a_graph_pool_makes_do_with_few_addresses() {
    on_sim(Sim::builder(), |sim, builder| {
        let rig = Rig::new(builder);
        let full = Error::DeviceFull {
            requested_bytes: 1,
            free_bytes: 0,
        };
        sim.inject(Fault::nth(0).of(Call::Reserve).with_error(full));
        let pool = GraphPool::new(&rig.device).unwrap();
        assert!(sim.clear_faults());
        let graph = pool.capture(|stream| stream.fill(&mut stream.alloc(M)?, 1));
        graph.unwrap().on(&rig.stream).launch().unwrap();
    });
}
