//! The adapter on the real CUDA backend, with the stand-in as its driver.
#![cfg(target_os = "linux")]

use crate::{ends, streams_of};
use stowmem::core::backend::Streams;
use stowmem::cuda::{Cuda, Source};
use stowmem::{Device, EventKind, MIB, ScratchStack};
use stowmem_standin::{Live, run};

#[test]
fn copies_between_devices_and_through_a_task_never_block_the_host() {
    run(|standin| {
        let devices = [0, 1].map(|ordinal| Device::new(Cuda::open(ordinal).unwrap()).unwrap());
        let [a, b] = devices.each_ref().map(|it| it.new_stream().unwrap());
        let (mut from, mut to) = (a.alloc(MIB).unwrap(), b.alloc(MIB).unwrap());
        let mut pinned = devices[1]
            .host_memory()
            .unwrap()
            .default_stream()
            .alloc(MIB)
            .unwrap();
        let done = devices[1].new_event(EventKind::Blocking).unwrap();
        let stall = standin.stall(a.raw().0);
        a.fill(&mut from, 7).unwrap();
        b.copy(&mut to, &from).unwrap();
        b.copy(&mut pinned, &to).unwrap();
        let add = |[]: [&[u8]; 0], [bytes]: [&mut [u8]; 1]| bytes[0] += 1;
        b.run_with([], [(&mut pinned).into()], add).unwrap();
        b.copy(&mut to, &pinned).unwrap();
        done.record(&b).unwrap();
        a.wait_event(&done).unwrap();
        drop((from, pinned));
        assert_eq!(done.is_finished(), Ok(false));
        drop(stall);
        assert_eq!(ends(&b, &to), [8, 7]);
        drop((to, done, a, b, devices));
        assert_eq!(standin.live(), Live::default());
    });
}

#[test]
fn any_thread_allocates_and_frees_after_a_stream_that_was_destroyed() {
    run(|_| {
        for source in [Source::Virtual, Source::Plain, Source::Async] {
            let cuda = Cuda::builder(0).source(source).open().unwrap();
            let device = Device::builder(cuda.clone())
                .limit(4 * MIB)
                .build()
                .unwrap();
            let raw = cuda.create_stream(0).unwrap();
            let theirs = unsafe { device.borrow_stream(raw) }.unwrap();
            let mut buffer = theirs.alloc(4 * MIB).unwrap();
            theirs.fill(&mut buffer, 1).unwrap();
            unsafe { cuda.destroy_stream(raw) }.unwrap();
            let elsewhere = std::thread::spawn(move || {
                drop((buffer, theirs));
                let [a] = streams_of(&device);
                let mut again = a.alloc(4 * MIB).unwrap();
                a.fill(&mut again, 2).unwrap();
                ends(&a, &again)
            });
            assert_eq!(elsewhere.join().unwrap(), [2; 2]);
        }
    });
}

#[test]
fn a_ruined_context_is_reported_and_drops_stay_quiet() {
    run(|standin| {
        let device = Device::new(Cuda::open(0).unwrap()).unwrap();
        let [a, b] = streams_of(&device);
        let (mut buffer, stack) = (
            a.alloc(MIB).unwrap(),
            ScratchStack::new(&device, MIB).unwrap(),
        );
        let (piece, _event) = (
            stack.alloc(&b, MIB).unwrap(),
            device.new_event(EventKind::Timing),
        );
        a.copy(&mut buffer, &piece).unwrap();
        standin.ruin(0);
        let outcomes = [
            a.synchronize(),
            b.fill(&mut buffer, 0),
            a.alloc(64 * MIB).map(drop),
            a.run(|| ()),
        ];
        assert!(
            outcomes
                .iter()
                .all(|it| it.is_err_and(|error| error.is_ruin())),
            "{outcomes:?}"
        );
    });
}
