//! What a pin keeps, alone, in groups and against other threads.

use crate::rig::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, OnceLock, mpsc};
use std::thread;
use stowmem::sim::Sim;
use stowmem::{DeviceBuilder, Error, PinSet, Request, Spillable, Tier};

everywhere!(
    a_pin_that_races_eviction_sees_valid_bytes,
    a_handle_outlives_the_reuse_of_its_memory,
    threads_that_share_buffers_lose_no_write,
);

fn a_pin_that_races_eviction_sees_valid_bytes(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder, 8 * M);
    let (buffer, done) = (rig.filled(8 * M, 0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..8 {
                match rig.device.default_stream().alloc(8 * M) {
                    Err(error) => assert!(error.is_out_of_memory(), "{error}"),
                    Ok(mut plain) => rig.device.default_stream().fill(&mut plain, 0).unwrap(),
                }
                thread::yield_now();
            }
            done.store(true, Relaxed);
        });
        let mut seed = 0;
        while !done.load(Relaxed) || seed == 0 {
            match buffer.pin_mut(&rig.stream) {
                Err(error) => assert!(error.is_out_of_memory(), "{error}"),
                Ok(mut pin) => {
                    assert!(rig.bytes(&pin) == pattern(seed, 8 * M));
                    seed += 1;
                    rig.stream.upload(&mut pin, &pattern(seed, 8 * M)).unwrap();
                }
            }
        }
    });
}

/// There is no reset for a handle to go stale in: it owns its copies, and the device.
fn a_handle_outlives_the_reuse_of_its_memory(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder, 2 * M);
    let old = rig.filled(M, 1);
    old.move_to(Tier::File).unwrap();
    rig.device.trim(0).unwrap();
    let new = rig.filled(M, 2);

    let other = Rig::new(host());
    assert_eq!(old.pin(&other.stream).unwrap_err(), Error::ForeignHandle);
    assert_eq!(
        old.prefetch(&other.stream).wait(),
        Err(Error::ForeignHandle)
    );
    rig.assert_holds(&old, 1);
    rig.assert_holds(&new, 2);
    let pin = old.pin(&rig.stream).unwrap();
    drop(old);
    assert!(rig.bytes(&pin) == pattern(1, M));
}

