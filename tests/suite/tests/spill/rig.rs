//! A device with lower tiers, on any backend.

use std::io::Write;
use stowmem::host::{Host, SwapSpace, WeightFile};
use stowmem::sim::Sim;
use stowmem::{Device, DeviceBuilder, MIB, Request, Spillable, Stream, View};

pub const M: u64 = MIB;

/// Makes each function, which takes a builder, a test on every backend.
macro_rules! everywhere {
    ($($test:ident),* $(,)?) => {
        everywhere!(@ [true, false]; $($test),*);
    };
    (needing pages: $($test:ident),* $(,)?) => {
        everywhere!(@ [true]; $($test),*);
    };
    (@ $pages:expr; $($test:ident),*) => {$(
        mod $test {
            #[test]
            fn on_sim() {
                crate::rig::on_sim(stowmem::sim::Sim::builder().lag(3), |_, device| super::$test(device));
            }

            #[test]
            fn on_host() {
                super::$test(stowmem::Device::builder(stowmem::host::Host::new()));
            }

            #[test]
            fn on_vulkan() {
                for pages in $pages {
                    stowmem_vulkan_tests::run(pages, |it| super::$test(stowmem::Device::builder(it)));
                }
            }

            #[test]
            fn on_standin() {
                stowmem_standin::run(|standin| {
                    super::$test(stowmem::Device::builder(stowmem::cuda::Cuda::open(0).unwrap()));
                    assert_eq!((standin.held_bytes(0), standin.pinned_bytes()), (0, 0));
                });
            }
        }
    )*};
}

/// Runs `test`, which must break no rule and leak nothing.
pub fn on_sim(settings: stowmem::sim::SimBuilder, test: impl FnOnce(&Sim, DeviceBuilder)) {
    let sim = settings.build().unwrap();
    test(&sim, Device::builder(sim.clone()));
    sim.assert_clean();
}

pub fn host() -> DeviceBuilder {
    Device::builder(Host::new())
}

pub fn space() -> SwapSpace {
    SwapSpace::create(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Bytes that differ from seed to seed, and from piece to piece of a file.
pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut unit = vec![0; 4099];
    fastrand::Rng::with_seed(seed).fill(&mut unit);
    let mut bytes = unit.repeat((len as usize).div_ceil(unit.len()));
    bytes.truncate(len as usize);
    bytes
}

pub fn weights(bytes: &[u8]) -> (tempfile::NamedTempFile, WeightFile) {
    let mut file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.write_all(bytes).unwrap();
    let weights = WeightFile::open(file.path()).unwrap();
    (file, weights)
}

pub struct Rig {
    pub device: Device,
    pub stream: Stream,
}

impl Rig {
    pub fn new(builder: DeviceBuilder) -> Self {
        let device = builder.build().unwrap();
        let stream = device.new_stream().unwrap();
        Self { device, stream }
    }

    pub fn with_file(builder: DeviceBuilder, limit: u64) -> Self {
        Self::new(builder.limit(limit).spill_to_space(space()))
    }

    pub fn filled<'r>(&self, request: impl Into<Request<'r>>, seed: u64) -> Spillable {
        let buffer = self.stream.alloc_spillable(request).unwrap();
        self.write(&buffer, seed);
        buffer
    }

    pub fn write(&self, buffer: &Spillable, seed: u64) {
        let mut pin = buffer.pin_mut(&self.stream).unwrap();
        (self.stream.upload(&mut pin, &pattern(seed, buffer.len()))).unwrap();
    }

    pub fn bytes<'a>(&self, view: impl Into<View<'a>>) -> Vec<u8> {
        let view = view.into();
        let mut bytes = vec![0; view.len() as usize];
        self.stream.download(&mut bytes, view).unwrap();
        bytes
    }

    pub fn read(&self, buffer: &Spillable) -> Vec<u8> {
        self.bytes(&buffer.pin(&self.stream).unwrap())
    }

    #[track_caller]
    pub fn assert_holds(&self, buffer: &Spillable, seed: u64) {
        assert!(
            self.read(buffer) == pattern(seed, buffer.len()),
            "wrong bytes for seed {seed}"
        );
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.device.check().unwrap();
        }
    }
}
