//! Sparse buffers that sleep with their tag, though they have no pins.

use crate::rig::*;
use std::ops::Range;
use stowmem::sim::{Fault, Sim};
use stowmem::{Budget, Contents, DeviceBuilder, Error, GraphPool, KIB, Request, SparseBuffer};

everywhere!(needing pages:
    it_wakes_in_place_with_its_ranges_and_bytes,
    it_can_be_released_or_dropped_in_its_sleep,
);

const RANGES: [Range<u64>; 2] = [5..3 * M, 8 * M..10 * M];
const BACKED_BYTES: u64 = 5 * M - 5;

fn contents(range: &Range<u64>) -> Vec<u8> {
    pattern(range.start, range.end - range.start)
}

fn cache(rig: &Rig, budget: &Budget) -> SparseBuffer {
    let request = Request::new(64 * M).tag("kv").budget(budget);
    let mut cache = rig.stream.alloc_sparse(request).unwrap();
    for range in &RANGES {
        cache.back(&rig.stream, range.clone()).unwrap();
        (rig.stream
            .upload(cache.view_mut(range.clone()).unwrap(), &contents(range)))
        .unwrap();
    }
    cache
}

fn tenant() -> Budget {
    Budget::new("tenant", 16 * M).unwrap()
}

#[track_caller]
fn assert_holds(rig: &Rig, cache: &SparseBuffer, ranges: &[Range<u64>]) {
    assert_eq!(cache.backed_ranges().collect::<Vec<_>>(), ranges);
    assert!((ranges.iter()).all(|it| rig.bytes(cache.view(it.clone()).unwrap()) == contents(it)));
}

fn it_wakes_in_place_with_its_ranges_and_bytes(builder: DeviceBuilder) {
    let (rig, budget) = (Rig::new(builder.spill_to_host(16 * M)), tenant());
    let cache = cache(&rig, &budget);
    let (address, held_bytes) = (cache.address(), cache.held_bytes());
    let held = || {
        [
            rig.device.stats().held_bytes,
            cache.held_bytes(),
            budget.used_bytes(),
        ]
    };

    assert_eq!(rig.device.sleep("other", Contents::Discard), Ok(0));
    for wakes_by_tag in [true, false] {
        assert_eq!(rig.device.sleep("kv", Contents::Keep), Ok(BACKED_BYTES));
        assert_eq!(rig.device.sleep("kv", Contents::Keep), Ok(0));
        assert_eq!((held(), cache.backed_bytes()), ([0; 3], BACKED_BYTES));
        if wakes_by_tag {
            rig.device.wake("kv").unwrap();
            assert_eq!(held(), [held_bytes; 3]);
        }
        assert_holds(&rig, &cache, &RANGES);
        assert_eq!((cache.address(), held()), (address, [held_bytes; 3]));
        assert_eq!(rig.device.spill_stats().host.stored_bytes, 0);
    }
    rig.device.trim(0).unwrap();
    assert_eq!(
        held(),
        [held_bytes; 3],
        "between sleeps it is never evicted"
    );

    rig.device.sleep("kv", Contents::Discard).unwrap();
    assert!(rig.bytes(cache.view(8 * M..10 * M).unwrap()) == vec![0; 2 * M as usize]);
}

fn it_can_be_released_or_dropped_in_its_sleep(builder: DeviceBuilder) {
    let (rig, budget) = (Rig::new(builder.spill_to_host(16 * M)), tenant());
    let mut cache = cache(&rig, &budget);
    rig.device.sleep("kv", Contents::Keep).unwrap();
    cache.release(&rig.stream, ..4 * M).unwrap();
    let refusal = cache.try_back(&rig.stream, ..M);
    assert!(matches!(refusal, Err(Error::WouldBlock { .. })));
    assert_eq!(rig.device.stats().held_bytes, 0);
    assert_holds(&rig, &cache, &RANGES[1..]);
    assert_eq!(budget.used_bytes(), 2 * M);

    rig.device.sleep("kv", Contents::Keep).unwrap();
    drop(cache);
    assert_eq!(rig.device.spill_stats().host.stored_bytes, 0);
    rig.device.wake("kv").unwrap();
    assert_eq!((rig.device.stats().held_bytes, budget.used_bytes()), (0, 0));
}

