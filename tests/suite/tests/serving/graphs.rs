use crate::{holds, on_every_backend, simulated};
use std::panic::{AssertUnwindSafe, catch_unwind};
use stowmem::{Budget, Buffer, Device, Error, GIB, Graph, GraphPool, KIB, MIB, Request, Tier};
use stowmem_sim::{Call, Fault, Sim};

/// A graph that fills a temporary of `len` bytes, and copies its start to `output`.
fn capture_fill(pool: &GraphPool, len: u64, byte: u8, output: &mut Buffer) -> Result<Graph, Error> {
    pool.capture(|stream| {
        let mut temporary = stream.alloc(len)?;
        stream.fill(&mut temporary, byte)?;
        let start = temporary.view(..output.len())?;
        stream.copy(output, start)
    })
}

on_every_backend! {
    fn a_replay_leaves_later_buffers_intact(device, limit = 64 * MIB) {
        let stream = device.new_stream().unwrap();
        let mut output = stream.alloc(Request::new(KIB).zeroed()).unwrap();
        let graph = capture_fill(&GraphPool::new(device).unwrap(), 4 * MIB, 1, &mut output).unwrap();
        assert!(holds(&stream, &output, 0), "captured work ran");
        let mut later = stream.alloc(4 * MIB).unwrap();
        stream.fill(&mut later, 2).unwrap();
        graph.on(&stream).writes(&mut output).launch().unwrap();
        drop(graph);
        assert!(holds(&stream, &later, 2) && holds(&stream, &output, 1));
        drop(output);
        stream.alloc(MIB).unwrap();
        stream.synchronize().unwrap();
    }
}

on_every_backend! {
    fn twenty_graphs_cost_their_maximum_and_never_run_together(device, limit = 14 * MIB) {
        let streams = [device.new_stream().unwrap(), device.new_stream().unwrap()];
        let budget = Budget::new("graphs", GIB).unwrap();
        let pool = GraphPool::with_budget(device, &budget).unwrap();
        let capture = |size: u8| {
            let mut output = streams[0].alloc(KIB).unwrap();
            let graph = capture_fill(&pool, u64::from(size) * 512 * KIB, size, &mut output);
            (graph.unwrap(), output, size)
        };
        let mut graphs: Vec<_> = (1..=20).map(capture).collect();
        assert_eq!((pool.held_bytes(), budget.used_bytes()), (10 * MIB, 10 * MIB));
        for (graph, output, size) in &mut graphs {
            graph.on(&streams[usize::from(*size % 2)]).writes(output).launch().unwrap();
        }
        for (_, output, size) in graphs.drain(4..) {
            assert!(holds(&streams[0], &output, size));
        }
        assert_eq!(pool.held_bytes(), 2 * MIB);
    }
}

on_every_backend! {
    fn refused_calls_leave_the_capture_valid(device, limit = 40 * MIB) {
        let stream = device.new_stream().unwrap();
        let mut output = stream.alloc(KIB).unwrap();
        stream.fill(&mut stream.alloc(32 * MIB).unwrap(), 1).unwrap();
        let pool = GraphPool::new(device).unwrap();
        let graph = pool.capture(|inside| {
            assert!(inside.alloc(39 * MIB).unwrap_err().is_out_of_memory());
            let mut temporary = inside.alloc(Request::new(36 * MIB).zeroed())?;
            assert_eq!(inside.synchronize(), Err(Error::Capturing));
            assert_eq!(inside.run(|| ()), Err(Error::Capturing));
            assert_eq!(inside.upload(&mut output, &[1u8; 1024]), Err(Error::Capturing));
            assert_eq!(inside.alloc_spillable(KIB).unwrap_err(), Error::Capturing);
            let spillable = stream.spillable_zeros(KIB)?;
            assert_eq!(spillable.prefetch(inside).wait(), Err(Error::Capturing));
            assert_eq!(pool.capture(|_| Ok(())).err(), Some(Error::Capturing));
            assert!(stream.fill(&mut temporary, 3).is_err());
            assert!(temporary.as_slice::<u8>().is_err());
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    assert_eq!(device.synchronize(), Err(Error::Capturing));
                    assert!(inside.alloc(KIB).is_err());
                    assert!(holds(&stream, &stream.alloc(Request::new(KIB).zeroed()).unwrap(), 0));
                    device.trim(0).unwrap();
                });
            });
            inside.fill(temporary.view_mut(..KIB)?, 5)?;
            inside.copy(&mut output, temporary.view(..KIB)?)
        });
        graph.unwrap().on(&stream).writes(&mut output).launch().unwrap();
        device.synchronize().unwrap();
        assert!(holds(&stream, &output, 5));
    }
}

