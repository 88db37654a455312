//! The simulator keeps a backend's promises, and catches each kind of mistake.
#![cfg(not(loom))]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the simulator checks handles and addresses itself, and host buffers outlive their copies"
)]

use std::sync::atomic::{AtomicU32, Ordering};
use stowmem_core::backend::{
    Copies, EventKind, Graphs, Pages, RawEvent, RawStream, StreamStatus, Streams,
};
use stowmem_core::{Backend, BackendErrorKind, Error, GIB, MIB, Request};
use stowmem_sim::{Call, Fault, Rule, Sim};

type Outcome = Result<(), Error>;
const PAGE: u64 = 2 * MIB;
const A: RawStream = RawStream::DEFAULT;

fn broken(sim: &Sim) -> Vec<Rule> {
    sim.take_violations()
        .iter()
        .map(|violation| violation.rule)
        .collect()
}

fn event_on(sim: &Sim, stream: RawStream) -> Result<RawEvent, Error> {
    let event = sim.create_event(EventKind::Timing)?;
    unsafe { sim.record_event(event, stream)? };
    Ok(event)
}

#[test]
fn regions_and_chunks_share_an_exact_capacity() -> Outcome {
    let sim = Sim::builder().capacity(2 * PAGE).build()?;
    let (region, chunk) = (sim.acquire((PAGE - 1).into())?, sim.create(PAGE)?);
    assert_eq!(
        sim.acquire(1.into()),
        Err(Error::DeviceFull {
            requested_bytes: 256,
            free_bytes: 0
        })
    );
    assert!(matches!(sim.create(3 * PAGE), Err(Error::NeverFits { .. })));
    let host = sim.host_memory().unwrap();
    let pinned = host.acquire(MIB.into())?;
    assert_eq!((sim.held_bytes(), sim.host_held_bytes()), (2 * PAGE, MIB));
    unsafe {
        sim.release(region)?;
        sim.destroy(chunk)?;
        host.release(pinned)?;
    }
    assert_eq!((sim.held_bytes(), sim.peak_held_bytes()), (0, 2 * PAGE));
    sim.assert_clean();
    Ok(())
}

#[test]
fn any_size_and_alignment_gives_a_region_or_an_error() -> Outcome {
    let sim = Sim::new();
    let kept = sim.acquire(GIB.into())?;
    let edges = [0, 1, 3, 4096, 1 << 62, 1 << 63, u64::MAX - 255, u64::MAX];
    for (size, align) in edges
        .iter()
        .flat_map(|&size| edges.map(|align| (size, align)))
    {
        if let Ok(region) = sim.acquire(Request::new(size).align(align)) {
            let end = region.address.checked_add(region.size).unwrap();
            assert!(region.address != 0 && region.address % align == 0 && region.size >= size);
            assert!(end <= kept.address || region.address >= kept.address + GIB);
            unsafe { sim.release(region)? };
        }
    }
    let half = sim.acquire((1 << 63).into())?;
    assert_eq!(half.size, 1 << 63, "addresses come back");
    assert!(Sim::builder().page_size(3).build().is_err());
    assert!(Sim::builder().granule(0).build().is_err());
    assert!(sim.reserve(PAGE + 1).is_err() && sim.create(0).is_err());
    Ok(())
}

#[test]
fn features_can_be_switched_off() -> Outcome {
    let sim = Sim::builder()
        .pages(false)
        .streams(false)
        .contents(false)
        .build()?;
    assert!(sim.pages().is_none() && sim.streams().is_none() && sim.graphs().is_none());
    let address = sim.acquire(4.into())?.address;
    let mut out = [0; 4];
    unsafe {
        sim.fill(A, address, 1, 4)?;
        sim.download(A, out.as_mut_ptr(), address, 4)?;
    }
    assert_eq!(out, [Sim::JUNK; 4]);
    Ok(())
}

