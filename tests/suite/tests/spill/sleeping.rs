//! Sleep and wake by tag.

use crate::rig::*;
use std::sync::{Arc, Mutex};
use stowmem::sim::Sim;
use stowmem::{Buffer, Contents, DeviceBuilder, Error, Request, Tier};

everywhere!(needing pages:
    a_sleeper_wakes_at_its_address_with_its_bytes,
    a_wake_with_too_little_room_changes_nothing
);

pub fn sleeper(len: u64, tag: &str) -> Request<'_> {
    Request::new(len).tag(tag).keep_address()
}

fn a_sleeper_wakes_at_its_address_with_its_bytes(builder: DeviceBuilder) {
    let rig = Rig::new(builder.spill_to_host(8 * M));
    let tags = ["weights", "cache", "other"];
    let buffers = tags.map(|tag| rig.filled(sleeper(2 * M, tag), 1));
    let addresses = || {
        buffers
            .each_ref()
            .map(|buffer| buffer.try_pin(&rig.stream).unwrap().address())
    };
    let before = addresses();
    assert_eq!(buffers[0].kept_address(), Some(before[0]));

    assert_eq!(rig.device.sleep("weights", Contents::Keep), Ok(2 * M));
    assert_eq!(rig.device.sleep("cache", Contents::Discard), Ok(2 * M));
    assert_eq!(rig.device.sleep("weights", Contents::Keep), Ok(0));
    assert_eq!(rig.device.held_budget().used_bytes(), 2 * M);
    assert_eq!(rig.device.spill_stats().host.stored_bytes, 2 * M);

    tags.iter().for_each(|tag| rig.device.wake(tag).unwrap());
    assert_eq!(addresses(), before);
    rig.assert_holds(&buffers[0], 1);
    assert!(rig.read(&buffers[1]) == vec![0; 2 * M as usize]);
}

fn a_wake_with_too_little_room_changes_nothing(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder, 64 * M);
    let buffers = [0, 1, 2, 3].map(|seed| rig.filled(sleeper(16 * M, "model"), seed));
    rig.device.sleep("model", Contents::Keep).unwrap();
    let plain = rig.stream.alloc(24 * M).unwrap();

    assert!(rig.device.wake("model").unwrap_err().is_out_of_memory());
    assert!(
        buffers
            .iter()
            .all(|buffer| buffer.tier() == Some(Tier::File))
    );
    assert_eq!(rig.device.stats().handed_out_bytes, 24 * M);
    drop(plain);
    rig.device.wake("model").unwrap();
    for (seed, buffer) in (0..).zip(&buffers) {
        assert_eq!(buffer.tier(), Some(Tier::Device));
        rig.assert_holds(buffer, seed);
    }
}

#[test]
fn a_sleep_that_cannot_take_all_takes_none() {
    let rig = Rig::new(host().spill_to_host(2 * M));
    let buffers = [0, 1].map(|seed| rig.filled(sleeper(2 * M, "model"), seed));
    let error = rig.device.sleep("model", Contents::Keep).unwrap_err();
    assert!(error.to_string().contains("host tier"), "{error}");
    let pin = buffers[1].pin(&rig.stream).unwrap();
    assert_eq!(
        rig.device.sleep("model", Contents::Discard),
        Err(Error::Pinned)
    );
    drop(pin);
    let _mover = rig.filled(Request::new(M).tag("model"), 0);
    let error = rig.device.sleep("model", Contents::Discard).unwrap_err();
    assert!(error.to_string().contains("keep its address"), "{error}");
    assert!(
        buffers
            .iter()
            .all(|buffer| buffer.tier() == Some(Tier::Device))
    );
}

#[test]
fn sleep_waits_for_work_before_the_memory_goes() {
    on_sim(Sim::builder(), |sim, builder| {
        let rig = Rig::new(builder);
        let buffer = rig.stream.alloc_spillable(sleeper(4 * M, "cache")).unwrap();
        sim.work(
            rig.stream.raw(),
            buffer.pin_mut(&rig.stream).unwrap().address(),
            4 * M,
        );
        rig.device.sleep("cache", Contents::Discard).unwrap();
        assert_eq!((sim.pending(), sim.held_bytes()), (0, 0));
    });
}

#[test]
fn a_backend_with_no_pages_says_so() {
    on_sim(Sim::builder().pages(false), |_, builder| {
        let (rig, refusal) = (Rig::new(builder), Error::Unsupported("pages"));
        assert_eq!(
            rig.stream.alloc_spillable(sleeper(M, "t")).unwrap_err(),
            refusal
        );
        assert_eq!(rig.device.sleep("t", Contents::Keep), Err(refusal));
        assert_eq!(rig.device.wake("t"), Err(refusal));
    });
}

#[test]
fn a_wake_passes_over_a_buffer_that_is_still_being_allocated() {
    let hog = Arc::new(Mutex::new(None::<Buffer>));
    let theirs = hog.clone();
    // The handler runs in the middle of the allocation, as another thread could.
    let rig = Rig::new(host().limit(4 * M).on_shortage(move |_| {
        let hog = theirs.lock().unwrap().take();
        let device = hog.map(|hog| hog.device());
        device.is_some_and(|device| device.wake("model").is_ok())
    }));
    *hog.lock().unwrap() = Some(rig.stream.alloc(4 * M).unwrap());
    let buffer = rig.filled(sleeper(2 * M, "model"), 1);
    let pin = buffer.pin(&rig.stream).unwrap();
    assert_eq!(Some(pin.address()), buffer.kept_address());
}
