//! Callers who panic, leak guards and drop things in any order.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use stowmem::sim::Sim;
use stowmem::{Budget, Device, Error, EventKind, GraphPool, KIB, MIB, Request, Stream, Tier};

fn small_sim() -> Sim {
    let settings = Sim::builder().capacity(4 * MIB).page_size(64 * KIB);
    settings.build().unwrap()
}

fn first_byte<'a>(stream: &Stream, memory: impl Into<stowmem::View<'a>>) -> u8 {
    let mut byte = [0u8];
    (stream.download(&mut byte, memory.into().view(..1).unwrap())).unwrap();
    byte[0]
}

#[test]
fn a_panic_in_the_handler_reaches_the_caller_and_costs_nothing() {
    static ASKED: AtomicU32 = AtomicU32::new(0);
    let (sim, budget) = (small_sim(), Budget::new("tenant", 8 * MIB).unwrap());
    let handler = |_: &_| resume_unwind(Box::new(ASKED.fetch_add(1, Relaxed)));
    let builder = Device::builder(sim.clone()).spill_to_host(4 * MIB);
    let device = builder.on_shortage(handler).build().unwrap();
    let stream = device.new_stream().unwrap();
    let request = Request::new(MIB).budget(&budget);
    let away = stream.alloc_spillable(request).unwrap();
    stream.fill(&mut away.pin_mut(&stream).unwrap(), 7).unwrap();
    let mut sparse = stream.alloc_sparse(request).unwrap();
    let full = stream.alloc(4 * MIB).unwrap();

    let calls: [&mut dyn FnMut() -> Result<(), Error>; 4] = [
        &mut || stream.alloc(request).map(drop),
        &mut || stream.alloc_spillable(request).map(drop),
        &mut || away.pin(&stream).map(drop),
        &mut || sparse.back(&stream, ..),
    ];
    for (asked, call) in (0u32..).zip(calls) {
        let payload = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
        assert_eq!(
            (payload.downcast_ref(), budget.used_bytes()),
            (Some(&asked), 0)
        );
    }
    drop(full);
    assert_eq!(first_byte(&stream, &away.pin(&stream).unwrap()), 7);
    sparse.back(&stream, ..).unwrap();
    drop((away, sparse, stream, device));
    sim.assert_clean();
}

#[test]
fn a_leaked_guard_keeps_its_own_memory_and_nothing_else() {
    let sim = small_sim();
    let device = Device::builder(sim.clone()).spill_to_host(4 * MIB);
    let device = device.build().unwrap();
    let stream = device.new_stream().unwrap();
    let [read, written] = [(); 2].map(|()| stream.alloc_spillable(MIB).unwrap());
    let (pin, mut pin_mut) = (
        read.pin(&stream).unwrap(),
        written.pin_mut(&stream).unwrap(),
    );
    stream.fill(&mut pin_mut, 7).unwrap();
    let (address, buffer) = (pin_mut.address(), stream.alloc(MIB).unwrap());
    std::mem::forget((pin, pin_mut, buffer));

    assert_eq!(read.move_to(Tier::Host), Err(Error::Pinned));
    assert_eq!(written.pin(&stream).err(), Some(Error::Pinned));
    assert!(stream.alloc(2 * MIB).unwrap_err().is_out_of_memory());
    stream.fill(&mut stream.alloc(MIB).unwrap(), 9).unwrap();
    drop((read, written));
    device.trim(0).unwrap();
    drop((stream, device));
    sim.finish_all();
    assert_eq!(
        (sim.held_bytes(), sim.peek(address, 1)),
        (3 * MIB, Some(vec![7]))
    );
    sim.assert_no_violations();
}

/// One of each owner, with work queued on all their memory.
fn owners(sim: &Sim) -> Result<Vec<Box<dyn Any>>, Error> {
    let device = Device::builder(sim.clone()).spill_to_host(MIB).build()?;
    let (stream, other) = (device.new_stream()?, device.new_stream()?);
    let (mut buffer, mut sparse) = (stream.alloc(KIB)?, other.alloc_sparse(KIB)?);
    let spillable = stream.alloc_spillable(KIB)?;
    spillable.move_to(Tier::Host)?;
    let graph = GraphPool::new(&device)?.capture(|stream| {
        let temporary = stream.alloc(Request::new(KIB).zeroed())?;
        stream.copy(&mut buffer, &temporary)
    })?;
    graph.on(&other).writes(&mut buffer).launch()?;
    let (pin, event) = (
        spillable.pin(&other)?,
        device.new_event(EventKind::Ordering)?,
    );
    sparse.back(&stream, ..)?;
    stream.copy(sparse.view_mut(..)?, &pin)?;
    event.record(&stream)?;
    Ok(vec![
        Box::new((device, event)),
        Box::new(stream),
        Box::new(buffer),
        Box::new(sparse),
        Box::new(spillable),
        Box::new(pin),
        Box::new(graph),
    ])
}

#[test]
fn owners_can_be_dropped_in_every_order() {
    for mut order in 0..(1..=7).product() {
        let sim = small_sim();
        let mut owners = owners(&sim).unwrap();
        while let count @ 1.. = owners.len() {
            owners.remove(order % count);
            order /= count;
        }
        sim.assert_clean();
    }
}
