//! Typed buffers, their parts, uploads that don't block, and resizes that move.

use crate::{ends, on_sim};
use stowmem::host::Host;
use stowmem::sim::{Fault, Sim};
use stowmem::{Array, Budget, Device, Error, GIB, KIB, MIB, Request};

#[test]
fn lengths_and_ranges_count_values() {
    on_sim(GIB, |_, _, a, _| {
        let mut array = a.alloc_array::<[u16; 3]>(4).unwrap();
        a.upload(&mut array, &[[1u16; 3], [2; 3], [3; 3], [4; 3]])
            .unwrap();
        a.fill(array.view_mut(1..=2).unwrap(), 0).unwrap();
        assert_eq!(array.to_vec(&a).unwrap(), [[1; 3], [0; 3], [0; 3], [4; 3]]);
        let out_of_bounds = Error::OutOfBounds {
            start: 3,
            end: 5,
            len: 4,
        };
        assert_eq!(array.view(3..5).unwrap_err(), out_of_bounds);
        assert!(array.split_off(5).is_err() && array.split_off(4).unwrap().is_empty());

        assert!(matches!(
            a.alloc_array::<u64>(u64::MAX / 4),
            Err(Error::SizeOverflow { .. })
        ));
        assert!(matches!(
            a.alloc_array::<[u8; 0]>(1),
            Err(Error::InvalidArgument(_))
        ));
        assert_eq!(
            Array::<u32>::try_from(a.alloc(6).unwrap())
                .unwrap_err()
                .value
                .len(),
            6
        );
        assert_eq!(a.alloc_array::<u32>(0).unwrap().to_vec(&a).unwrap(), []);
    });
}

#[test]
fn parts_come_after_the_wholes_work_and_the_memory_outlives_theirs() {
    for len in [KIB, 2 * MIB] {
        on_sim(2 * MIB, |sim, device, a, b| {
            let mut first = a.alloc_array::<u8>(len).unwrap();
            b.fill(&mut first, 1).unwrap();
            let (mut second, c) = (first.split_off(3).unwrap(), device.new_stream().unwrap());
            c.fill(&mut second, 2).unwrap();
            a.fill(&mut first, 3).unwrap();
            assert_eq!(sim.host_waits(), 0);
            drop((second, first));
            let mut next = a.alloc(2 * MIB).unwrap();
            a.fill(&mut next, 4).unwrap();
            assert_eq!(ends(&a, &next), [4, 4]);
        });
    }
}

#[test]
fn threads_write_the_parts_of_one_array() {
    let device = Device::new(Host::new()).unwrap();
    let mut rest = device
        .default_stream()
        .alloc_array::<u32>(100 * 1001)
        .unwrap();
    let threads = Vec::from_iter((0..100u32).rev().map(|index| {
        let (mut part, stream) = (
            rest.split_off(u64::from(index) * 1001).unwrap(),
            device.new_stream().unwrap(),
        );
        std::thread::spawn(move || {
            stream.queue_upload(&mut part, &[index; 1001]).unwrap();
            (index, part)
        })
    }));
    let parts = Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap()));
    assert!(
        parts
            .iter()
            .all(|(index, part)| part.as_slice().unwrap() == [*index; 1001])
    );
    drop((parts, rest));
    assert_eq!(device.stats().buffers, 0);
}

#[test]
fn a_queued_upload_neither_blocks_nor_keeps_the_callers_slice() {
    on_sim(GIB, |sim, device, a, b| {
        let mut arrays = [(); 3].map(|()| a.alloc_array::<u16>(300).unwrap());
        for (value, array) in (1u16..).zip(&mut arrays) {
            a.queue_upload(array, &[value; 300]).unwrap();
        }
        assert_eq!((sim.host_waits(), a.is_idle()), (0, Ok(false)));
        assert!(matches!(
            a.queue_upload(&mut arrays[0], &[0u8]),
            Err(Error::LengthMismatch { .. })
        ));
        assert_eq!(
            arrays.each_ref().map(|it| it.to_vec(&b).unwrap()),
            [[1; 300], [2; 300], [3; 300]]
        );
        device.host_memory().unwrap().trim(0).unwrap();
        assert_eq!(device.host_memory().unwrap().stats().held_bytes, 0);
    });
}

#[test]
fn queued_uploads_wait_for_one_another_within_the_limit_on_host_memory() {
    on_sim(GIB, |sim, device, a, _| {
        let host = device.host_memory().unwrap();
        host.held_budget().set_limit(4 * MIB);
        let mut arrays = [(); 20].map(|()| a.alloc_array::<u8>(MIB).unwrap());
        for (byte, array) in (0u8..).zip(&mut arrays) {
            a.queue_upload(array, &vec![byte; MIB as usize]).unwrap();
            assert_eq!(sim.host_waits() > 0, byte >= 4);
        }
        assert_eq!(host.stats().peak_held_bytes, 4 * MIB);
        for (byte, array) in (0..).zip(&arrays) {
            assert_eq!(ends(&a, array), [byte; 2]);
        }
    });
}

#[test]
fn blocking_copies_need_no_room_in_host_memory() {
    let sim = Sim::builder().host_capacity(0).build().unwrap();
    let stream = Device::new(sim).unwrap().new_stream().unwrap();
    let mut array = stream.alloc_array::<u8>(2).unwrap();
    assert!(
        stream
            .queue_upload(&mut array, &[1u8, 2])
            .unwrap_err()
            .is_out_of_memory()
    );
    stream.upload(&mut array, &[1u8, 2]).unwrap();
    assert_eq!(array.to_vec(&stream).unwrap(), [1, 2]);
}

