//! The debugging mode that fills new and freed memory.

use stowmem::core::backend::Streams;
use stowmem::sim::{Call, Sim};
use stowmem::{Device, DeviceBuilder, KIB, MIB, Request};

const NEW: u8 = DeviceBuilder::NEW_POISON;
const FREED: u8 = DeviceBuilder::FREED_POISON;

fn on_sim(poison: bool, test: impl FnOnce(&Sim, &Device, &dyn Fn(u64, u64, u8) -> bool)) {
    let sim = Sim::new();
    let device = Device::builder(sim.clone()).poison(poison).build().unwrap();
    test(&sim, &device, &|address, len, byte| {
        sim.finish_all();
        sim.peek(address, len as usize) == Some(vec![byte; len as usize])
    });
    drop(device);
    sim.assert_clean();
}

#[test]
fn new_and_freed_memory_is_poisoned_on_every_path() {
    on_sim(true, |_, device, holds| {
        let stream = device.new_stream().unwrap();
        // The second of each comes from a cache, or from the hole that the first left.
        for len in [KIB, KIB, 3 * MIB, 3 * MIB] {
            let buffer = stream.alloc(len).unwrap();
            let address = buffer.address();
            assert!(holds(address, len, NEW));
            drop(buffer);
            assert!(holds(address, len, FREED));

            let address = stream.alloc_raw(len).unwrap();
            assert!(holds(address, len, NEW));
            // SAFETY: the address is out, and ours.
            unsafe { stream.free_raw(address, len) }.unwrap();
            assert!(holds(address, len, FREED));

            let zeroed = stream.alloc(Request::new(len).zeroed()).unwrap();
            assert!(holds(zeroed.address(), len, 0));
        }
        let mut sparse = stream.alloc_sparse(8 * MIB).unwrap();
        sparse.back(&stream, ..KIB).unwrap();
        assert!(holds(sparse.address(), KIB, NEW));
    });
}

#[test]
fn poison_comes_after_all_work_and_touches_no_destroyed_stream() {
    on_sim(true, |sim, device, holds| {
        let (reader, raw) = (device.new_stream().unwrap(), sim.create_stream(0).unwrap());
        // SAFETY: the stream is live until the last call that passes it.
        let borrowed = unsafe { device.borrow_stream(raw) }.unwrap();
        let (mut from, mut to) = (borrowed.alloc(MIB).unwrap(), reader.alloc(MIB).unwrap());
        borrowed.fill(&mut from, 1).unwrap();
        reader.copy(&mut to, &from).unwrap();
        // SAFETY: it is not passed again.
        unsafe { sim.destroy_stream(raw) }.unwrap();
        let address = from.address();
        drop(from);
        assert!(holds(address, MIB, FREED) && holds(to.address(), MIB, 1));
    });
}

#[test]
fn a_graph_pool_grows_after_a_launch_on_a_borrowed_stream() {
    on_sim(true, |sim, device, _| {
        let raw = sim.create_stream(0).unwrap();
        // SAFETY: the stream is live until the last call that passes it.
        let borrowed = unsafe { device.borrow_stream(raw) }.unwrap();
        let pool = stowmem::GraphPool::new(device).unwrap();
        let capture = |len: u64| pool.capture(|stream| stream.alloc(len).map(drop));
        let graph = capture(MIB).unwrap();
        graph.on(&borrowed).launch().unwrap();
        capture(8 * MIB).unwrap();
        // SAFETY: it is not passed again.
        unsafe { sim.destroy_stream(raw) }.unwrap();
    });
}

#[test]
fn nothing_is_filled_unless_asked() {
    on_sim(false, |sim, device, _| {
        drop(device.default_stream().alloc(MIB).unwrap());
        assert_eq!(sim.calls(Call::Fill), 0);
    });
}
