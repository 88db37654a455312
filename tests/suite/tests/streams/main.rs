//! Streams, events, threads and the pools above a device: on the simulator, the host
//! and the stand-in driver.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every block passes a handle or address that the simulator or stand-in checks"
)]

mod arrays;
mod copying;
mod faults;
mod lifetimes;
mod manager;
mod model;
mod on_cuda;
mod ordering;
mod pools;
mod real_machines;
mod reshaping;
mod settling;
mod slow_driver;
mod trusting;

use stowmem::sim::Sim;
use stowmem::{Device, Stream, View};

/// Runs `test` with two streams of a device whose work never ends by itself. Then it
/// checks that no rule was broken and that nothing is left.
fn on_sim(capacity: u64, test: impl FnOnce(&Sim, &Device, Stream, Stream)) {
    let sim = Sim::builder().capacity(capacity).build().unwrap();
    let device = Device::new(sim.clone()).unwrap();
    let [a, b] = streams_of(&device);
    test(&sim, &device, a, b);
    finish(&sim, device);
}

fn finish(sim: &Sim, device: Device) {
    device.check().unwrap();
    let stats = device.stats();
    let live = (stats.buffers, stats.requested_bytes, stats.handed_out_bytes);
    assert_eq!(live, (0, 0, 0));
    drop(device);
    sim.assert_clean();
}

fn streams_of<const N: usize>(device: &Device) -> [Stream; N] {
    std::array::from_fn(|_| device.new_stream().unwrap())
}

/// The first and last bytes.
fn ends<'a>(stream: &Stream, memory: impl Into<View<'a>>) -> [u8; 2] {
    let memory = memory.into();
    [0, memory.len() - 1].map(|at| {
        let mut byte = [0u8];
        (stream.download(&mut byte, memory.view(at..=at).unwrap())).unwrap();
        byte[0]
    })
}
