//! What the CUDA backend promises beyond the contract, on the stand-in driver.

#![cfg(target_os = "linux")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every block is a call into the stand-in, which checks its arguments"
)]

use cudarc::driver::sys::{self as cu, CUstreamCaptureMode};
use std::cell::Cell;
use std::ptr::null_mut;
use stowmem_core::backend::{Copies, EventKind, Graphs, Pages, RawStream, StreamStatus, Streams};
use stowmem_core::{Backend, BackendErrorKind, Error, GIB, MIB, Request};
use stowmem_cuda::{Cuda, Source};
use stowmem_standin::{Fault, Feature, Live, Rule, run};

const PAGE: u64 = 2 * MIB;
const SOURCES: [Source; 3] = [Source::Virtual, Source::Plain, Source::Async];

#[track_caller]
fn kind<T: std::fmt::Debug>(result: Result<T, Error>) -> BackendErrorKind {
    match result {
        Err(Error::Backend(error)) => error.kind,
        other => panic!("not a backend error: {other:?}"),
    }
}

/// A page of the device's own kind of memory, which is never freed.
fn page_of(cuda: &Cuda) -> u64 {
    let Some(pages) = cuda.pages() else {
        return cuda.acquire(PAGE.into()).unwrap().address;
    };
    let address = pages.reserve(PAGE).unwrap();
    unsafe { pages.map(address, pages.create(PAGE).unwrap()) }.unwrap();
    address
}

fn first_byte(cuda: &Cuda, address: u64) -> u8 {
    let mut byte = 0;
    unsafe { cuda.download(RawStream::DEFAULT, &mut byte, address, 1) }.unwrap();
    cuda.sync_device().unwrap();
    byte
}

fn current_context() -> cu::CUcontext {
    let mut context = null_mut();
    unsafe { cu::cuCtxGetCurrent(&mut context) }
        .result()
        .unwrap();
    context
}

#[test]
fn a_missing_driver_or_device_is_unavailable() {
    if !unsafe { cu::is_culib_present() } {
        assert_eq!(kind(Cuda::open(0)), BackendErrorKind::Unavailable);
        assert!(
            Cuda::device_count()
                .unwrap_err()
                .to_string()
                .contains("no NVIDIA driver")
        );
    }
    run(|standin| {
        assert_eq!(Cuda::device_count(), Ok(2));
        assert_eq!(Cuda::open(1).unwrap().name(), stowmem_standin::DEVICE_NAME);
        for builder in [
            Cuda::builder(2),
            Cuda::builder(usize::MAX),
            Cuda::builder(0).peer(2),
        ] {
            assert_eq!(kind(builder.open()), BackendErrorKind::Unavailable);
        }
        // No device, no MPS server, no room in it, and a fabric that is still starting.
        for code in [100, 805, 808, 919] {
            standin.inject(Fault::on("cuInit").code(code));
            assert_eq!(kind(Cuda::open(0)), BackendErrorKind::Unavailable);
        }
        assert_eq!(standin.live(), Live::default());
    });
}

#[test]
fn a_missing_feature_is_refused_only_when_asked_for() {
    run(|standin| {
        for (feature, builder) in [
            (
                Feature::PeerAccess,
                Cuda::builder(0).source(Source::Async).peer(1),
            ),
            (
                Feature::VirtualMemory,
                Cuda::builder(0).source(Source::Virtual),
            ),
            (Feature::MemoryPools, Cuda::builder(0).source(Source::Async)),
        ] {
            builder.clone().open().unwrap();
            standin.withhold(feature);
            assert!(matches!(builder.open(), Err(Error::Unsupported(_))));
        }
        assert_eq!(standin.live(), Live::default());
        let cuda = Cuda::open(0).unwrap();
        assert!(cuda.source() == Source::Plain && cuda.pages().is_none());
        assert!(matches!(cuda.create(PAGE), Err(Error::Unsupported(_))));
    });
}

#[test]
fn the_callers_context_is_left_as_it_was() {
    run(|standin| {
        let cuda = Cuda::open(0).unwrap();
        let exercise = || {
            let before = current_context();
            let region = cuda.acquire(MIB.into()).unwrap();
            assert_eq!((standin.held_bytes(0), standin.held_bytes(1)), (MIB, 0));
            standin.inject(Fault::on("cuMemFree"));
            unsafe { cuda.release(region) }.unwrap_err();
            unsafe { cuda.release(region) }.unwrap();
            assert_eq!(current_context(), before);
        };
        exercise();
        for ordinal in [1, 0] {
            let _theirs = cudarc::driver::CudaContext::new(ordinal).unwrap();
            assert!(!current_context().is_null());
            exercise();
        }
    });
}

