//! When any step fails, the caller gets the cause, every buffer is whole, and a retry works.

use crate::rig::*;
use crate::sleeping::sleeper;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stowmem::host::{IoCall, SwapSpace};
use stowmem::sim::{Fault, Sim};
use stowmem::{Contents, Device, DeviceBuilder, Error, KIB, PinSet, Request, Spillable, Tier};

/// Pages this small keep the sweeps quick.
const UNIT: u64 = 64 * KIB;

fn small_sim() -> stowmem::sim::SimBuilder {
    Sim::builder().page_size(UNIT).lag(2)
}

/// A full device over a full host tier, with a buffer in each tier.
struct Scene {
    /// In the file, in host memory, and two on the device, of which the last keeps its address.
    buffers: [Spillable; 4],
    rig: Rig,
    unit: u64,
}

type Step = fn(&Scene) -> Result<(), Error>;

const STEPS: [Step; 10] = [
    |scene| scene.rig.stream.alloc(2 * scene.unit).map(drop),
    |scene| scene.buffers[0].pin(&scene.rig.stream).map(drop),
    |scene| scene.buffers[1].pin_mut(&scene.rig.stream).map(drop),
    |scene| {
        let set = PinSet::new()
            .write(&scene.buffers[0])
            .read(&scene.buffers[1]);
        set.pin(&scene.rig.stream).map(drop)
    },
    |scene| scene.buffers[0].move_to(Tier::Host),
    |scene| scene.buffers[2].start_move_to(Tier::File).wait(),
    |scene| scene.buffers[0].prefetch(&scene.rig.stream).wait(),
    |scene| scene.rig.device.sleep("t", Contents::Keep).map(drop),
    |scene| {
        scene.buffers[3].move_to(Tier::File)?;
        scene.rig.device.wake("t")
    },
    |scene| {
        scene.rig.device.trim(0)?;
        // A full disk only ends a trim early.
        (scene.buffers[2..].iter()).try_for_each(|it| it.move_to(Tier::File))
    },
];

impl Scene {
    fn new(builder: DeviceBuilder, space: &SwapSpace, unit: u64) -> Self {
        let rig = Rig::new(
            builder
                .limit(2 * unit)
                .spill_to_host(unit)
                .spill_to_space(space.clone()),
        );
        let put = |request: Request<'_>, seed, tier| {
            let buffer = rig.filled(request, seed);
            buffer.move_to(tier).unwrap();
            buffer
        };
        let buffers = [
            put(unit.into(), 0, Tier::File),
            put(unit.into(), 1, Tier::Host),
            put(unit.into(), 2, Tier::Device),
            put(sleeper(unit, "t"), 3, Tier::Device),
        ];
        Self { buffers, rig, unit }
    }

    /// Runs `step` under a fault that `disarm` ends, and says whether that struck.
    fn survives(&self, step: Step, disarm: impl FnOnce() -> bool, failures: &mut u32) -> bool {
        let outcome = step(self);
        let struck = disarm();
        if let Err(error) = outcome {
            let is_cause = matches!(error, Error::Backend(_) | Error::SpillFull { .. });
            assert!(struck && (is_cause || error.is_out_of_memory()), "{error}");
            *failures += 1;
            step(self).unwrap();
        }
        (0..4).for_each(|seed| self.rig.assert_holds(&self.buffers[seed], seed as u64));
        struck
    }
}

/// Calls `attempt` for each step with 0, 1, 2 and on, until its fault no longer strikes.
fn sweep(steps: &[Step], mut attempt: impl FnMut(Step, u64, &mut u32) -> bool) {
    for (index, &step) in steps.iter().enumerate() {
        let mut failures = 0;
        let calls = (0..).find(|&call| !attempt(step, call, &mut failures));
        // A move from the file to host memory needs no backend.
        assert!(
            failures > 0 || (index, calls) == (4, Some(0)),
            "step {index} never failed"
        );
    }
}

#[test]
fn any_backend_call_may_fail() {
    let space = space();
    for lasting in [false, true] {
        sweep(&STEPS, |step, call, failures| {
            let (mut struck, fault) = (false, Fault::nth(call));
            on_sim(small_sim(), |sim, builder| {
                let scene = Scene::new(builder, &space, UNIT);
                sim.inject(if lasting { fault.from_then_on() } else { fault });
                struck = scene.survives(step, || sim.clear_faults(), failures);
            });
            assert_eq!(space.held_bytes(), 0);
            struck
        });
    }
}

#[test]
fn any_backend_call_of_an_exchange_may_fail() {
    for lasting in [false, true] {
        let (mut call, mut struck) = (0, true);
        while struck {
            on_sim(small_sim(), |sim, builder| {
                let rig = Rig::new(builder.limit(UNIT).spill_to_host(UNIT));
                let buffers = [0, 1].map(|seed| rig.filled(UNIT, seed));
                let fault = Fault::nth(call);
                sim.inject(if lasting { fault.from_then_on() } else { fault });
                let outcome = buffers[0].pin(&rig.stream).map(drop);
                struck = sim.clear_faults();
                assert!(struck || outcome.is_ok(), "{outcome:?}");
                (0..4).for_each(|seed| rig.assert_holds(&buffers[seed % 2], seed as u64 % 2));
                assert_eq!(rig.device.spill_stats().borrowed.stored_bytes, 0);
            });
            call += 1;
        }
        assert!(call > 5);
    }
}