#[test]
fn bad_maps_and_dead_handles_are_refused() -> Outcome {
    let sim = Sim::new();
    let base = sim.reserve(4 * PAGE)?;
    let (wide, other) = (sim.create(2 * PAGE)?, sim.create(PAGE)?);
    unsafe {
        sim.map(base, wide)?;
        let refused = [
            sim.map(base + PAGE, other),
            sim.map(base + 2 * PAGE + 1, other),
            sim.map(base + 4 * PAGE, other),
            sim.map(base + 2 * PAGE, wide),
            sim.unmap(base, other),
            sim.destroy(wide),
            sim.unreserve(base, 4 * PAGE),
        ];
        assert!(refused.iter().all(Result::is_err));
        assert_eq!(broken(&sim), [Rule::BadMapping; 7]);

        let (region, stream, event) = (
            sim.acquire(1.into())?,
            sim.create_stream(0)?,
            event_on(&sim, A)?,
        );
        sim.unmap(base, wide)?;
        sim.destroy(other)?;
        let give_back = || {
            [
                sim.release(region),
                sim.destroy(wide),
                sim.unreserve(base, 4 * PAGE),
                sim.destroy_stream(stream),
                sim.destroy_event(event),
            ]
        };
        assert!(give_back().iter().all(Result::is_ok));
        assert!(give_back().iter().all(Result::is_err));
        assert_eq!(broken(&sim), [Rule::DeadHandle; 5]);
    }
    sim.assert_clean();
    Ok(())
}

#[test]
fn races_are_found_to_the_byte() -> Outcome {
    let sim = Sim::new();
    let (base, chunk) = (sim.reserve(PAGE)?, sim.create(PAGE)?);
    let (b, c) = (sim.create_stream(0)?, sim.create_stream(0)?);
    sim.work(A, base, 1);
    assert_eq!(broken(&sim), [Rule::Unbacked]);
    unsafe {
        sim.map(base, chunk)?;
        sim.work(A, base, 300);
        sim.work(b, base + 300, 100);
        assert_eq!(broken(&sim), []);
        sim.work(b, base + 299, 1);
        assert_eq!(broken(&sim), [Rule::Race]);

        // Order carries over from A through b to c.
        sim.wait_event(b, event_on(&sim, A)?)?;
        sim.wait_event(c, event_on(&sim, b)?)?;
        sim.read_only_work(c, base, 400);
        sim.read_only_work(b, base, 400);
        assert_eq!(broken(&sim), []);
        sim.work(c, base, 1);
        assert_eq!(broken(&sim), [Rule::Race]);

        sim.finish(A);
        sim.unmap(base, chunk)?;
        assert_eq!(broken(&sim), [Rule::RemovedUnderWork]);
    }
    Ok(())
}

#[test]
fn host_memory_released_under_a_copy_is_reported() -> Outcome {
    let sim = Sim::new();
    let host = sim.host_memory().unwrap();
    let (region, pinned) = (sim.acquire(64.into())?, host.acquire(64.into())?);
    unsafe {
        let pointer = host.host_access().unwrap().pointer(pinned.address);
        sim.download(A, pointer.as_ptr(), region.address, 64)?;
        host.release(pinned)?;
    }
    assert_eq!(broken(&sim), [Rule::RemovedUnderWork]);
    Ok(())
}

#[test]
fn work_finishes_when_told_after_its_lag_or_on_a_wait() -> Outcome {
    let sim = Sim::new();
    let b = sim.create_stream(0)?;
    let start = event_on(&sim, b)?;
    sim.work(b, 0, 0);
    let first = event_on(&sim, b)?;
    sim.work(b, 0, 0);
    unsafe {
        assert!(sim.query_event(start)? && !sim.query_event(first)?);
        assert!(sim.elapsed(start, first).is_err());
        sim.advance(b, 1);
        assert!(sim.query_event(first)? && !sim.query_stream(b)?);
        assert_eq!(sim.elapsed(start, first)?.as_micros(), 1);

        let (status, last) = (sim.stream_status(b)?, event_on(&sim, b)?);
        sim.destroy_stream(b)?;
        assert_eq!(sim.create_stream(0)?, b, "the handle is reused");
        assert_ne!(sim.stream_status(b)?, status);
        sim.sync_stream(b)?;
        assert!(!sim.query_event(last)?);
        sim.sync_device()?;
        assert!(sim.query_event(last)?);
    }
    assert_eq!(sim.host_waits(), 2);

    let sim = Sim::builder().lag(3).build()?;
    (0..10).for_each(|_| sim.work(A, 0, 0));
    assert_eq!(sim.pending(), 3);
    let polls = (0..9)
        .take_while(|_| unsafe { sim.query_stream(A) } == Ok(false))
        .count();
    assert_eq!(polls, 3);
    Ok(())
}