#[test]
fn somebody_elses_strict_capture_survives_our_calls() {
    run(|standin| unsafe {
        let _theirs = cudarc::driver::CudaContext::new(0).unwrap();
        for source in SOURCES {
            let cuda = Cuda::builder(0).source(source).open().unwrap();
            let [captured, other] = [(); 2].map(|()| cuda.create_stream(0).unwrap());
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            cu::cuStreamBeginCapture_v2(captured.0 as _, mode)
                .result()
                .unwrap();
            page_of(&cuda);
            for backend in [&cuda, cuda.host_memory().unwrap()] {
                backend
                    .release(backend.acquire(MIB.into()).unwrap())
                    .unwrap();
            }
            let event = cuda.create_event(EventKind::Ordering).unwrap();
            cuda.record_event(event, other).unwrap();
            cuda.query_event(event).unwrap();
            cuda.sync_stream(other).unwrap();
            assert_eq!(cuda.stream_status(captured), Ok(StreamStatus::Capturing));
            cuda.end_capture(captured).unwrap();

            // The thread is strict again.
            cu::cuStreamBeginCapture_v2(captured.0 as _, mode)
                .result()
                .unwrap();
            cu::cuMemAlloc_v2(&mut 0, 1).result().unwrap_err();
            assert_eq!(
                standin.take_violation().unwrap().rule,
                Rule::BarredInCapture
            );
            assert_eq!(cuda.stream_status(captured), Ok(StreamStatus::Capturing));
            cuda.end_capture(captured).unwrap_err();
            assert_ne!(cuda.stream_status(captured), Ok(StreamStatus::Capturing));
        }
    });
}

#[test]
fn status_is_two_calls_and_knows_the_built_in_streams() {
    run(|standin| {
        let cuda = Cuda::open(0).unwrap();
        let status = |handle| unsafe { cuda.stream_status(RawStream(handle)) }.unwrap();
        let stream = cuda.create_stream(0).unwrap();
        let counts = || {
            ["cuStreamIsCapturing", "cuStreamGetId", "cuCtxGetCurrent"].map(|it| standin.calls(it))
        };
        let [.., bindings] = counts();
        assert_eq!([status(0), status(1)], [StreamStatus::Running(0); 2]);
        assert_ne!(status(stream.0), StreamStatus::Running(0));
        assert_eq!(counts(), [1, 1, bindings]);

        let elsewhere = std::thread::scope(|scope| scope.spawn(|| status(2)).join().unwrap());
        assert_eq!(status(2), status(2));
        assert!(![elsewhere, status(0), status(stream.0)].contains(&status(2)));
    });
}

#[test]
fn a_capture_on_a_blocking_stream_survives_calls_on_the_default_one() {
    run(|_| unsafe {
        let _theirs = cudarc::driver::CudaContext::new(0).unwrap();
        let (cuda, mut blocking) = (Cuda::open(0).unwrap(), null_mut());
        cu::cuStreamCreate(&mut blocking, 0).result().unwrap();
        let (captured, page) = (RawStream(blocking as u64), page_of(&cuda));
        let event = cuda.create_event(EventKind::Ordering).unwrap();
        let calls = |stream| {
            [
                cuda.record_event(event, stream),
                cuda.wait_event(stream, event),
                cuda.fill(stream, page, 1, 1),
                cuda.copy(stream, page + 1, page, 1),
                cuda.query_stream(stream).map(drop),
                cuda.sync_stream(stream),
                cuda.sync_device(),
            ]
        };
        for legacy in [RawStream(0), RawStream(1)] {
            cuda.begin_capture(captured).unwrap();
            assert_eq!(calls(legacy), [Err(Error::Capturing); 7]);
            cuda.end_capture(captured).unwrap();
            assert_eq!(calls(legacy), [Ok(()); 7]);
        }
    });
}

#[test]
fn a_heap_that_is_refused_addresses_asks_for_fewer() {
    run(|standin| {
        let device = stowmem::Device::new(Cuda::open(0).unwrap()).unwrap();
        standin.inject(Fault::on("cuMemAddressReserve").code(2));
        device.default_stream().alloc(4 * PAGE).unwrap();
        assert_eq!(standin.clear_faults(), 1);
    });
}

