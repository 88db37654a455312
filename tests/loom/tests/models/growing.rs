//! Threads that call the backend outside the device's lock.

use stowmem::sim::{Call, Fault, Sim};
use stowmem::{Buffer, Device, Error, MIB, Request};
use stowmem_loom::{check, on_device, spawn};

const PAGE: u64 = 2 * MIB;

/// Runs `model` on a device that may hold two pages.
fn with_two_pages(model: fn(&Sim, &Device)) {
    check(move || {
        on_device(
            64 * PAGE,
            |it| it.limit(2 * PAGE),
            |sim, device| {
                model(sim, device);
                assert!(sim.peak_held_bytes() <= 2 * PAGE, "the limit was passed");
            },
        )
    });
}

fn race(device: &Device, len: u64) -> [Result<Buffer, Error>; 2] {
    let stream = device.default_stream().clone();
    let other = spawn(move || stream.alloc(len));
    [device.default_stream().alloc(len), other.join().unwrap()]
}

#[test]
fn two_that_fit_together_are_both_served() {
    with_two_pages(|_, device| assert!(race(device, PAGE).iter().all(Result::is_ok)));
}

#[test]
fn of_two_that_fit_only_alone_just_one_is_served() {
    with_two_pages(|_, device| assert_eq!(race(device, 2 * PAGE).iter().flatten().count(), 1));
}

#[test]
fn memory_that_a_failed_growth_had_set_aside_is_not_missed() {
    with_two_pages(|sim, device| {
        sim.inject(Fault::nth(0).of(Call::Map));
        let served = race(device, 2 * PAGE).iter().flatten().count();
        assert_eq!(served, 1, "refused for memory that was only set aside");
    });
}

#[test]
fn memory_that_a_trim_has_set_aside_is_not_missed() {
    with_two_pages(|_, device| {
        drop(device.default_stream().alloc(2 * PAGE).unwrap());
        let theirs = device.clone();
        let trim = spawn(move || theirs.trim(0));
        let outcome = device.default_stream().alloc(2 * PAGE);
        trim.join().unwrap().unwrap();
        assert!(
            outcome.is_ok(),
            "refused for memory that was only set aside"
        );
    });
}

#[test]
fn a_request_that_may_not_block_is_served_or_told_to_come_back() {
    with_two_pages(|_, device| {
        let stream = device.default_stream().clone();
        let other = spawn(move || stream.alloc(PAGE));
        let hasty = device
            .default_stream()
            .alloc(Request::new(PAGE).never_block());
        assert!(matches!(hasty, Ok(_) | Err(Error::WouldBlock { .. })));
        other.join().unwrap().unwrap();
    });
}
