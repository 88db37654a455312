//! A stalled stream or disk holds up neither the calls of an executor nor other tenants.
//! Where a promise is broken, the test never ends.

use crate::{holds, simulated};
use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};
use stowmem::core::backend::Streams;
use stowmem::host::{Host, IoCall, SwapSpace};
use stowmem::{
    Budget, Device, Error, GIB, KIB, MIB, PinSet, Request, ScratchStack, Spillable, Stream, Tier,
    Wait,
};

/// Holds up the stream's later work until the result is dropped.
fn stall(stream: &Stream) -> mpsc::Sender<()> {
    let (resume, stalled) = mpsc::channel();
    stream.run(move || _ = stalled.recv()).unwrap();
    resume
}

/// Holds up the next read of the file until the sender is dropped. The receiver hears it begin.
fn stall_a_read(space: &SwapSpace) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
    let ((begin, begun), (resume, stalled)) = (mpsc::channel(), mpsc::channel());
    let stalled = Mutex::new(Some(stalled));
    space.intercept(move |call| {
        let stalled = stalled.lock().unwrap().take_if(|_| call == IoCall::Read);
        if let Some(stalled) = stalled {
            begin.send(()).unwrap();
            let _ = stalled.recv();
        }
        Ok(())
    });
    (begun, resume)
}

fn with_a_file() -> (SwapSpace, Device, Stream) {
    let space = SwapSpace::create(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let device = Device::builder(Host::new()).spill_to_space(space.clone());
    let device = device.wait_only_when_full(true).build().unwrap();
    let stream = device.new_stream().unwrap();
    (space, device, stream)
}

/// A buffer of 64 KiB of sevens, in `tier`.
fn sevens(stream: &Stream, budget: &Budget, tier: Tier) -> Spillable {
    let buffer = (stream.alloc_spillable(Request::new(64 * KIB).budget(budget))).unwrap();
    stream
        .fill(&mut buffer.pin_mut(stream).unwrap(), 7)
        .unwrap();
    buffer.move_to(tier).unwrap();
    buffer
}

#[test]
fn one_tenants_stalled_moves_and_allocations_hold_up_no_others() {
    let (_, device, stream) = with_a_file();
    let stuck = device.new_stream().unwrap();
    let [greedy, modest] = [("greedy", 32), ("modest", 1)]
        .map(|(name, buffers)| Budget::new(name, buffers * 64 * KIB).unwrap());
    let resume = stall(&stuck);
    let theirs = [(); 32].map(|()| sevens(&stuck, &greedy, Tier::Device));
    let moves = theirs.each_ref().map(|it| it.start_move_to(Tier::File));
    // Even on the stream that the other tenant uses.
    let mut more = Box::pin(stream.alloc_async(Request::new(64 * KIB).budget(&greedy)));
    assert!((more.as_mut().poll(&mut Context::from_waker(Waker::noop()))).is_pending());

    let own = sevens(&stream, &modest, Tier::Device);
    let evicts = stream.alloc_async(Request::new(64 * KIB).budget(&modest));
    drop(evicts.wait().unwrap());
    assert_eq!(own.tier(), Some(Tier::File));
    let pins = PinSet::new().read(&own).start_pin(&stream).wait().unwrap();
    assert!(holds(&stream, &pins.reads[0], 7));
    assert!(moves.iter().all(|pending| !pending.is_finished()));

    drop(resume);
    moves.into_iter().for_each(|it| it.wait().unwrap());
    more.wait().unwrap();
    assert!((theirs.iter()).all(|it| holds(&stream, &it.pin(&stream).unwrap(), 7)));
}

#[test]
fn a_set_that_its_budget_refuses_does_not_wait_for_another_tenants() {
    let (space, _device, stream) = with_a_file();
    let [slow, small] =
        [("slow", MIB), ("small", 64 * KIB)].map(|(name, limit)| Budget::new(name, limit).unwrap());
    let set_of = |budget| {
        let [a, b] = [(); 2].map(|()| sevens(&stream, budget, Tier::File));
        PinSet::new().read(&a).read(&b)
    };
    let (theirs, own) = (set_of(&slow), set_of(&small));
    let (begun, resume) = stall_a_read(&space);
    let pending = theirs.start_pin(&stream);
    begun.recv().unwrap();
    let refusal = own.pin(&stream).unwrap_err();
    assert!(matches!(refusal, Error::AllPinned { budget, .. } if budget == "small"));
    drop(resume);
    assert!(holds(&stream, &pending.wait().unwrap().reads[1], 7));
}

#[test]
fn a_budget_that_refuses_does_not_wait_for_another_tenants_pools() {
    let (sim, device, stream) = simulated(GIB);
    let [theirs, own] = ["theirs", "own"].map(|name| Budget::new(name, MIB).unwrap());
    let stack = ScratchStack::new(&device, Request::new(MIB).budget(&theirs));
    let stack = stack.unwrap();
    stream
        .fill(&mut stack.alloc(&stream, KIB).unwrap(), 1)
        .unwrap();
    let _all = stream.alloc(Request::new(MIB).budget(&own)).unwrap();
    stream.alloc(Request::new(MIB).budget(&own)).unwrap_err();
    assert_eq!((sim.host_waits(), theirs.used_bytes()), (0, MIB));
    stream.alloc(Request::new(MIB).budget(&theirs)).unwrap();
}

#[test]
fn a_discard_does_not_wait_for_the_move_under_way() {
    let (space, device, stream) = with_a_file();
    let budget = Budget::new("tenant", MIB).unwrap();
    for pins_meanwhile in [false, true] {
        let buffer = sevens(&stream, &budget, Tier::File);
        let (begun, resume) = stall_a_read(&space);
        let prefetch = buffer.prefetch(&stream);
        begun.recv().unwrap();
        buffer.discard().unwrap();
        let pins = pins_meanwhile.then(|| PinSet::new().read(&buffer).start_pin(&stream));
        drop(resume);
        prefetch.wait().unwrap();
        match pins {
            Some(pins) => assert!(holds(&stream, &pins.wait().unwrap().reads[0], 0)),
            None => assert_eq!((buffer.tier(), budget.used_bytes()), (None, 0)),
        }
        device.trim(0).unwrap();
        assert_eq!(space.held_bytes(), 0);
    }
}

#[test]
fn any_number_of_waits_for_one_stream_take_one_thread() {
    struct Signal(mpsc::Sender<ThreadId>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(thread::current().id()).unwrap();
        }
    }
    let stream = Device::new(Host::new()).unwrap().new_stream().unwrap();
    let (resume, (signal, woken)) = (stall(&stream), mpsc::channel());
    let waker = Waker::from(Arc::new(Signal(signal)));
    let mut waits = [(); 100].map(|()| Box::pin(stream.synchronize_async()));
    for wait in &mut waits {
        assert!((wait.as_mut().poll(&mut Context::from_waker(&waker))).is_pending());
    }
    drop(resume);
    assert_eq!(woken.iter().take(100).collect::<HashSet<_>>().len(), 1);
}

