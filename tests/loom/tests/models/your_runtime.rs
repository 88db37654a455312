//! A runtime of your own under loom, with stowmem inside. It needs nothing else from
//! this crate: see `docs/loom.md`.

use loom::sync::Mutex;
use std::sync::Arc;
use stowmem::sim::Sim;
use stowmem::{Buffer, Device, MIB, Stream};

/// Weights that the first request to need them loads.
#[derive(Default)]
struct Runtime {
    weights: Mutex<Option<Buffer>>,
}

impl Runtime {
    fn serve(&self, sim: &Sim, stream: &Stream) {
        let mut weights = self.weights.lock().unwrap();
        let weights = weights.get_or_insert_with(|| {
            let mut weights = stream.alloc(2 * MIB).unwrap();
            stream.fill(&mut weights, 1).unwrap();
            weights
        });
        // With `weights.address()` in place of `reads`, the simulator reports a race.
        sim.read_only_work(stream.raw(), stream.reads(&*weights).unwrap(), 2 * MIB);
    }
}

#[test]
fn two_requests_load_the_weights_once_and_never_read_them_early() {
    loom::model(|| {
        // loom's default stack is too small for a debug build.
        let thread = || loom::thread::Builder::new().stack_size(1 << 16);
        let main = thread().spawn(move || {
            let sim = Sim::builder().capacity(2 * MIB).build().unwrap();
            let (device, runtime) = (
                Device::new(sim.clone()).unwrap(),
                Arc::new(Runtime::default()),
            );
            let [ours, theirs] = [(); 2].map(|()| device.new_stream().unwrap());
            let shared = (runtime.clone(), sim.clone(), theirs.clone());
            let other = thread().spawn(move || shared.0.serve(&shared.1, &shared.2));
            runtime.serve(&sim, &ours);
            other.unwrap().join().unwrap();
            assert_eq!(device.stats().allocations, 1);
            sim.assert_no_violations();
        });
        main.unwrap().join().unwrap();
    });
}
