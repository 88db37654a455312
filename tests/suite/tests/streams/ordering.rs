//! Events, waits between streams, and host tasks.

use crate::{ends, on_sim, streams_of};
use std::sync::mpsc::channel;
use std::time::Duration;
use stowmem::host::Host;
use stowmem::sim::{Call, Fault, Sim};
use stowmem::{Device, Error, EventKind, MIB};

#[test]
fn events_and_waits_order_streams_without_blocking() {
    for kind in [EventKind::Ordering, EventKind::Timing, EventKind::Blocking] {
        on_sim(4 * MIB, |sim, device, a, b| {
            let (event, buffer) = (device.new_event(kind).unwrap(), a.alloc(MIB).unwrap());
            assert_eq!((event.is_finished(), a.is_idle()), (Ok(true), Ok(true)));
            sim.work(a.raw(), buffer.address(), MIB);
            event.record(&a).unwrap();
            b.wait_event(&event).unwrap();
            sim.work(b.raw(), buffer.address(), MIB);
            a.wait_stream(&b).unwrap();
            sim.work(a.raw(), buffer.address(), MIB);
            assert_eq!((event.is_finished(), sim.host_waits()), (Ok(false), 0));
            event.synchronize().unwrap();
            assert_eq!((event.is_finished(), a.is_idle()), (Ok(true), Ok(false)));
        });
    }
}

#[test]
fn timing_events_span_the_work_between_them() {
    let device = Device::new(Host::new()).unwrap();
    let [start, end] = [(); 2].map(|()| device.new_event(EventKind::Timing).unwrap());
    let (stream, nap) = (device.default_stream(), Duration::from_millis(5));
    assert!(end.elapsed_since(&start).is_err(), "never recorded");
    start.record(stream).unwrap();
    stream.run(move || std::thread::sleep(nap)).unwrap();
    end.record(stream).unwrap();
    assert!(end.elapsed_since(&start).unwrap() >= nap);
    let untimed = device.new_event(EventKind::Ordering).unwrap();
    assert!(matches!(
        untimed.elapsed_since(&start),
        Err(Error::InvalidArgument(_))
    ));
    let other = Device::new(Host::new()).unwrap();
    assert_eq!(
        start.record(other.default_stream()),
        Err(Error::ForeignHandle)
    );
}

#[test]
fn a_task_that_panics_is_reported_once_and_its_stream_goes_on() {
    on_sim(MIB, |_, device, a, b| {
        let (sender, ran) = channel();
        a.run(|| panic!("a task's own panic")).unwrap();
        a.run(move || sender.send(()).unwrap()).unwrap();
        assert_eq!(b.synchronize(), Ok(()));
        assert_eq!(a.synchronize(), Err(Error::TaskPanicked));
        assert_eq!((ran.try_recv(), a.synchronize()), (Ok(()), Ok(())));

        b.run(|| panic!("on a stream that is then dropped"))
            .unwrap();
        drop(b);
        assert_eq!(device.synchronize(), Err(Error::TaskPanicked));
        assert_eq!(device.synchronize(), Ok(()));
    });
}

#[test]
fn a_task_that_was_not_queued_is_dropped_and_one_with_no_streams_runs_at_once() {
    on_sim(MIB, |sim, _, a, _| {
        let (sender, ran) = channel();
        sim.inject(Fault::nth(0).of(Call::Enqueue));
        assert!(a.run(move || sender.send(()).unwrap()).is_err());
        assert!(ran.recv().is_err());
    });
    let device = Device::new(Sim::builder().streams(false).build().unwrap()).unwrap();
    let (sender, ran) = channel();
    (device
        .default_stream()
        .run(move || sender.send(()).unwrap()))
    .unwrap();
    assert_eq!(ran.try_recv(), Ok(()));
}

#[test]
fn a_task_may_not_wait_for_its_device() {
    let device = Device::new(Host::new()).unwrap();
    let [a, b] = streams_of(&device);
    let (sender, outcome) = channel();
    let inside = b.clone();
    a.run(move || sender.send(inside.synchronize()).unwrap())
        .unwrap();
    assert!(matches!(outcome.recv(), Ok(Err(Error::InvalidArgument(_)))));
    a.synchronize().unwrap();
}

#[test]
fn a_task_uses_pinned_memory_that_was_dropped_before_it_ran() {
    on_sim(4 * MIB, |sim, device, a, b| {
        let host = device.host_memory().unwrap();
        let [mut from, mut to] = [(); 2].map(|()| host.default_stream().alloc(4).unwrap());
        let mut buffer = a.alloc(4).unwrap();
        a.fill(&mut buffer, 20).unwrap();
        a.copy(&mut from, &buffer).unwrap();
        let double = |[from]: [&[u8]; 1], [to]: [&mut [u8]; 1]| to.fill(from[0] * 2);
        b.run_with([(&from).into()], [(&mut to).into()], double)
            .unwrap();
        a.copy(&mut buffer, &to).unwrap();
        drop((from, to));
        let mut next = host.default_stream().alloc(4).unwrap();
        next.as_mut_slice::<u8>().unwrap().fill(1);
        assert_eq!(sim.host_waits(), 0);
        assert_eq!(ends(&a, &buffer), [40; 2]);
        let on_device = a.run_with([(&buffer).into()], [], |_: [&[u8]; 1], []| ());
        assert!(matches!(on_device, Err(Error::Unsupported(_))));
    });
}

#[test]
fn a_copy_between_host_devices_returns_while_its_source_is_stalled() {
    let [a, b] = [(); 2].map(|()| Device::new(Host::new()).unwrap().new_stream().unwrap());
    let (mut from, mut to) = (a.alloc(MIB).unwrap(), b.alloc(MIB).unwrap());
    let (open, gate) = channel();
    a.run(move || gate.recv_timeout(Duration::from_secs(30)).unwrap())
        .unwrap();
    a.fill(&mut from, 9).unwrap();
    b.copy(&mut to, &from).unwrap();
    drop(from);
    assert_eq!(b.is_idle(), Ok(false));
    open.send(()).unwrap();
    assert_eq!(ends(&b, &to), [9; 2]);
}
