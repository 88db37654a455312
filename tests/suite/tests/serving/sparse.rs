use crate::{holds, on_every_backend, simulated};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use stowmem::{Budget, Device, Error, GIB, KIB, MIB, Request};
use stowmem_sim::{Call, Fault, Sim};

on_every_backend! {
    fn a_buffer_grows_in_place_and_pays_for_what_is_backed(device, limit = 16 * MIB) {
        let stream = device.new_stream().unwrap();
        let tenant = Budget::new("tenant", 8 * MIB).unwrap();
        let request = Request::new(GIB).budget(&tenant).tag("cache").zeroed();
        let mut cache = stream.alloc_sparse(request).unwrap();
        assert_eq!(device.stats().held_bytes, 0);
        for step in 0..10 {
            let range = step * 512 * KIB..(step + 1) * 512 * KIB;
            cache.back(&stream, range.clone()).unwrap();
            assert!(holds(&stream, cache.view(range.clone()).unwrap(), 0));
            stream.fill(cache.view_mut(range.clone()).unwrap(), 7).unwrap();
            assert_eq!(tenant.used_bytes(), range.end.next_multiple_of(2 * MIB));
        }
        assert_eq!(device.tags()[0].handed_out_bytes.current, 6 * MIB);
        let refusal = cache.back(&stream, ..9 * MIB).unwrap_err();
        assert!(matches!(refusal, Error::OverLimit { budget, .. } if budget == "tenant"));

        cache.release(&stream, ..3 * MIB).unwrap();
        assert_eq!((cache.held_bytes(), tenant.used_bytes()), (4 * MIB, 4 * MIB));
        assert!(holds(&stream, cache.view(3 * MIB..5 * MIB).unwrap(), 7));
        let unbacked = Error::NotBacked { start: MIB, end: 3 * MIB };
        assert_eq!(cache.view(MIB..4 * MIB).unwrap_err(), unbacked);
        drop(cache);
        device.trim(0).unwrap();
        assert_eq!((device.stats().held_bytes, tenant.used_bytes()), (0, 0));
    }
}

on_every_backend! {
    fn the_heap_and_sparse_buffers_take_each_others_idle_pages(device, limit = 8 * MIB) {
        let (a, b) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let mut sparse = b.alloc_sparse(GIB).unwrap();
        for round in 0..3 {
            let mut plain = a.alloc(8 * MIB).unwrap();
            a.fill(&mut plain, 1).unwrap();
            assert!(sparse.back(&b, ..1).unwrap_err().is_out_of_memory());
            drop(plain);
            let range = round * 64 * MIB..round * 64 * MIB + 8 * MIB;
            sparse.back(&b, range.clone()).unwrap();
            b.fill(sparse.view_mut(range).unwrap(), 2).unwrap();
            assert!(a.alloc(1).unwrap_err().is_out_of_memory());
            sparse.release(&b, ..).unwrap();
        }
    }
}

#[test]
fn backing_outlives_the_work_on_every_stream_and_can_be_taken_back() {
    let (sim, device, a) = simulated(4 * MIB);
    let b = device.new_stream().unwrap();
    let mut sparse = a.alloc_sparse(Request::new(GIB).never_block()).unwrap();
    sparse.back(&a, ..4 * MIB).unwrap();
    let address = b.reads(sparse.view(..4 * MIB).unwrap()).unwrap();
    sim.read_only_work(b.raw(), address, 4 * MIB);
    sparse.release(&a, ..).unwrap();
    sim.finish(a.raw());
    let stats = device.stats();
    assert_eq!((stats.waiting_bytes, stats.handed_out_bytes), (4 * MIB, 0));
    let elsewhere = sparse.back(&a, 8 * MIB..9 * MIB);
    assert!(matches!(elsewhere, Err(Error::WouldBlock { .. })));

    sparse.back(&a, ..2 * MIB).unwrap();
    assert_eq!((sim.calls(Call::Map), sim.host_waits()), (2, 0));
    sim.finish_all();
    assert_eq!(device.stats().held_bytes, 2 * MIB);
    drop((sparse, a, b, device));
    sim.assert_clean();
}