#[test]
fn copies_cross_devices_and_only_peers_share_memory() {
    run(|standin| unsafe {
        for source in SOURCES {
            let open = |ordinal| Cuda::builder(ordinal).source(source);
            let (near, far) = (open(0).open().unwrap(), open(1).open().unwrap());
            let (here, there) = (page_of(&near), page_of(&far));
            far.fill(RawStream::DEFAULT, there, 9, PAGE).unwrap();
            far.sync_device().unwrap();
            near.copy(RawStream::DEFAULT, here, there, PAGE).unwrap();
            assert_eq!(first_byte(&near, here), 9);
            near.fill(RawStream::DEFAULT, there, 1, 1).unwrap_err();
            assert_eq!(standin.take_violation().unwrap().rule, Rule::Inaccessible);

            let shared = [(); 2].map(|()| open(1).peer(0).peer(1).open().unwrap());
            let there = page_of(&shared[1]);
            near.fill(RawStream::DEFAULT, there, 5, 1).unwrap();
            near.sync_device().unwrap();
            assert_eq!(first_byte(&far, there), 5);

            // A peer that comes late reaches what is there already.
            near.add_peer(1).unwrap();
            far.fill(RawStream::DEFAULT, here, 6, 1).unwrap();
            far.sync_device().unwrap();
            assert_eq!(first_byte(&near, here), 6);
        }
    });
}

#[test]
fn shortages_carry_their_figures() {
    run(|standin| {
        standin.set_capacity(0, 4 * PAGE);
        standin.set_pinned_limit(MIB);
        let cuda = Cuda::open(0).unwrap();
        page_of(&cuda);
        let full = Error::DeviceFull {
            requested_bytes: 4 * PAGE,
            free_bytes: 3 * PAGE,
        };
        assert_eq!(cuda.create(4 * PAGE), Err(full));
        assert_eq!(cuda.acquire((4 * PAGE).into()), Err(full));
        assert!(matches!(cuda.create(GIB), Err(Error::NeverFits { .. })));
        assert!(matches!(
            cuda.create(PAGE + 1),
            Err(Error::InvalidArgument(_))
        ));
        let pinned = cuda.host_memory().unwrap();
        assert!(pinned.acquire(PAGE.into()).unwrap_err().is_shortage());
        // An alignment that the driver meets anyway costs no padding.
        cuda.acquire(Request::new(3 * PAGE).align(PAGE)).unwrap();
    });
}

#[test]
fn a_failure_of_any_driver_call_leaks_nothing() {
    /// Giving back is tried again, since a backend that fails to take something leaves it held.
    fn retry(give_back: impl Fn() -> Result<(), Error>) {
        give_back().or_else(|_| give_back()).unwrap();
    }
    fn exercise(source: Source) -> Result<(), Error> {
        let cuda = Cuda::builder(0).source(source).peer(1).open()?;
        let region = cuda.acquire(Request::new(300).align(4096))?;
        retry(|| unsafe { cuda.release(region) });
        let Some(pages) = cuda.pages() else {
            return Ok(());
        };
        let address = pages.reserve(PAGE)?;
        let result = pages.create(PAGE).and_then(|chunk| unsafe {
            let mapped = pages
                .map(address, chunk)
                .map(|()| retry(|| pages.unmap(address, chunk)));
            retry(|| pages.destroy(chunk));
            mapped
        });
        retry(|| unsafe { pages.unreserve(address, PAGE) });
        result
    }
    run(|standin| {
        for source in SOURCES {
            for spared in 0.. {
                let streams_before = standin.live().streams;
                standin.inject(Fault::any().after(spared));
                let result = exercise(source);
                // A drop has nobody to hand its stream back to.
                let live = standin.live();
                assert!(live.streams == streams_before || result.is_ok());
                assert_eq!(
                    Live { streams: 0, ..live },
                    Live::default(),
                    "{source:?} {result:?}"
                );
                if standin.clear_faults() == 0 {
                    assert!(result.is_ok() && spared > 10);
                    break;
                }
            }
        }
    });
}