#[test]
fn contents_match_a_plain_array_in_stream_order() -> Outcome {
    const LEN: u64 = 1024;
    let sim = Sim::builder().page_size(64).build()?;
    let base = sim.reserve(LEN)?;
    for page in 0..LEN / 64 {
        unsafe { sim.map(base + page * 64, sim.create(64)?)? };
    }
    let streams = [A, sim.create_stream(0)?];
    let mut model = vec![Sim::JUNK; LEN as usize];
    let mut rng = fastrand::Rng::with_seed(1);
    let source: Vec<u8> = (0..LEN).map(|_| rng.u8(..)).collect();
    let mut last = event_on(&sim, A)?;
    for _ in 0..200 {
        let before = model.clone();
        let mut out = vec![0; LEN as usize];
        for _ in 0..5 {
            let (stream, size) = (streams[rng.usize(..2)], rng.u64(0..200));
            let (to, from) = (rng.u64(..LEN - size), rng.u64(..LEN - size));
            let (target, origin) = (
                to as usize..(to + size) as usize,
                from as usize..(from + size) as usize,
            );
            unsafe {
                sim.wait_event(stream, last)?;
                if rng.bool() && to.abs_diff(from) >= size {
                    sim.copy(stream, base + to, base + from, size)?;
                    model.copy_within(origin, target.start);
                } else if rng.bool() {
                    sim.upload(stream, base + to, source[origin.clone()].as_ptr(), size)?;
                    model[target].copy_from_slice(&source[origin]);
                } else {
                    sim.fill(stream, base + to, from as u8, size)?;
                    model[target].fill(from as u8);
                }
            }
            last = event_on(&sim, stream)?;
        }
        assert_eq!(sim.peek(base, LEN as usize).unwrap(), before);
        unsafe {
            sim.wait_event(A, last)?;
            sim.download(A, out.as_mut_ptr(), base, LEN)?;
            sim.sync_stream(A)?;
        }
        assert_eq!(out, model);
    }
    sim.assert_no_violations();
    Ok(())
}

#[test]
fn a_huge_fill_costs_no_memory() -> Outcome {
    let sim = Sim::new();
    let region = sim.acquire((1 << 50).into())?;
    unsafe { sim.fill(A, region.address + 1, 7, region.size - 1)? };
    sim.finish_all();
    assert_eq!(sim.peek(region.address, 2).unwrap(), [Sim::JUNK, 7]);
    assert_eq!(sim.peek(region.address + region.size - 1, 2), None);
    Ok(())
}

#[test]
fn captured_work_runs_at_each_launch_and_is_checked_then() -> Outcome {
    unsafe extern "C" fn count(data: *mut std::ffi::c_void) {
        unsafe { &*data.cast::<AtomicU32>() }.fetch_add(1, Ordering::Relaxed);
    }
    let runs = AtomicU32::new(0);
    let sim = Sim::new();
    let (b, forked, region) = (
        sim.create_stream(0)?,
        sim.create_stream(0)?,
        sim.acquire(8.into())?,
    );
    unsafe {
        sim.begin_capture(b)?;
        sim.work(b, region.address, 8);
        sim.wait_event(forked, event_on(&sim, b)?)?;
        assert_eq!(sim.stream_status(forked)?, StreamStatus::Capturing);
        sim.enqueue(forked, count, runs.as_ptr().cast())?;
        let graph = sim.end_capture(b)?;
        assert_eq!(sim.pending(), 0);
        sim.launch(graph, A)?;
        sim.launch(graph, A)?;
        sim.finish_all();
        assert_eq!(runs.load(Ordering::Relaxed), 2);
        sim.release(region)?;
        assert!(sim.launch(graph, A).is_err());
    }
    assert_eq!(broken(&sim), [Rule::Unbacked]);
    Ok(())
}

