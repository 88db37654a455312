//! What the loom models share. Without `--cfg loom` this crate is empty.
#![cfg(loom)]

use stowmem::sim::Sim;
use stowmem::{Device, DeviceBuilder};

/// Runs `model` in every order of its threads with up to three preemptions, or
/// `LOOM_MAX_PREEMPTIONS` if that is set.
pub fn check(model: impl Fn() + Send + Sync + 'static) {
    check_with(3, model);
}

/// As [`check`], with another bound: for a model in which a worker makes a third thread.
pub fn check_with(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let model = std::sync::Arc::new(model);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 100_000;
    builder.check(move || {
        let model = model.clone();
        spawn(move || model()).join().unwrap();
    });
}

/// Starts a thread with a stack that is large enough for a debug build.
pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let builder = loom::thread::Builder::new().stack_size(1 << 16);
    builder.spawn(work).unwrap()
}

/// Runs `work` on a device of `capacity` bytes, whose queued work never ends by itself.
/// Then it checks the pool, and that the simulator saw no race and no leak.
pub fn on_device(
    capacity: u64,
    settings: impl FnOnce(DeviceBuilder) -> DeviceBuilder,
    work: impl FnOnce(&Sim, &Device),
) {
    let sim = Sim::builder().capacity(capacity).build().unwrap();
    let device = settings(Device::builder(sim.clone())).build().unwrap();
    work(&sim, &device);
    device.check().unwrap();
    assert_eq!(device.stats().buffers, 0, "a buffer was lost");
    drop(device);
    sim.assert_clean();
}