on_every_backend! {
    fn an_aborted_capture_holds_nothing(device, limit = 64 * MIB) {
        let pool = GraphPool::new(device).unwrap();
        for panics in [false, true] {
            let work = |stream: &stowmem::Stream| {
                let _temporary = stream.alloc(Request::new(8 * MIB).zeroed())?;
                let _lasting = stream.alloc(Request::new(MIB).long_lived().zeroed())?;
                assert!(!panics, "the model is broken");
                Err(Error::ZeroSize)
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| pool.capture(work).unwrap_err()));
            assert_eq!(outcome.ok(), (!panics).then_some(Error::ZeroSize));
            device.trim(0).unwrap();
            assert_eq!((pool.held_bytes(), device.stats().held_bytes), (0, 0));
            device.synchronize().unwrap();
        }
    }
}

#[test]
fn a_launch_pins_what_was_spilled_and_keeps_it_until_it_ends() {
    let sim = Sim::new();
    let device = Device::builder(sim.clone())
        .limit(8 * MIB)
        .spill_to_host(GIB);
    let stream = device.build().unwrap().new_stream().unwrap();
    let weights = stream
        .alloc_spillable(Request::new(4 * MIB).keep_address())
        .unwrap();
    stream
        .fill(&mut weights.pin_mut(&stream).unwrap(), 9)
        .unwrap();
    let (pin, mut output) = (weights.pin(&stream).unwrap(), None);
    let graph = GraphPool::new(&stream.device()).unwrap().capture(|inside| {
        let output = output.insert(inside.alloc(Request::new(KIB).long_lived())?);
        inside.copy(output, pin.view(..KIB)?)
    });
    let (graph, mut output) = (graph.unwrap(), output.unwrap());
    drop(pin);
    for _ in 0..2 {
        drop(stream.alloc(6 * MIB).unwrap());
        assert_eq!(weights.tier(), Some(Tier::Host));
        let other = stream.device().new_stream().unwrap();
        graph
            .on(&other)
            .pins(&weights)
            .writes(&mut output)
            .launch()
            .unwrap();
    }
    assert!(holds(&stream, &output, 9));
    drop((graph, output, weights, stream));
    sim.assert_clean();
}

#[test]
fn a_launch_that_lacks_what_the_graph_uses_is_refused() {
    let (sim, device, stream) = simulated(GIB);
    let (mut output, mut other) = (stream.alloc(KIB).unwrap(), stream.alloc(KIB).unwrap());
    let graph = capture_fill(&GraphPool::new(&device).unwrap(), MIB, 1, &mut output).unwrap();
    let lacks = |address, len| Err(stowmem::core::internal::not_given(address, len, true));
    let whole = lacks(output.address(), KIB);
    assert_eq!(graph.on(&stream).launch(), whole);
    assert_eq!(graph.on(&stream).reads(&output).launch(), whole);
    assert_eq!(graph.on(&stream).writes(&mut other).launch(), whole);
    let tail = lacks(output.address() + 1000, 24);
    assert_eq!(
        graph
            .on(&stream)
            .writes(output.view_mut(..1000).unwrap())
            .launch(),
        tail
    );
    let elsewhere = simulated(GIB).2;
    assert_eq!(graph.on(&elsewhere).launch(), Err(Error::ForeignHandle));
    assert_eq!(sim.calls(Call::Launch), 0);
}

#[test]
fn a_temporary_that_outlives_its_capture_serves_only_later_ones() {
    let (sim, device, stream) = simulated(GIB);
    let (pool, mut output) = (GraphPool::new(&device).unwrap(), stream.alloc(KIB).unwrap());
    let mut kept = None;
    let first = pool.capture(|inside| {
        let (_, between) = kept.insert((inside.clone(), inside.alloc(KIB)?));
        inside.fill(between, 4)
    });
    let (escaped, between) = kept.unwrap();
    assert!(escaped.alloc(KIB).is_err() && escaped.fill(&mut output, 1).is_err());
    assert!(stream.copy(&mut output, &between).is_err());
    let another = GraphPool::new(&device).unwrap();
    assert!(
        another
            .capture(|inside| inside.copy(&mut output, &between))
            .is_err()
    );
    assert!(capture_fill(&pool, 8 * MIB, 0, &mut stream.alloc(9 * MIB).unwrap()).is_err());
    assert_eq!(pool.held_bytes(), 2 * MIB);

    let second = pool.capture(|inside| inside.copy(&mut output, &between));
    first.unwrap().on(&stream).launch().unwrap();
    second
        .unwrap()
        .on(&stream)
        .writes(&mut output)
        .launch()
        .unwrap();
    assert!(holds(&stream, &output, 4));
    drop((pool, another));
    assert!(between.into_spillable().is_err());
    drop((escaped, output, stream, device));
    sim.assert_clean();
}