#[test]
fn every_kind_of_use_wakes_it() {
    type Use = fn(&Rig, &mut SparseBuffer) -> Result<(), Error>;
    const PART: Range<u64> = 8 * M..8 * M + KIB;
    let uses: [Use; 12] = [
        |rig, it| it.back(&rig.stream, PART),
        |rig, it| rig.stream.fill(it.view_mut(PART)?, 1),
        |rig, it| rig.stream.upload(it.view_mut(PART)?, &[1u8; KIB as usize]),
        |rig, it| {
            rig.stream
                .queue_upload(it.view_mut(PART)?, &[1u8; KIB as usize])
        },
        |rig, it| rig.stream.copy(it.view_mut(PART)?, &rig.stream.alloc(KIB)?),
        |rig, it| rig.stream.copy(&mut rig.stream.alloc(KIB)?, it.view(PART)?),
        |rig, it| rig.stream.copy_within(it.view_mut(PART)?, ..8, 8),
        |rig, it| rig.stream.reads(it.view(PART)?).map(drop),
        |rig, it| rig.stream.writes(it.view_mut(PART)?).map(drop),
        |rig, it| (rig.stream).run_with([it.view(PART)?], [], |_: [&[u8]; 1], []| ()),
        |_, it| it.view(PART)?.as_slice::<u8>().map(drop),
        |_, it| it.view_mut(PART)?.into_mut_slice::<u8>().map(drop),
    ];
    for (index, work) in uses.into_iter().enumerate() {
        let rig = Rig::new(host().spill_to_host(16 * M));
        let mut cache = cache(&rig, &tenant());
        rig.device.sleep("kv", Contents::Keep).unwrap();
        work(&rig, &mut cache).unwrap();
        assert!(cache.held_bytes() >= BACKED_BYTES, "use {index}");
        assert!(rig.bytes(cache.view(RANGES[0].clone()).unwrap()) == contents(&RANGES[0]));
    }
}

#[test]
fn it_stays_while_a_slice_of_it_may_be_in_use() {
    let rig = Rig::new(host());
    let mut cache = cache(&rig, &tenant());
    let slice: &[u8] = cache.view(RANGES[1].clone()).unwrap().as_slice().unwrap();
    assert_eq!(rig.device.sleep("kv", Contents::Discard), Ok(0));
    assert!(slice == contents(&RANGES[1]));

    cache.view_mut(..0).unwrap();
    assert_eq!(rig.device.sleep("kv", Contents::Discard), Ok(BACKED_BYTES));
}

#[test]
fn a_launch_wakes_it_and_a_capture_does_not() {
    on_sim(Sim::builder().lag(3), |_, builder| {
        let rig = Rig::new(builder.spill_to_host(16 * M));
        let (mut cache, pool) = (cache(&rig, &tenant()), GraphPool::new(&rig.device).unwrap());
        let mut capture = || pool.capture(|stream| stream.fill(cache.view_mut(5..9)?, 7));
        let graph = capture().unwrap();
        rig.device.sleep("kv", Contents::Keep).unwrap();
        assert_eq!(capture().unwrap_err(), Error::Capturing);

        let launch = graph.on(&rig.stream).writes(cache.view_mut(5..9).unwrap());
        launch.launch().unwrap();
        assert_eq!(rig.bytes(cache.view(5..9).unwrap()), [7; 4]);
    });
}

#[test]
fn it_sleeps_after_the_work_of_every_stream_and_then_becomes_spillable() {
    on_sim(Sim::builder(), |sim, builder| {
        let rig = Rig::new(builder.spill_to_host(16 * M));
        let mut cache = cache(&rig, &tenant());
        let [writer, recorded] = [(); 2].map(|()| rig.device.new_stream().unwrap());
        writer.fill(cache.view_mut(5..9).unwrap(), 7).unwrap();
        cache.record_use(&recorded);
        sim.work(recorded.raw(), cache.address() + 8 * M, M);
        rig.device.sleep("kv", Contents::Keep).unwrap();
        assert_eq!((sim.pending(), sim.held_bytes()), (0, 0));

        let cache = cache.into_spillable().unwrap();
        assert_eq!(rig.device.sleep("kv", Contents::Keep), Ok(BACKED_BYTES));
        let pin = cache.pin(&rig.stream).unwrap();
        assert_eq!(rig.bytes(pin.view(5..9).unwrap()), [7; 4]);
    });
}