#[test]
fn a_buffer_moves_only_when_it_must_and_keeps_its_tag_and_budget() {
    on_sim(GIB, |_, device, a, b| {
        let tenant = Budget::new("tenant", 8 * MIB).unwrap();
        let mut buffer = a
            .alloc(Request::new(MIB).tag("kv").budget(&tenant))
            .unwrap();
        a.fill(&mut buffer, 7).unwrap();
        let address = buffer.address();
        b.reallocate(&mut buffer, 2 * MIB).unwrap();
        assert_eq!(buffer.address(), address);

        let _neighbour = a.alloc(MIB).unwrap();
        assert!(matches!(
            a.reallocate(&mut buffer, 7 * MIB),
            Err(Error::OverLimit { .. })
        ));
        a.reallocate(&mut buffer, 3 * MIB).unwrap();
        assert_ne!(buffer.address(), address);
        assert_eq!(ends(&b, buffer.view(..MIB).unwrap()), [7, 7]);
        assert_eq!(
            (
                tenant.used_bytes(),
                device.tags()[0].handed_out_bytes.current
            ),
            (3 * MIB, 3 * MIB)
        );

        a.reallocate(&mut buffer, Request::new(4 * MIB).zeroed())
            .unwrap();
        assert_eq!(ends(&b, &buffer), [7, 0]);
        for len in [0, 256] {
            a.reallocate(&mut buffer, len).unwrap();
            assert_eq!((buffer.len(), tenant.used_bytes()), (len, len));
        }
        assert!(matches!(
            a.reallocate(&mut buffer, Request::new(1).align(3)),
            Err(Error::BadAlignment { .. })
        ));
    });
}

#[test]
fn arrays_match_vectors_through_splits_resizes_and_failures() {
    for seed in 0..20 {
        on_sim(GIB, |sim, _, a, b| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut all = vec![(a.alloc_array::<u32>(0).unwrap(), Vec::new())];
            for _ in 0..80 {
                let (stream, index) = ([&a, &b][rng.usize(..2)], rng.usize(..all.len()));
                let (array, expected) = &mut all[index];
                match rng.u8(..5) {
                    0 => {
                        let len = rng.usize(..=expected.len());
                        let part = (
                            array.split_off(len as u64).unwrap(),
                            expected.split_off(len),
                        );
                        all.push(part);
                    }
                    1 => assert_eq!(array.to_vec(stream).unwrap(), *expected),
                    2 if index > 0 => drop(all.remove(index)),
                    _ => {
                        let (old, len) = (expected.len(), rng.usize(..3000));
                        sim.inject(Fault::nth(rng.u64(..12)));
                        let outcome = array.resize(stream, len as u64);
                        assert!(sim.clear_faults() || outcome.is_ok());
                        if outcome.is_ok() {
                            expected.resize_with(len, || rng.u32(..));
                            let new = array.view_mut(old.min(len) as u64..).unwrap();
                            stream.queue_upload(new, &expected[old.min(len)..]).unwrap();
                        }
                    }
                }
            }
            all.iter()
                .for_each(|(array, expected)| assert_eq!(array.to_vec(&a).unwrap(), *expected));
        });
    }
}

#[test]
fn a_view_names_its_region_and_offset() {
    let builder = || Device::builder(Sim::builder().pages(false).build().unwrap());
    let stream = builder()
        .region_bytes(16 * MIB)
        .build()
        .unwrap()
        .new_stream()
        .unwrap();
    let buffers = [(); 2].map(|()| stream.alloc(MIB).unwrap());
    let (region, offset) = buffers[1].view(5..).unwrap().region().unwrap();
    assert_eq!((region.size, offset), (16 * MIB, MIB + 5));
    assert_eq!(buffers[0].region(), Some((region, 0)));
    assert_eq!(stream.alloc(0).unwrap().region(), None);

    let size_and_offset = |buffer: &stowmem::Buffer| {
        buffer
            .region()
            .map(|(region, offset)| (region.size, offset))
    };
    let own = builder()
        .own_regions(true)
        .build()
        .unwrap()
        .new_stream()
        .unwrap();
    let paged = Device::new(Sim::new()).unwrap().new_stream().unwrap();
    for (stream, request) in [
        (own, Request::new(KIB)),
        (paged.clone(), Request::new(KIB).own_region()),
    ] {
        let buffers = [(); 2].map(|()| stream.alloc(request).unwrap());
        assert_eq!(buffers.each_ref().map(size_and_offset), [Some((KIB, 0)); 2]);
    }
    assert_eq!(paged.alloc(KIB).unwrap().region(), None);
}

#[test]
fn a_read_waits_for_work_on_an_arrays_address() {
    on_sim(GIB, |sim, _, a, b| {
        let mut array = a.alloc_array::<u8>(MIB).unwrap();
        a.fill(&mut array, 1).unwrap();
        sim.work(a.raw(), array.address(), MIB);
        array.to_vec(&b).unwrap();
        assert_eq!(sim.pending(), 0);
    });
}

#[test]
fn a_move_keeps_the_alignment() {
    on_sim(GIB, |_, _, a, _| {
        let mut buffer = a.alloc(Request::new(KIB).align(64 * KIB)).unwrap();
        for len in [3 * KIB, 5 * KIB] {
            let before = buffer.address();
            a.reallocate(&mut buffer, Request::new(len).zeroed())
                .unwrap();
            assert!(buffer.address() != before && buffer.address() % (64 * KIB) == 0);
        }
    });
}