/// Calls that take several of the driver's must undo the first when a later one fails,
/// and the driver may refuse that too.
#[test]
fn a_call_that_could_not_be_undone_leaves_nothing_once_the_driver_recovers() {
    /// Runs its call under the fault, and ends that.
    type Trial<'a> = &'a dyn Fn(&dyn Fn() -> Result<(), Error>) -> Result<(), Error>;
    type Case = fn(&Cuda, Trial);
    fn acquire(backend: &dyn Backend, trial: Trial) {
        // The stand-in's first answer is not aligned so.
        let (request, region) = (Request::new(300).align(256 * MIB), Cell::new(None));
        let call = || backend.acquire(request).map(|it| region.set(Some(it)));
        trial(&call).or_else(|_| call()).unwrap();
        unsafe { backend.release(region.get().unwrap()) }.unwrap();
    }
    fn map(cuda: &Cuda, trial: Trial, tries_again: bool) {
        let (address, chunk) = (cuda.reserve(PAGE).unwrap(), cuda.create(PAGE).unwrap());
        let call = || unsafe { cuda.map(address, chunk) };
        let failed = trial(&call).is_err();
        if failed && tries_again {
            call().unwrap();
        }
        if !failed || tries_again {
            unsafe { cuda.unmap(address, chunk) }.unwrap();
        }
        unsafe { cuda.unreserve(address, PAGE) }.unwrap();
        unsafe { cuda.destroy(chunk) }.unwrap();
    }
    fn capture(cuda: &Cuda, trial: Trial) {
        let (stream, graph) = (cuda.create_stream(0).unwrap(), Cell::new(None));
        unsafe { cuda.begin_capture(stream) }.unwrap();
        let call = || unsafe { cuda.end_capture(stream) }.map(|it| graph.set(Some(it)));
        let is_capturing = || unsafe { cuda.stream_status(stream) } == Ok(StreamStatus::Capturing);
        if trial(&call).is_err() && is_capturing() {
            call().unwrap();
        }
        if let Some(graph) = graph.get() {
            unsafe { cuda.destroy_graph(graph) }.unwrap();
        }
        unsafe { cuda.destroy_stream(stream) }.unwrap();
    }
    let cases: [(Source, Case); 6] = [
        (Source::Virtual, |cuda, trial| map(cuda, trial, true)),
        (Source::Virtual, |cuda, trial| map(cuda, trial, false)),
        (Source::Plain, |cuda, trial| acquire(cuda, trial)),
        (Source::Async, |cuda, trial| acquire(cuda, trial)),
        (Source::Plain, |cuda, trial| {
            acquire(cuda.host_memory().unwrap(), trial);
        }),
        (Source::Plain, capture),
    ];
    run(|standin| {
        for (index, (source, case)) in cases.into_iter().enumerate() {
            let calls = (0..).find(|&spared| {
                let cuda = Cuda::builder(0).source(source).open().unwrap();
                let strikes = Cell::new(0);
                case(&cuda, &|call| {
                    standin.inject(Fault::any().after(spared).lasting());
                    let outcome = call();
                    strikes.set(standin.clear_faults());
                    outcome
                });
                drop(cuda);
                assert_eq!(standin.live(), Live::default(), "case {index}, {spared}");
                strikes.get() == 0
            });
            assert!(calls > Some(1), "case {index} had nothing to undo");
        }
    });
}

#[test]
fn a_chunk_stays_held_while_a_failed_mapping_keeps_its_memory() {
    run(|standin| unsafe {
        let cuda = Cuda::open(0).unwrap();
        let (address, chunk) = (cuda.reserve(PAGE).unwrap(), cuda.create(PAGE).unwrap());
        standin.inject(Fault::on("cuMemSetAccess"));
        standin.inject(Fault::on("cuMemUnmap").lasting());
        cuda.map(address, chunk).unwrap_err();
        for refusal in [
            cuda.map(address, chunk),
            cuda.destroy(chunk),
            cuda.unreserve(address, PAGE),
        ] {
            assert!(refusal.unwrap_err().to_string().starts_with("cuMemUnmap"));
        }
        standin.clear_faults();
        cuda.destroy(chunk).unwrap();
        assert_eq!(standin.held_bytes(0), 0);
    });
}

#[test]
fn an_unknown_result_code_is_only_a_number() {
    run(|standin| {
        let cuda = Cuda::open(0).unwrap();
        standin.inject(Fault::on("cuMemAlloc").code(123_456));
        let message = cuda.acquire(1.into()).unwrap_err().to_string();
        assert!(message.starts_with("cuMemAlloc failed") && message.contains("123456"));
        cuda.acquire(1.into()).unwrap();
    });
}

#[test]
fn a_ruined_context_is_reported_as_such_and_drops_quietly() {
    run(|standin| {
        let cuda = Cuda::builder(0).source(Source::Async).open().unwrap();
        let stream = cuda.create_stream(0).unwrap();
        let _stall = standin.stall(stream.0);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| unsafe { cuda.sync_stream(stream) });
            standin.ruin(0);
            assert_eq!(kind(waiter.join().unwrap()), BackendErrorKind::Ruined);
        });
        assert_eq!(kind(cuda.acquire(1.into())), BackendErrorKind::Ruined);
        assert_eq!(
            kind(unsafe { cuda.stream_status(stream) }),
            BackendErrorKind::Ruined
        );
        drop(cuda);
        assert_eq!(standin.live().contexts, 0);
        Cuda::open(1).unwrap().acquire(1.into()).unwrap();
    });
}
