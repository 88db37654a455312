//! Pins, eviction and moves. The device has room for one buffer.

use std::sync::Arc;
use stowmem::sim::Sim;
use stowmem::{
    Budget, Contents, Device, Error, MIB, PinSet, Request, Spillable, Stream, Tier, Wait,
};
use stowmem_loom::{check, check_with, on_device, spawn};

const LEN: u64 = 2 * MIB;

/// Races `rival` against a pin that changes a buffer's first byte from 1 to 2.
fn race(request: Request<'static>, rival: fn(&Sim, &Device) -> Result<(), Error>) {
    let first_byte = |stream: &Stream, buffer: &Spillable| {
        let (pin, mut byte) = (buffer.pin(stream).unwrap(), [0u8]);
        stream.download(&mut byte, pin.view(..1).unwrap()).unwrap();
        byte[0]
    };
    let set = |stream: &Stream, buffer: &Spillable, byte| {
        stream.fill(buffer.pin_mut(stream)?.view_mut(..1)?, byte)
    };
    check(move || {
        on_device(
            LEN,
            |it| it.spill_to_host(LEN),
            |sim, device| {
                let stream = device.new_stream().unwrap();
                let buffer = stream.alloc_spillable(request).unwrap();
                set(&stream, &buffer, 1).unwrap();
                let theirs = (sim.clone(), device.clone());
                let other = spawn(move || rival(&theirs.0, &theirs.1));
                let outcomes = [set(&stream, &buffer, 2), other.join().unwrap()];

                assert!(outcomes.iter().any(Result::is_ok), "{outcomes:?}");
                for error in outcomes.iter().filter_map(|outcome| outcome.err()) {
                    assert!(
                        error.is_out_of_memory() || error == Error::Pinned,
                        "{error}"
                    );
                }
                let expected = if outcomes[0].is_ok() { 2 } else { 1 };
                assert_eq!(first_byte(&stream, &buffer), expected);
                device.synchronize().unwrap();
            },
        );
    });
}

#[test]
fn a_pin_that_races_eviction_loses_no_write() {
    race(Request::new(4096), |sim, device| {
        let (stream, plain) = (device.default_stream(), device.default_stream().alloc(LEN)?);
        sim.work(stream.raw(), plain.address(), LEN);
        Ok(())
    });
}

#[test]
fn a_pin_that_races_sleep_loses_no_write() {
    race(Request::new(4096).tag("t").keep_address(), |_, device| {
        device.sleep("t", Contents::Keep).map(drop)
    });
}

#[test]
fn work_on_a_sparse_buffer_that_races_sleep_loses_no_write() {
    check_with(2, || {
        on_device(
            LEN,
            |it| it.spill_to_host(LEN),
            |_, device| {
                let stream = device.new_stream().unwrap();
                let mut cache = stream.alloc_sparse(Request::new(LEN).tag("t")).unwrap();
                cache.back(&stream, ..2).unwrap();
                stream.fill(cache.view_mut(..2).unwrap(), 1).unwrap();
                let theirs = device.clone();
                let sleeper = spawn(move || theirs.sleep("t", Contents::Keep));
                stream.fill(cache.view_mut(..1).unwrap(), 2).unwrap();
                assert!(matches!(
                    sleeper.join().unwrap(),
                    Ok(_) | Err(Error::Pinned)
                ));

                let mut bytes = [0u8; 2];
                stream
                    .download(&mut bytes, cache.view(..2).unwrap())
                    .unwrap();
                assert_eq!(bytes, [2, 1]);
                device.synchronize().unwrap();
            },
        );
    });
}

#[test]
fn a_pin_that_races_a_lowered_limit_loses_no_write() {
    race(Request::new(4096), |_, device| {
        device.held_budget().set_limit(0);
        device.held_budget().set_limit(LEN);
        Ok(())
    });
}