fn threads_that_share_buffers_lose_no_write(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder.spill_to_host(4 * M), 8 * M);
    let request = |index| match index % 2 {
        0 => Request::new(2 * M),
        _ if rig.device.page_size().is_none() => Request::new(4096),
        _ => Request::new(4096).keep_address(),
    };
    let reserve = |index| rig.stream.spillable_zeros(request(index)).unwrap();
    let counters: Vec<_> = (0..9).map(reserve).collect();
    let count = |seed| {
        let (mut rng, mut added) = (fastrand::Rng::with_seed(seed), 0);
        let stream = rig.device.new_stream().unwrap();
        let mut add = |counter: &Spillable| {
            let (mut pin, mut value) = (counter.pin_mut(&stream)?, [0u64]);
            stream.download(&mut value, pin.view(..8)?)?;
            added += 1;
            stream.upload(pin.view_mut(..8)?, &[value[0] + 1])
        };
        for _ in 0..40 {
            let counter = &counters[rng.usize(..counters.len())];
            let outcome = match rng.u8(..6) {
                0 => counter.move_to(Tier::File),
                1 => counter.prefetch(&stream).wait(),
                _ => add(counter),
            };
            assert!(
                matches!(outcome, Ok(()) | Err(Error::Pinned)),
                "{outcome:?}"
            );
        }
        added
    };
    let added: u64 = thread::scope(|scope| {
        let threads = [1, 2, 3].map(|seed| scope.spawn(move || count(seed)));
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    let value = |counter| u64::from_ne_bytes(rig.read(counter)[..8].try_into().unwrap());
    assert_eq!(counters.iter().map(value).sum::<u64>(), added);
}

#[test]
fn a_pin_outlives_its_guard_until_the_work_ends() {
    for keep_address in [false, true] {
        on_sim(Sim::builder(), |sim, builder| {
            let rig = Rig::with_file(builder, 2 * M);
            let other = rig.device.new_stream().unwrap();
            let request = Request::new(2 * M);
            let request = if keep_address {
                request.keep_address()
            } else {
                request
            };
            let buffer = rig.stream.alloc_spillable(request).unwrap();
            let evict = || {
                rig.stream
                    .fill(&mut rig.stream.alloc(2 * M).unwrap(), 0)
                    .unwrap()
            };

            other.fill(&mut buffer.pin_mut(&other).unwrap(), 5).unwrap();
            evict();
            let pin = buffer.pin(&other).unwrap();
            sim.read_only_work(other.raw(), pin.address(), pin.len());
            drop(pin);
            evict();
            assert!(rig.read(&buffer) == vec![5; 2 * M as usize]);
        });
    }
}

#[test]
fn a_write_pin_is_alone() {
    let rig = Rig::with_file(host(), 2 * M);
    let (buffer, stream) = (rig.filled(M, 0), &rig.stream);
    let reads = [buffer.pin(stream).unwrap(), buffer.pin(stream).unwrap()];
    assert_eq!(buffer.pin_mut(stream).unwrap_err(), Error::Pinned);
    assert_eq!(buffer.move_to(Tier::File), Err(Error::Pinned));
    assert_eq!(buffer.discard(), Err(Error::Pinned));
    drop(reads);
    let write = buffer.pin_mut(stream).unwrap();
    assert_eq!(buffer.pin(stream).unwrap_err(), Error::Pinned);
    assert_eq!(buffer.try_pin_mut(stream).unwrap_err(), Error::Pinned);
    assert_eq!(buffer.prefetch(stream).wait(), Ok(()));
    drop(write);
    let twice = PinSet::new().write(&buffer).read(&buffer);
    assert_eq!(twice.pin(stream).unwrap_err(), Error::Pinned);
    rig.assert_holds(&buffer, 0);
}

#[test]
fn a_group_is_pinned_whole_or_not_at_all() {
    let rig = Rig::with_file(host(), 4 * M);
    let [a, b, c] = [0, 1, 2].map(|seed| rig.filled(2 * M, seed));
    let three = PinSet::new().read(&a).read(&b).write(&c);
    assert!(matches!(
        three.pin(&rig.stream),
        Err(Error::NeverFits { .. })
    ));

    (a.move_to(Tier::File).and(b.move_to(Tier::File))).unwrap();
    let (two, held) = (
        PinSet::new().write(&a).read(&b),
        c.pin(&rig.stream).unwrap(),
    );
    assert!(matches!(two.pin(&rig.stream), Err(Error::AllPinned { .. })));
    assert_eq!((a.tier(), b.tier()), (Some(Tier::File), Some(Tier::File)));
    drop(held);
    let mut pins = two.pin(&rig.stream).unwrap();
    rig.stream
        .copy(&mut pins.writes[0], &pins.reads[0])
        .unwrap();
    drop(pins);
    rig.assert_holds(&c, 2);
    rig.assert_holds(&a, 1);
}

#[test]
fn of_two_groups_that_each_fit_one_always_gets_in() {
    let rig = Rig::with_file(host(), 6 * M);
    let buffers = [0, 1, 2, 3].map(|seed| rig.filled(2 * M, seed));
    let both_tried = Barrier::new(2);
    let pin = |pair: &[Spillable]| {
        let pins = PinSet::new().read(&pair[0]).read(&pair[1]).pin(&rig.stream);
        both_tried.wait();
        pins.is_ok()
    };
    for _ in 0..20 {
        buffers
            .iter()
            .for_each(|buffer| buffer.move_to(Tier::File).unwrap());
        thread::scope(|scope| {
            let other = scope.spawn(|| pin(&buffers[..2]));
            assert_ne!(pin(&buffers[2..]), other.join().unwrap());
        });
    }
}

#[test]
fn a_handler_may_wait_for_a_thread_that_pins_the_same_buffer() {
    static BUFFER: OnceLock<Spillable> = OnceLock::new();
    let (report, reports) = mpsc::channel();
    let is_first = AtomicBool::new(true);
    let builder = host().on_shortage(move |_| {
        if is_first.swap(false, Relaxed) {
            let pin = |buffer: &Spillable| buffer.pin(buffer.device().default_stream()).is_ok();
            report
                .send(thread::spawn(move || BUFFER.get().map(pin)).join().unwrap())
                .unwrap();
        }
        false
    });
    let rig = Rig::with_file(builder, 2 * M);
    let buffer = BUFFER.get_or_init(|| rig.filled(2 * M, 0));
    let _plain = rig.stream.alloc(2 * M).unwrap();
    assert!(buffer.pin(&rig.stream).is_err());
    assert_eq!(reports.try_recv(), Ok(Some(false)));
}

#[test]
fn odd_requests_get_an_answer() {
    let rig = Rig::with_file(host().spill_to_host(4 * M), 8 * M);
    let empty = rig.stream.alloc_spillable(0).unwrap();
    for tier in [Tier::Host, Tier::File, Tier::Device] {
        empty.move_to(tier).unwrap();
        assert!(rig.read(&empty).is_empty());
    }
    empty.discard().unwrap();
    assert_eq!(empty.pin_mut(&rig.stream).unwrap().address(), 0);
    let long_tag = "t".repeat(48);
    for request in [
        Request::new(u64::MAX),
        Request::new(1).align(3),
        Request::new(1).tag(&long_tag),
    ] {
        assert!(rig.stream.spillable_zeros(request).is_err());
        assert!(rig.stream.alloc_spillable(request.keep_address()).is_err());
    }
    let huge = rig.stream.spillable_zeros(u64::MAX - 255).unwrap();
    assert!(huge.pin(&rig.stream).is_err() && huge.move_to(Tier::Host).is_err());

    let (_first, aligned) = (
        rig.stream.alloc(256),
        rig.filled(Request::new(5).align(M).tag("t"), 0),
    );
    aligned.move_to(Tier::File).unwrap();
    assert_eq!(aligned.pin(&rig.stream).unwrap().address() % M, 0);
    assert_eq!(rig.device.tags()[0].blocks.current, 1);
}
