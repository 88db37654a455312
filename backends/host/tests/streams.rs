//! Host streams really run on other threads, in order.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each test waits for its work before its memory goes"
)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use stowmem_core::backend::{EventKind, HostAccess, RawEvent, RawStream, StreamStatus, Streams};
use stowmem_core::{Backend, Error, MIB};
use stowmem_host::Host;

type Outcome = Result<(), Error>;
const A: RawStream = RawStream::DEFAULT;

fn run<F: FnOnce() + Send + 'static>(streams: &dyn Streams, stream: RawStream, task: F) {
    unsafe extern "C" fn call<F: FnOnce()>(data: *mut c_void) {
        let task = unsafe { Box::from_raw(data.cast::<F>()) };
        task();
    }
    unsafe { streams.enqueue(stream, call::<F>, Box::into_raw(Box::new(task)).cast()) }.unwrap();
}

/// Holds the stream up until the result is dropped.
fn stall(streams: &dyn Streams, stream: RawStream) -> Sender<()> {
    let (gate, opened) = channel();
    run(streams, stream, move || _ = opened.recv());
    gate
}

fn mark(streams: &dyn Streams, stream: RawStream, kind: EventKind) -> RawEvent {
    let event = streams.create_event(kind).unwrap();
    unsafe { streams.record_event(event, stream) }.unwrap();
    event
}

#[test]
fn a_wait_holds_although_its_event_and_stream_are_gone() -> Outcome {
    let host = Host::new();
    let (streams, copies) = (host.streams().unwrap(), host.copies().unwrap());
    let (b, base) = (
        streams.create_stream(0)?,
        host.acquire((2 * MIB).into())?.address,
    );
    let gate = stall(streams, b);
    let mut out = vec![0; MIB as usize];
    unsafe {
        copies.fill(b, base, 7, MIB)?;
        copies.upload(b, base, b"hi".as_ptr(), 2)?;
        let event = mark(streams, b, EventKind::Ordering);
        streams.wait_event(A, event)?;
        assert!(!streams.query_event(event)?);
        streams.destroy_event(event)?;
        streams.destroy_stream(b)?;
        assert!(streams.query_event(event).is_err() && streams.stream_status(b).is_err());
        copies.copy(A, base + MIB, base, MIB)?;
        copies.download(A, out.as_mut_ptr(), base + MIB, MIB)?;
        assert!(!streams.query_stream(A)?);
        assert_eq!(host.pointer(base).read(), 0);
        drop(gate);
        streams.sync_stream(A)?;
    }
    assert!(out.starts_with(b"hi") && out[2..].iter().all(|&byte| byte == 7));
    Ok(())
}