#[test]
fn it_is_whole_when_there_is_no_room_to_sleep_or_to_wake() {
    let rig = Rig::new(host().spill_to_host(2 * M));
    let cache = self::cache(&rig, &tenant());
    assert!(
        rig.device
            .sleep("kv", Contents::Keep)
            .unwrap_err()
            .is_out_of_memory()
    );
    assert_holds(&rig, &cache, &RANGES);

    let rig = Rig::new(host().limit(8 * M).spill_to_host(16 * M));
    let cache = self::cache(&rig, &tenant());
    rig.device.sleep("kv", Contents::Keep).unwrap();
    let plain = rig.stream.alloc(6 * M).unwrap();
    let refusal = rig.stream.reads(cache.view(5..9).unwrap());
    assert!(refusal.unwrap_err().is_out_of_memory());
    drop(plain);
    assert_holds(&rig, &cache, &RANGES);
}

#[test]
fn any_backend_call_of_a_sleep_and_a_wake_may_fail() {
    for lasting in [false, true] {
        let (mut call, mut struck) = (0, true);
        while struck {
            on_sim(Sim::builder().page_size(64 * KIB).lag(2), |sim, builder| {
                let rig = Rig::new(builder.spill_to_host(M));
                let mut cache = rig.stream.alloc_sparse(Request::new(M).tag("kv")).unwrap();
                let ranges = [5..900, 256 * KIB..257 * KIB];
                for range in &ranges {
                    cache.back(&rig.stream, range.clone()).unwrap();
                    let view = cache.view_mut(range.clone()).unwrap();
                    rig.stream.upload(view, &contents(range)).unwrap();
                }
                // It keeps the streams for copies, whose failed destruction could only leak.
                let _other = rig.stream.spillable_zeros(1).unwrap();
                let fault = Fault::nth(call);
                sim.inject(if lasting { fault.from_then_on() } else { fault });
                let outcome =
                    (rig.device.sleep("kv", Contents::Keep)).and_then(|_| rig.device.wake("kv"));
                struck = sim.clear_faults();
                assert!(struck || outcome.is_ok(), "{outcome:?}");
                assert_holds(&rig, &cache, &ranges);
            });
            call += 1;
        }
        assert!(call > 10);
    }
}

#[test]
fn what_it_released_in_its_sleep_needs_no_room_to_wake() {
    for (kept, has_file) in [
        (0..0, false),
        (21 * M..22 * M, false),
        (21 * M..22 * M, true),
    ] {
        let rig = match has_file {
            true => Rig::with_file(host(), 64 * M),
            false => Rig::new(host().spill_to_host(64 * M)),
        };
        let mut cache = rig
            .stream
            .alloc_sparse(Request::new(24 * M).tag("kv"))
            .unwrap();
        cache.back(&rig.stream, ..).unwrap();
        (rig.stream
            .upload(cache.view_mut(kept.clone()).unwrap(), &contents(&kept)))
        .unwrap();
        rig.device.sleep("kv", Contents::Keep).unwrap();
        cache.release(&rig.stream, ..kept.start).unwrap();
        cache.release(&rig.stream, kept.end..).unwrap();
        rig.device.held_budget().set_limit(4 * M);

        rig.device.wake("kv").unwrap();
        assert_holds(
            &rig,
            &cache,
            Some(kept).filter(|it| !it.is_empty()).as_slice(),
        );
        assert!(cache.held_bytes() <= 2 * M);
    }
}

#[test]
fn a_sleep_keeps_what_its_own_stream_wrote_after_another() {
    let rig = Rig::new(host().spill_to_host(16 * M));
    let mut cache = cache(&rig, &tenant());
    let other = rig.device.new_stream().unwrap();
    other.fill(cache.view_mut(5..6).unwrap(), 1).unwrap();
    other.synchronize().unwrap();
    let address = cache.address() as usize + 5;
    let kernel = move || {
        std::thread::sleep(std::time::Duration::from_millis(50));
        // SAFETY: the byte is backed, and its memory outlives the work on the allocating stream.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write(2) };
    };
    rig.stream.run(kernel).unwrap();
    rig.device.sleep("kv", Contents::Keep).unwrap();
    assert_eq!(rig.bytes(cache.view(5..6).unwrap()), [2]);
}