#[test]
fn growth_that_fails_at_any_call_is_rolled_back() {
    for lasting in [false, true] {
        for call in 0.. {
            let (sim, device, stream) = simulated(12 * MIB);
            let tenant = Budget::new("tenant", GIB).unwrap();
            drop(stream.alloc(6 * MIB).unwrap());
            let request = Request::new(GIB).budget(&tenant).zeroed();
            let mut sparse = stream.alloc_sparse(request).unwrap();
            sparse.back(&stream, ..2 * MIB).unwrap();
            let fault = Fault::nth(call);
            sim.inject(if lasting { fault.from_then_on() } else { fault });
            let outcome = sparse.back(&stream, ..12 * MIB);
            let fired = sim.clear_faults();
            if outcome.is_err() {
                assert!(fired);
                assert_eq!(
                    (sparse.backed_bytes(), tenant.used_bytes()),
                    (2 * MIB, 2 * MIB)
                );
                assert_eq!(device.stats().handed_out_bytes, 2 * MIB);
                device.check().unwrap();
                sparse.back(&stream, ..12 * MIB).unwrap();
            }
            assert!(sim.is_backed(sparse.address(), 12 * MIB));
            drop((sparse, stream, device));
            sim.assert_clean();
            if !fired {
                assert!(call > 10, "too few faults were exercised");
                break;
            }
        }
    }
}

#[test]
fn it_holds_just_the_chunks_that_its_ranges_touch() {
    const LEN: usize = 1000;
    let sim = Sim::builder().page_size(16).lag(2).build().unwrap();
    let device = Device::new(sim.clone()).unwrap();
    let stream = device.new_stream().unwrap();
    let mut sparse = stream.alloc_sparse_in_chunks(LEN as u64, 40).unwrap();
    let (mut model, mut random) = ([false; 1008], fastrand::Rng::with_seed(6));
    for _ in 0..2000 {
        let start = random.usize(..=LEN);
        let (end, back) = (LEN.min(start + random.usize(..120)), random.bool());
        model[start..end].fill(back);
        let range = start as u64..end as u64;
        if back {
            sparse.back(&stream, range.clone()).unwrap();
            stream.fill(sparse.view_mut(range).unwrap(), 1).unwrap();
        } else {
            sparse.release(&stream, range).unwrap();
        }
        let backed = (0..LEN as u64).filter(|&at| model[at as usize]);
        assert!(sparse.backed_ranges().flatten().eq(backed));
        let touched = model.chunks(48).filter(|chunk| chunk.contains(&true));
        let held = touched.map(|chunk| chunk.len() as u64).sum();
        assert_eq!(
            (sparse.held_bytes(), device.stats().handed_out_bytes),
            (held, held)
        );
    }
    drop((sparse, stream, device));
    sim.assert_clean();
}

#[test]
fn bad_requests_are_refused_by_name() {
    let (sim, _device, stream) = simulated(8 * MIB);
    assert_eq!(stream.alloc_sparse(0).unwrap_err(), Error::ZeroSize);
    assert!(matches!(
        stream.alloc_sparse(u64::MAX),
        Err(Error::SizeOverflow { .. })
    ));
    assert!(stream.alloc_sparse(Request::new(MIB).align(GIB)).is_err());
    let mut sparse = stream.alloc_sparse_in_chunks(1 << 40, u64::MAX).unwrap();
    assert!(matches!(
        sparse.back(&stream, ..1),
        Err(Error::NeverFits { .. })
    ));
    assert!(matches!(
        sparse.back(&stream, ..=u64::MAX),
        Err(Error::OutOfBounds { .. })
    ));
    assert_eq!(sim.calls(Call::Create), 0);

    let flat = Device::new(Sim::builder().pages(false).build().unwrap()).unwrap();
    let other = flat.default_stream();
    assert_eq!(sparse.back(other, ..1), Err(Error::ForeignHandle));
    assert_eq!(
        other.alloc_sparse(MIB).unwrap_err(),
        Error::Unsupported("pages")
    );
}

#[test]
fn growth_that_the_handler_panics_in_is_rolled_back() {
    let sim = Sim::new();
    let device = Device::builder(sim.clone()).on_shortage(|_| resume_unwind(Box::new(())));
    let (device, full) = (
        device.build().unwrap(),
        Error::DeviceFull {
            requested_bytes: 1,
            free_bytes: 0,
        },
    );
    let stream = device.default_stream();
    let mut sparse = stream.alloc_sparse(GIB).unwrap();
    sparse.back(stream, ..2 * MIB).unwrap();
    stream.fill(sparse.view_mut(..KIB).unwrap(), 1).unwrap();
    sparse.release(stream, ..).unwrap();
    // One chunk is taken back, and one is new, before another program takes the rest.
    sim.inject(
        Fault::nth(1)
            .of(Call::Create)
            .from_then_on()
            .with_error(full),
    );
    catch_unwind(AssertUnwindSafe(|| sparse.back(stream, ..8 * MIB))).unwrap_err();
    assert!(sim.clear_faults());
    assert_eq!(
        (sparse.held_bytes(), device.stats().handed_out_bytes),
        (0, 0)
    );
    sparse.back(stream, ..8 * MIB).unwrap();
    drop((sparse, device));
    sim.assert_clean();
}