#[test]
fn events_and_small_copies_on_an_idle_stream_end_at_once() -> Outcome {
    let host = Host::new();
    let (streams, address) = (host.streams().unwrap(), host.acquire(8.into())?.address);
    // More streams than a process can have threads with stacks.
    for round in 0..40_000 {
        let stream = streams.create_stream(0)?;
        unsafe {
            host.copies()
                .unwrap()
                .fill(stream, address, round as u8, 8)?;
            assert!(streams.query_event(mark(streams, stream, EventKind::Timing))?);
            assert_eq!(host.pointer(address).read(), round as u8);
        }
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_worker_sleeps_and_ends_with_its_stream() -> Outcome {
    let host = Host::new();
    let streams = host.streams().unwrap();
    let (b, (tell, told)) = (streams.create_stream(0)?, channel());
    run(streams, b, move || {
        _ = tell.send(std::fs::canonicalize("/proc/thread-self/status"))
    });
    let status = told.recv().unwrap().unwrap();
    let eventually = |holds: &dyn Fn() -> bool| {
        (0..60_000).any(|_| {
            thread::sleep(std::time::Duration::from_millis(1));
            holds()
        })
    };
    assert!(eventually(&|| std::fs::read_to_string(&status)
        .unwrap()
        .contains("S (sleeping)")));
    unsafe { streams.destroy_stream(b)? };
    assert!(eventually(&|| !status.exists()));
    Ok(())
}

#[test]
fn timing_events_span_the_work_between_them() -> Outcome {
    let host = Host::new();
    let streams = host.streams().unwrap();
    let nap = std::time::Duration::from_millis(5);
    let start = mark(streams, A, EventKind::Timing);
    let gate = stall(streams, A);
    run(streams, A, move || thread::sleep(nap));
    let end = mark(streams, A, EventKind::Timing);
    unsafe {
        assert!(streams.elapsed(start, end).is_err());
        drop(gate);
        streams.sync_event(end)?;
        assert!(streams.elapsed(start, end)? >= nap);
        assert!(
            streams
                .elapsed(start, mark(streams, A, EventKind::Blocking))
                .is_err()
        );
    }
    Ok(())
}

#[test]
fn device_waits_and_drops_cover_destroyed_streams() -> Outcome {
    for by_drop in [false, true] {
        let host = Host::new();
        let streams = host.streams().unwrap();
        let (b, (tell, told)) = (streams.create_stream(0)?, channel());
        run(streams, b, move || {
            thread::sleep(std::time::Duration::from_millis(20));
            _ = tell.send(thread::current().id());
        });
        unsafe { streams.destroy_stream(b)? };
        if by_drop {
            drop(host)
        } else {
            streams.sync_device()?
        }
        assert_ne!(told.try_recv().unwrap(), thread::current().id());
    }
    Ok(())
}

#[test]
fn a_task_that_waits_for_or_drops_its_device_does_not_hang() -> Outcome {
    let host = Host::new();
    let (last, (tell, told)) = (host.clone(), channel());
    let address = host.acquire(MIB.into())?.address;
    let streams = host.streams().unwrap();
    let gate = stall(streams, A);
    let tell_refusal = tell.clone();
    run(streams, A, move || {
        _ = tell_refusal.send(last.streams().unwrap().sync_device().is_err())
    });
    unsafe { host.copies().unwrap().fill(A, address, 1, MIB)? };
    run(streams, A, move || _ = tell.send(true));
    drop((host, gate));
    assert_eq!(told.iter().collect::<Vec<_>>(), [true, true]);
    Ok(())
}

#[test]
fn many_threads_hand_work_between_streams_in_order() {
    let host = Host::new();
    let relay = || -> Outcome {
        let (streams, copies) = (host.streams().unwrap(), host.copies().unwrap());
        let (b, cell) = (streams.create_stream(0)?, host.acquire(1.into())?.address);
        let event = streams.create_event(EventKind::Ordering)?;
        for round in 0..300_u32 {
            let mut seen = 0;
            run(streams, b, thread::yield_now);
            unsafe {
                copies.fill(b, cell, round as u8, 1)?;
                streams.record_event(event, b)?;
                streams.wait_event(A, event)?;
                copies.download(A, &raw mut seen, cell, 1)?;
                streams.sync_stream(A)?;
            }
            assert_eq!(seen, round as u8);
        }
        Ok(())
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| relay().unwrap()))));
}

#[test]
fn captured_work_runs_only_at_each_launch() -> Outcome {
    static RUNS: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn count(_: *mut c_void) {
        RUNS.fetch_add(1, Ordering::Relaxed);
    }
    let host = Host::new();
    let (streams, graphs) = (host.streams().unwrap(), host.graphs().unwrap());
    let (b, forked, cell) = (
        streams.create_stream(0)?,
        streams.create_stream(0)?,
        host.acquire(1.into())?.address,
    );
    let outside = mark(streams, A, EventKind::Ordering);
    unsafe {
        graphs.begin_capture(b)?;
        host.copies().unwrap().fill(b, cell, 5, 1)?;
        let inside = mark(streams, b, EventKind::Ordering);
        streams.wait_event(forked, inside)?;
        assert_eq!(streams.stream_status(forked)?, StreamStatus::Capturing);
        streams.enqueue(forked, count, std::ptr::null_mut())?;
        let barred = [
            streams.sync_stream(b),
            streams.sync_device(),
            streams.sync_event(inside),
            streams.wait_event(b, outside),
            graphs.begin_capture(b),
            graphs.begin_capture(A),
        ];
        assert!(barred.iter().all(Result::is_err));
        let graph = graphs.end_capture(b)?;
        streams.sync_stream(forked)?;
        assert_eq!(
            (host.pointer(cell).read(), RUNS.load(Ordering::Relaxed)),
            (0, 0)
        );

        let gate = stall(streams, A);
        graphs.launch(graph, A)?;
        graphs.launch(graph, A)?;
        graphs.destroy_graph(graph)?;
        assert!(graphs.launch(graph, A).is_err());
        drop(gate);
        streams.sync_device()?;
        assert_eq!(
            (host.pointer(cell).read(), RUNS.load(Ordering::Relaxed)),
            (5, 2)
        );
    }
    Ok(())
}
