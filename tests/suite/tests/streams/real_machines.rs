//! What CUDA machines do beyond the manual's simple case, acted out on the stand-in.
#![cfg(target_os = "linux")]

use stowmem::core::backend::Pages;
use stowmem::cuda::{Cuda, Source};
use stowmem::{Backend, Device, Error, GIB, MIB, Request};
use stowmem_standin::{Fault, Live, run};

fn open() -> Device {
    Device::new(Cuda::open(0).unwrap()).unwrap()
}

#[test]
fn a_hopeless_request_fails_in_a_few_calls_when_others_hold_part_of_the_device() {
    run(|standin| {
        standin.set_capacity(0, 4 * GIB);
        let (others, device) = (Cuda::open(0).unwrap(), open());
        let stream = device.default_stream();
        others.create(GIB).unwrap();
        let _kept = stream.alloc(GIB).unwrap();
        // They take more after the heap last asked.
        let late = others.create(GIB).unwrap();
        let before = standin.calls("cuMemCreate");
        let Err(Error::DeviceFull { free_bytes, .. }) = stream.alloc(GIB + GIB / 2) else {
            panic!("it can't fit");
        };
        assert!(free_bytes <= GIB && standin.calls("cuMemCreate") - before <= 2);
        unsafe { others.destroy(late) }.unwrap();
        stream.alloc(2 * GIB).unwrap();
    });
}

#[test]
fn memory_that_others_have_given_back_is_found_by_every_kind_of_request() {
    run(|standin| {
        standin.set_capacity(0, GIB);
        for kind in 0..3 {
            let (others, device) = (Cuda::open(0).unwrap(), open());
            let (theirs, stream) = (others.create(900 * MIB).unwrap(), device.default_stream());
            let mut buffer = stream.alloc(2 * MIB).unwrap();
            unsafe { others.destroy(theirs) }.unwrap();
            match kind {
                0 => drop(stream.alloc(512 * MIB).unwrap()),
                1 => drop(stream.alloc(Request::new(512 * MIB).own_region()).unwrap()),
                _ => stream.resize(&mut buffer, 512 * MIB).unwrap(),
            }
        }
    });
}

#[test]
fn headroom_is_left_for_other_libraries_by_every_kind_of_memory() {
    run(|standin| {
        standin.set_capacity(0, 256 * MIB);
        for source in [Source::Virtual, Source::Plain, Source::Async] {
            let cuda = Cuda::builder(0).source(source).headroom(64 * MIB);
            let cuda = cuda.open().unwrap();
            let device = Device::new(cuda.clone()).unwrap();
            let stream = device.default_stream();
            let buffers: Vec<_> = std::iter::from_fn(|| stream.alloc(8 * MIB).ok()).collect();
            assert_eq!((buffers.len(), cuda.free_bytes()), (24, Ok(64 * MIB)));
            if let Ok(mut sparse) = stream.alloc_sparse(GIB) {
                assert!(
                    sparse
                        .back(stream, ..2 * MIB)
                        .unwrap_err()
                        .is_out_of_memory()
                );
            }
        }
    });
}

#[test]
fn chunks_are_rdma_capable_where_the_device_grants_that() {
    run(|standin| {
        let creates = |device: Device| {
            let before = standin.calls("cuMemCreate");
            let _buffers = [(); 3].map(|()| device.default_stream().alloc(2 * MIB).unwrap());
            standin.calls("cuMemCreate") - before
        };
        assert_eq!((creates(open()), standin.rdma_chunks()), (3, 0));
        for code in [1, 2, 101, 600, 800, 801, 999] {
            standin.offer_rdma(Some(code));
            assert_eq!((creates(open()), standin.rdma_chunks()), (4, 0), "{code}");
        }
        standin.offer_rdma(None);
        assert_eq!((creates(open()), standin.rdma_chunks()), (3, 3));

        // One refusal doesn't end what has worked.
        let cuda = Cuda::open(0).unwrap();
        cuda.create(2 * MIB).unwrap();
        standin.inject(Fault::on("cuMemCreate"));
        let _chunks = [(); 2].map(|()| cuda.create(2 * MIB).unwrap());
        assert_eq!(standin.rdma_chunks(), 5);
    });
}

#[test]
fn not_ready_means_a_full_device_as_under_wsl2() {
    run(|standin| {
        for (source, call) in [
            (Source::Virtual, "cuMemCreate"),
            (Source::Virtual, "cuMemSetAccess"),
            (Source::Plain, "cuMemAlloc"),
        ] {
            let device = Device::new(Cuda::builder(0).source(source).open().unwrap()).unwrap();
            standin.inject(Fault::on(call).code(600).lasting());
            let refusal = device.default_stream().alloc(8 * MIB).unwrap_err();
            assert!(refusal.is_out_of_memory(), "{call}: {refusal}");
            standin.clear_faults();
            device.default_stream().alloc(8 * MIB).unwrap();
        }
        assert_eq!(standin.live(), Live::default());
    });
}

#[test]
fn every_zone_finds_addresses_where_few_can_be_reserved() {
    run(|standin| {
        standin.set_capacity(0, 80 * GIB);
        standin.set_address_limit(8 * GIB);
        let device = open();
        let requests = [
            Request::new(1),
            Request::new(GIB),
            Request::new(GIB).long_lived(),
            Request::new(2 * GIB),
        ];
        let _buffers = requests.map(|request| device.default_stream().alloc(request).unwrap());
        assert!(standin.calls("cuMemAddressReserve") <= 16);
    });
}

#[test]
fn a_row_of_chunks_is_opened_in_one_call() {
    run(|standin| {
        standin.set_capacity(0, 2 * GIB);
        open().default_stream().alloc(64 * MIB).unwrap();
        assert!(standin.calls("cuMemMap") > 1);
        assert_eq!(standin.calls("cuMemSetAccess"), 1);

        let stream = open().new_stream().unwrap();
        let mut sparse = stream.alloc_sparse(GIB).unwrap();
        sparse.back(&stream, 8 * MIB..10 * MIB).unwrap();
        sparse.back(&stream, ..64 * MIB).unwrap();
        assert_eq!(standin.calls("cuMemSetAccess"), 1 + 3);
    });
}

#[test]
fn plain_memory_grows_with_no_free_while_the_device_has_room() {
    run(|standin| {
        standin.set_capacity(0, GIB);
        let device = Device::new(Cuda::builder(0).source(Source::Plain).open().unwrap()).unwrap();
        let stream = device.default_stream();
        for len in (1..=10).map(|step| step * 8 * MIB) {
            drop(stream.alloc(Request::new(len).align(4 * MIB)).unwrap());
            device.synchronize().unwrap();
        }
        assert_eq!(standin.calls("cuMemFree"), 0);
        stream.alloc(900 * MIB).unwrap();
    });
}

#[test]
fn a_device_that_is_only_asked_about_gets_no_context() {
    run(|standin| {
        let cuda = Cuda::open(1).unwrap();
        assert!(cuda.capacity().is_some());
        let device = Device::builder(cuda).spill_to_host(GIB).build().unwrap();
        assert_eq!((device.stats().held_bytes, device.trim(0)), (0, Ok(0)));
        device.check().unwrap();
        drop(device);
        assert_eq!(standin.calls("cuDevicePrimaryCtxRetain"), 0);
    });
}