#[test]
fn a_barred_call_spoils_the_capture() -> Outcome {
    let sim = Sim::new();
    let (b, outside) = (sim.create_stream(0)?, event_on(&sim, A)?);
    let barred: [&dyn Fn() -> Outcome; 5] = [
        &|| unsafe { sim.query_stream(b).map(drop) },
        &|| unsafe { sim.sync_stream(b) },
        &|| sim.sync_device(),
        &|| unsafe { sim.wait_event(b, outside) },
        &|| unsafe { sim.sync_event(event_on(&sim, b)?) },
    ];
    for call in barred {
        unsafe { sim.begin_capture(b)? };
        assert!(call().is_err() && unsafe { sim.end_capture(b) }.is_err());
        assert_eq!(broken(&sim), [Rule::IllegalInCapture]);
    }
    unsafe {
        sim.begin_capture(b)?;
        sim.inject(Fault::nth(0));
        assert!(sim.end_capture(b).is_err());
        assert_ne!(sim.stream_status(b)?, StreamStatus::Capturing);
    }
    Ok(())
}

#[test]
fn faults_strike_the_chosen_calls_and_change_nothing() -> Outcome {
    let sim = Sim::new();
    let four = || [(); 4].map(|()| sim.reserve(PAGE).is_ok() & sim.create(PAGE).is_ok());
    sim.inject(Fault::nth(2));
    assert_eq!(four(), [true, false, true, true]);
    assert!(sim.clear_faults() && !sim.clear_faults());
    sim.inject(Fault::nth(2).of(Call::Create).from_then_on());
    assert_eq!(four(), [true, true, false, false]);
    assert_eq!(
        (sim.calls(Call::Create), sim.total_calls(), sim.held_bytes()),
        (8, 16, 6 * PAGE)
    );
    sim.inject(Fault::nth(0).with_error(Error::ZeroSize));
    assert_eq!(sim.reserve(PAGE), Err(Error::ZeroSize));

    let address = sim.acquire(1.into())?.address;
    unsafe { sim.fill(A, address, 1, 1)? };
    sim.inject(Fault::nth(0).ruin());
    assert!(sim.sync_device().is_err() && sim.clear_faults());
    assert!(
        matches!(sim.clone().reserve(PAGE), Err(Error::Backend(e)) if e.kind == BackendErrorKind::Ruined)
    );
    sim.finish_all();
    assert_eq!(sim.peek(address, 1).unwrap(), [Sim::JUNK]);
    Ok(())
}

#[test]
#[should_panic(expected = "leaked")]
fn a_leak_is_not_clean() {
    let sim = Sim::new();
    std::thread::scope(|scope| {
        scope
            .spawn(|| sim.create_stream(0))
            .join()
            .unwrap()
            .unwrap()
    });
    sim.assert_clean();
}

#[test]
fn an_injected_error_that_reports_ruin_stops_queued_work() -> Outcome {
    let sim = Sim::new();
    let (region, mut out) = (sim.acquire(1.into())?, [7]);
    unsafe { sim.download(A, out.as_mut_ptr(), region.address, 1)? };
    let ruin = stowmem_core::BackendError::new(BackendErrorKind::Ruined, "sync", 0, "a test");
    sim.inject(Fault::nth(0).with_error(ruin.into()));
    assert!(sim.sync_device().unwrap_err().is_ruin());
    sim.finish_all();
    assert_eq!(out, [7]);
    Ok(())
}
