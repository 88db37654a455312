//! What servers and query engines need: sparse buffers, waiting and graphs.

mod graphs;
mod guarantee;
mod sparse;
mod stalls;
mod waiting;
mod wakers;

use stowmem::{Device, Stream, View};
use stowmem_sim::Sim;

/// A simulated device of `capacity` bytes, whose work finishes only when it is waited for.
fn simulated(capacity: u64) -> (Sim, Device, Stream) {
    let sim = Sim::builder().capacity(capacity).build().unwrap();
    let device = Device::new(sim.clone()).unwrap();
    let stream = device.new_stream().unwrap();
    (sim, device, stream)
}

/// Whether every byte of `view` is `byte`, after the stream's work.
fn holds<'a>(stream: &Stream, view: impl Into<View<'a>>, byte: u8) -> bool {
    let view = view.into();
    let mut bytes = vec![!byte; view.len() as usize];
    stream.download(&mut bytes, view).unwrap();
    bytes == vec![byte; bytes.len()]
}

/// Makes a module of three tests that run `scenario` on a device limited to
/// `limit` bytes: simulated, on the host, and on the stand-in CUDA driver.
macro_rules! on_every_backend {
    (fn $name:ident($device:ident, limit = $limit:expr) $scenario:block) => {
        mod $name {
            use super::*;

            fn run(backend: impl stowmem::Backend + Send + Sync + 'static) {
                let $device = &Device::builder(backend).limit($limit).build().unwrap();
                $scenario
                $device.check().unwrap();
            }

            #[test]
            fn sim() {
                let sim = stowmem_sim::Sim::new();
                run(sim.clone());
                sim.assert_clean();
            }

            #[test]
            fn host() {
                let host = stowmem_host::Host::new();
                run(host.clone());
                assert_eq!(host.held_bytes(), 0);
            }

            #[test]
            #[cfg(target_os = "linux")]
            fn standin() {
                stowmem_standin::run(|standin| {
                    run(stowmem_cuda::Cuda::open(0).unwrap());
                    assert_eq!(standin.live(), stowmem_standin::Live::default());
                });
            }
        }
    };
}
use on_every_backend;