#[test]
fn handlers_on_all_the_workers_can_wait_for_moves_of_their_own() {
    let (all_in, spare) = (Barrier::new(8), Arc::new(Mutex::new(Vec::new())));
    let theirs = Arc::downgrade(&spare);
    let handler = move |_: &stowmem::Shortage| {
        all_in.wait();
        let buffer: Spillable = theirs.upgrade().unwrap().lock().unwrap().pop().unwrap();
        buffer.start_move_to(Tier::File).wait().unwrap();
        false
    };
    let device = Device::builder(Host::new()).on_shortage(handler);
    let stream = device.build().unwrap().new_stream().unwrap();
    let budget = Budget::new("full", KIB).unwrap();
    let _all = budget.reserve(KIB).unwrap();
    let zeros = || (stream.spillable_zeros(Request::new(KIB).budget(&budget))).unwrap();
    spare.lock().unwrap().extend([(); 8].map(|()| zeros()));
    for pins in [(); 8].map(|()| PinSet::new().read(&zeros()).start_pin(&stream)) {
        assert!(pins.wait().unwrap_err().is_shortage());
    }
    assert!(spare.lock().unwrap().is_empty());
}

#[test]
fn zeroing_that_would_wait_for_a_borrowed_stream_is_refused() {
    let (sim, device, stream) = simulated(GIB);
    // SAFETY: the stream is never destroyed.
    let borrowed = unsafe { device.borrow_stream(sim.create_stream(0).unwrap()) }.unwrap();
    let mut cache = stream.alloc_sparse(Request::new(GIB).zeroed()).unwrap();
    cache.try_back(&stream, ..KIB).unwrap();
    borrowed.fill(cache.view_mut(..KIB).unwrap(), 1).unwrap();
    let refusal = cache.try_back(&stream, ..4 * MIB);
    assert!(matches!(refusal, Err(Error::WouldBlock { .. })));
    assert_eq!((sim.host_waits(), cache.held_bytes()), (0, 2 * MIB));
    cache.back(&stream, ..4 * MIB).unwrap();
    assert!(holds(&stream, cache.view(KIB..2 * KIB).unwrap(), 0));
}

#[test]
fn streams_that_were_dropped_with_work_queued_hold_up_no_new_one() {
    let (sim, device, _) = simulated(GIB);
    for _ in 0..300 {
        sim.work(device.new_stream().unwrap().raw(), 0, 0);
    }
    assert_eq!((sim.host_waits(), sim.pending()), (0, 300));
}