#[test]
fn any_call_on_the_file_may_fail() {
    let host = || {
        stowmem::host::Host::builder()
            .page_size(UNIT)
            .build()
            .unwrap()
    };
    let on_host = || Device::builder(host());
    let on_sim = || Device::builder(small_sim().build().unwrap());
    for builder in [&on_host as &dyn Fn() -> DeviceBuilder, &on_sim] {
        for (kind, strikes) in [
            (ErrorKind::StorageFull, u64::MAX / 2),
            (ErrorKind::Other, 1),
        ] {
            sweep(&STEPS, |step, call, failures| {
                let (space, calls) = (space(), Arc::new(AtomicU64::new(0)));
                let (scene, counter) = (Scene::new(builder(), &space, UNIT), calls.clone());
                space.intercept(move |_| match counter.fetch_add(1, Relaxed) {
                    now if (call..call + strikes).contains(&now) => Err(kind.into()),
                    _ => Ok(()),
                });
                let disarm = || {
                    space.intercept(|_| Ok(()));
                    calls.load(Relaxed) > call
                };
                scene.survives(step, disarm, failures)
            });
        }
    }
}

#[test]
fn any_driver_call_may_fail() {
    stowmem_standin::run(|standin| {
        standin.set_lag(std::time::Duration::ZERO);
        for lasting in [false, true] {
            sweep(&[STEPS[0], STEPS[1], STEPS[8]], |step, call, failures| {
                let builder = Device::builder(stowmem::cuda::Cuda::open(0).unwrap());
                let scene = Scene::new(builder, &space(), 2 * M);
                let fault = stowmem_standin::Fault::any().after(call);
                standin.inject(if lasting { fault.lasting() } else { fault });
                scene.survives(step, || standin.clear_faults() > 0, failures)
            });
        }
    });
}

#[test]
fn a_full_disk_is_named_and_clean_buffers_still_make_way() {
    let space = space();
    let rig = Rig::new(host().limit(4 * M).spill_to_space(space.clone()));
    let (dirty, clean) = (
        rig.filled(2 * M, 0),
        rig.stream.spillable_zeros(2 * M).unwrap(),
    );
    drop(clean.pin(&rig.stream).unwrap());
    dirty.hint(stowmem::Eviction::First);
    space.intercept(|call| match call {
        IoCall::Secure => Err(ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    let _plain = rig.stream.alloc(2 * M).unwrap();
    let error = rig.stream.alloc(2 * M).unwrap_err();
    assert!(error.to_string().contains("out of disk space"), "{error}");
    rig.assert_holds(&dirty, 0);
}

#[test]
fn a_want_of_host_memory_is_named() {
    on_sim(Sim::builder().host_capacity(M), |_, builder| {
        let rig = Rig::new(builder.limit(2 * M).spill_to_host(8 * M));
        let buffer = rig.filled(2 * M, 0);
        let error = rig.stream.alloc(2 * M).unwrap_err();
        assert!(error.to_string().contains("out of host memory"), "{error}");
        rig.assert_holds(&buffer, 0);
    });
}

#[test]
fn damage_in_the_file_is_an_error_and_never_wrong_bytes() {
    let space = space();
    let rig = Rig::new(host().spill_to_space(space.clone()));
    let buffer = rig.filled(5 * M, 0);
    buffer.move_to(Tier::File).unwrap();
    let file = std::fs::File::options()
        .write(true)
        .open(space.path())
        .unwrap();
    let last = pattern(0, 5 * M)[5 * M as usize - 1];
    file.write_all_at(&[!last], 5 * M - 1).unwrap();

    let error = buffer.pin(&rig.stream).unwrap_err();
    assert!(error.to_string().contains("damaged"), "{error}");
    assert_eq!(rig.device.stats().buffers, 0);
    file.write_all_at(&[last], 5 * M - 1).unwrap();
    rig.assert_holds(&buffer, 0);
}

#[test]
fn a_weight_file_that_shrinks_is_an_error() {
    let (path, file) = weights(&pattern(0, M));
    let rig = Rig::new(host());
    let tensor = rig.stream.spillable_from(file, Request::default()).unwrap();
    let listed = rig.device.spill_stats().weights;
    assert_eq!((listed.buffers, listed.stored_bytes), (1, M));
    path.as_file().set_len(M - 1).unwrap();
    assert!(
        tensor
            .pin(&rig.stream)
            .unwrap_err()
            .to_string()
            .contains("truncated")
    );
}

#[test]
fn a_panic_on_a_worker_is_an_error() {
    let space = space();
    let rig = Rig::new(host().spill_to_space(space.clone()));
    let buffer = rig.filled(M, 0);
    space.intercept(|_| std::panic::resume_unwind(Box::new(())));
    assert!(buffer.start_move_to(Tier::File).wait().is_err());
    space.intercept(|_| Ok(()));
    buffer.start_move_to(Tier::File).wait().unwrap();
    rig.assert_holds(&buffer, 0);
}

#[test]
fn a_panic_on_the_way_back_costs_no_buffer_its_address() {
    for struck in [IoCall::Write, IoCall::Read] {
        let space = space();
        let rig = Rig::new(host().limit(2 * M).spill_to_space(space.clone()));
        let (buffer, _victim) = (rig.filled(sleeper(M, "t"), 0), rig.filled(2 * M, 1));
        space.intercept(move |call| match call == struck {
            true => std::panic::resume_unwind(Box::new(())),
            false => Ok(()),
        });
        buffer.prefetch(&rig.stream).wait().unwrap_err();
        space.intercept(|_| Ok(()));
        let address = buffer.pin(&rig.stream).unwrap().address();
        assert_eq!(Some(address), buffer.kept_address());
        rig.assert_holds(&buffer, 0);
    }
}