#[test]
fn an_unpin_that_races_a_waiter_serves_it() {
    check_with(2, || {
        on_device(
            LEN,
            |it| it,
            |_, device| {
                let (stream, budget) = (device.default_stream(), Budget::new("b", 4096).unwrap());
                let buffer = stream.spillable_zeros(Request::new(4096).budget(&budget));
                let buffer = buffer.unwrap();
                let pin = buffer.pin(stream).unwrap();
                let unpinner = spawn(move || drop(pin));
                drop(budget.reserve_async(4096).wait().unwrap());
                unpinner.join().unwrap();
                stowmem::internal::settle(&budget);
                assert_eq!(buffer.tier(), None);
            },
        );
    });
}

#[test]
fn a_page_stays_for_a_buffer_that_arrives_as_its_neighbour_leaves() {
    check(|| {
        on_device(
            LEN,
            |it| it,
            |sim, device| {
                let (stream, request) =
                    (device.default_stream(), Request::new(4096).keep_address());
                let [old, new] = [(); 2].map(|()| stream.spillable_zeros(request).unwrap());
                drop(old.pin(stream).unwrap());
                let dropper = spawn(move || drop(old));
                let pin = new.pin(stream).unwrap();
                dropper.join().unwrap();
                device.trim(0).unwrap();
                assert!(sim.is_backed(pin.address(), 4096));
                drop((pin, new));
                device.synchronize().unwrap();
            },
        );
    });
}

#[test]
fn a_group_that_rolls_back_loses_no_write() {
    check(|| {
        on_device(
            LEN,
            |it| it,
            |_, device| {
                let (stream, budget) = (device.default_stream(), Budget::new("b", 1).unwrap());
                let buffer = stream.spillable_zeros(4096).unwrap();
                let doomed = stream.spillable_zeros(Request::new(4096).budget(&budget));
                let set = PinSet::new().read(&buffer).read(&doomed.unwrap());
                let theirs = stream.clone();
                let writer = spawn(move || {
                    let pin = buffer.pin_mut(&theirs);
                    (pin.and_then(|mut it| theirs.fill(&mut it, 2)), buffer)
                });
                set.pin(stream).unwrap_err();
                let (written, buffer) = writer.join().unwrap();

                let (pin, mut byte) = (buffer.pin(stream).unwrap(), [0u8]);
                stream.download(&mut byte, pin.view(..1).unwrap()).unwrap();
                assert_eq!(byte[0], if written.is_ok() { 2 } else { 0 });
                device.synchronize().unwrap();
            },
        );
    });
}

#[test]
fn a_discard_that_races_eviction_leaves_zeros_and_loses_no_later_write() {
    check(|| {
        on_device(
            LEN,
            |it| it.spill_to_host(LEN),
            |_, device| {
                let stream = device.default_stream();
                let buffer = Arc::new(stream.alloc_spillable(4096).unwrap());
                stream
                    .fill(&mut buffer.pin_mut(stream).unwrap(), 1)
                    .unwrap();
                let theirs = buffer.clone();
                let mover = spawn(move || theirs.move_to(Tier::Host));
                buffer.discard().unwrap();
                let mut pin = buffer.pin_mut(stream).unwrap();
                stream.fill(pin.view_mut(..1).unwrap(), 2).unwrap();
                drop(pin);
                assert!(matches!(mover.join().unwrap(), Ok(()) | Err(Error::Pinned)));

                let (pin, mut bytes) = (buffer.pin(stream).unwrap(), [9u8; 2]);
                stream.download(&mut bytes, pin.view(..2).unwrap()).unwrap();
                assert_eq!(bytes, [2, 0]);
                device.synchronize().unwrap();
            },
        );
    });
}

#[test]
fn the_figures_never_count_a_buffer_beside_the_one_that_took_its_place() {
    check(|| {
        on_device(
            LEN,
            |it| it,
            |_, device| {
                let stream = device.default_stream();
                let [old, new] = [(); 2].map(|()| stream.spillable_zeros(LEN).unwrap());
                drop(old.pin(stream).unwrap());
                let dropper = spawn(move || drop(old));
                let _ = new.pin(stream);
                dropper.join().unwrap();
                assert_eq!(device.spill_stats().device.peak_stored_bytes, LEN);
            },
        );
    });
}