#[test]
fn a_capture_that_fails_at_any_call_leaks_nothing() {
    for pages in [true, false] {
        for call in 0.. {
            let sim = Sim::builder().pages(pages).build().unwrap();
            let stream = Device::new(sim.clone()).unwrap().new_stream().unwrap();
            let pool = GraphPool::new(&stream.device()).unwrap();
            let mut output = stream.alloc(KIB).unwrap();
            sim.inject(Fault::nth(call));
            let outcome = capture_fill(&pool, 6 * MIB, 1, &mut output);
            let fired = sim.clear_faults();
            assert_eq!(pool.held_bytes(), if outcome.is_ok() { 6 * MIB } else { 0 });
            let smaller = capture_fill(&pool, 4 * MIB, 2, &mut output).unwrap();
            assert_eq!(
                pool.held_bytes(),
                if outcome.is_ok() { 6 * MIB } else { 4 * MIB }
            );
            smaller.on(&stream).writes(&mut output).launch().unwrap();
            drop((outcome, smaller, pool));
            assert!(holds(&stream, &output, 2));
            drop((output, stream));
            sim.assert_clean();
            if !fired {
                assert!(call > 4, "too few faults were exercised");
                break;
            }
        }
    }
}

#[test]
fn nothing_waits_or_spills_inside_a_capture() {
    let sim = Sim::new();
    let device = Device::builder(sim.clone())
        .limit(8 * MIB)
        .spill_to_host(GIB);
    let device = device.build().unwrap();
    let resident = device.default_stream().alloc_spillable(6 * MIB).unwrap();
    let graph = GraphPool::new(&device).unwrap().capture(|inside| {
        let waits = sim.host_waits();
        assert!(matches!(
            inside.alloc(4 * MIB),
            Err(Error::WouldBlock { .. })
        ));
        assert_eq!(
            (sim.host_waits(), resident.tier()),
            (waits, Some(Tier::Device))
        );
        inside.alloc(2 * MIB).map(drop)
    });
    graph.unwrap();
    sim.assert_no_violations();
}

#[test]
fn a_backend_that_cannot_capture_says_so() {
    let device = Device::new(Sim::builder().graphs(false).build().unwrap()).unwrap();
    assert_eq!(
        GraphPool::new(&device).unwrap_err(),
        Error::Unsupported("graph capture")
    );
}

#[test]
fn an_announced_capture_reuses_only_what_its_own_stream_freed() {
    for has_pages in [true, false] {
        let host = stowmem::host::Host::builder()
            .pages(has_pages)
            .build()
            .unwrap();
        let device = Device::builder(host.clone())
            .limit(16 * MIB)
            .build()
            .unwrap();
        let [stream, joined] = [(); 2].map(|()| device.new_stream().unwrap());
        let (pool, graphs) = (
            GraphPool::new(&device).unwrap(),
            stowmem::Backend::graphs(&host).unwrap(),
        );
        let mut output = stream.alloc(KIB).unwrap();
        // SAFETY: the capture begins at once, and is launched below while all its memory lives.
        let mut capture = unsafe {
            assert!(pool.announce(device.default_stream()).is_err());
            let capture = pool.announce(&stream).unwrap();
            assert_eq!(pool.announce(&joined).unwrap_err(), Error::Capturing);
            graphs.begin_capture(stream.raw()).unwrap();
            capture
        };
        let first = stream.alloc(4 * MIB).unwrap().address();
        let shared = stream.alloc(4 * MIB).unwrap();
        assert_eq!(shared.address(), first);
        shared.record_use(&joined);
        drop(shared);
        let mut last = stream.alloc(4 * MIB).unwrap();
        assert_ne!(last.address(), first);
        stream.fill(&mut last, 5).unwrap();
        stream.copy(&mut output, last.view(..KIB).unwrap()).unwrap();
        assert_eq!(stream.alloc_spillable(KIB).unwrap_err(), Error::Capturing);
        drop(last);
        // SAFETY: as above.
        unsafe {
            let graph = graphs.end_capture(stream.raw()).unwrap();
            capture.end();
            graphs.launch(graph, stream.raw()).unwrap();
        }
        assert!(holds(&stream, &output, 5) && pool.held_bytes() == 8 * MIB);
        drop((capture, output));
        assert_eq!(pool.held_bytes(), 0);
        stream.alloc(16 * MIB).unwrap();
    }
}
