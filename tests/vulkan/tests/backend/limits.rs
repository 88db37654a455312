//! A driver's limits and failures.

use crate::contract::lacks;
use crate::handles::bytes;
use crate::pretend::{driver, on_pretended_device};
use ash::vk;
use std::sync::mpsc::channel;
use std::time::Duration;
use stowmem::host::Host;
use stowmem::{Backend, Budget, Device, Error, KIB, MIB, RawStream, Request};
use stowmem_vulkan::{Use, Vulkan};
use stowmem_vulkan_tests::{on_device, run};

#[test]
fn nothing_is_allocated_past_the_drivers_budget() {
    on_pretended_device(|rig| {
        let vulkan = rig.join(Vulkan::builder().pages(false));
        for budget_bytes in [MIB, 20 * MIB] {
            driver(|it| it.budget_bytes = Some(budget_bytes));
            assert_eq!(vulkan.available_bytes(), Some(budget_bytes));
        }
        let device = Device::new(vulkan).unwrap();
        let _first = device.default_stream().alloc(16 * MIB).unwrap();
        assert!(
            device
                .default_stream()
                .alloc(16 * MIB)
                .unwrap_err()
                .is_shortage()
        );
        assert!(driver(|it| it.allocations.iter().sum::<u64>()) <= 20 * MIB);
        driver(|it| it.budget_bytes = Some(40 * MIB));
        device.default_stream().alloc(16 * MIB).unwrap();
    });
}

#[test]
fn the_memory_runs_out_before_the_allocations_do() {
    for pages in [false, true] {
        on_pretended_device(|rig| {
            let settings = Vulkan::builder().capacity(128 * MIB).max_allocations(8);
            let vulkan = rig.join(settings.pages(pages && rig.handles.has_sparse_buffers));
            let device = Device::new(vulkan).unwrap();
            let buffers = Vec::from_iter(std::iter::from_fn(|| {
                device.default_stream().alloc(MIB).ok()
            }));
            assert!(buffers.len() >= 120, "{}", buffers.len());
            assert!(driver(|it| std::mem::take(&mut it.allocations)).len() <= 8);
        });
    }
}

#[test]
fn a_driver_that_is_out_of_memory_costs_nothing() {
    on_pretended_device(|rig| {
        let device = Device::new(rig.join(Vulkan::builder().capacity(64 * MIB))).unwrap();
        let stream = device.default_stream();
        let mut buffer = stream.alloc(Request::new(MIB).zeroed()).unwrap();
        driver(|it| it.failure = Some(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY));
        assert!(stream.alloc(48 * MIB).unwrap_err().is_out_of_memory());
        assert!(!stream.fill(&mut buffer, 1).unwrap_err().is_ruin());
        driver(|it| it.failure = None);
        assert!(bytes(stream, &buffer) == [0; MIB as usize]);
        stream.alloc(48 * MIB).unwrap();
        device.check().unwrap();
    });
}

#[test]
fn a_lost_device_is_ruin_and_drops_stay_quiet() {
    for capacity in [64 * MIB, u64::MAX] {
        on_pretended_device(|rig| {
            let device = Device::new(rig.join(Vulkan::builder().capacity(capacity))).unwrap();
            let stream = device.new_stream().unwrap();
            let mut buffer = stream.alloc(Request::new(MIB).zeroed()).unwrap();
            driver(|it| it.failure = Some(vk::Result::ERROR_DEVICE_LOST));
            let first = stream.fill(&mut buffer, 1);
            driver(|it| it.failure = None);
            let outcomes = [
                first,
                stream.fill(&mut buffer, 1),
                stream.synchronize(),
                stream.alloc(32 * MIB).map(drop),
                device.new_stream().map(drop),
            ];
            assert!(
                outcomes
                    .iter()
                    .all(|it| it.is_err_and(|error| error.is_ruin())),
                "{outcomes:?}"
            );
        });
    }
}

#[test]
fn a_lost_device_frees_nothing_under_a_running_task() {
    for is_foreign in [false, true] {
        on_pretended_device(|rig| {
            let vulkan = rig.join(Vulkan::builder());
            let stream = Device::new(vulkan.clone()).unwrap().new_stream().unwrap();
            let owner = match is_foreign {
                true => Device::new(Host::new()),
                false => Device::new(vulkan.for_use(Use::Upload)),
            };
            let mut lent = owner.unwrap().default_stream().alloc(4 * MIB).unwrap();
            let (report, reports) = channel();
            let task = move |[]: [&[u8]; 0], [bytes]: [&mut [u8]; 1]| {
                report.send("started").unwrap();
                std::thread::sleep(Duration::from_millis(200));
                bytes.fill(1);
                report.send("ended").unwrap();
            };
            stream
                .run_with([], [lent.view_mut(..).unwrap()], task)
                .unwrap();
            assert_eq!(reports.recv(), Ok("started"));
            driver(|it| it.failure = Some(vk::Result::ERROR_DEVICE_LOST));
            assert!(vulkan.signal(RawStream::DEFAULT).unwrap_err().is_ruin());
            drop(lent);
            drop(stream);
            assert_eq!(reports.try_recv(), Ok("ended"));
        });
    }
}

#[test]
fn a_page_is_never_too_large_to_allocate() {
    on_device(|rig| {
        let pages = rig.handles.has_sparse_buffers;
        for settings in [
            Vulkan::builder().capacity(KIB),
            Vulkan::builder().capacity(MIB).pages(pages),
            Vulkan::builder().capacity(3 * MIB).max_allocations(1),
            Vulkan::builder().max_allocations(4).pages(pages),
        ] {
            let device = Device::new(rig.join(settings)).unwrap();
            let outcome = device.default_stream().alloc(KIB);
            assert!(outcome.is_ok(), "{settings:?}: {outcome:?}");
        }
    });
}

#[test]
fn memory_that_is_not_coherent_is_flushed_in_whole_atoms() {
    on_pretended_device(|rig| {
        let download = rig.join(Vulkan::builder()).for_use(Use::Download);
        let access = download.host_access().unwrap();
        assert!(!access.is_coherent());
        let region = download.acquire(KIB.into()).unwrap();
        // SAFETY: the ranges are in the region, which no work uses.
        unsafe {
            access.flush(region.address + 257, 510).unwrap();
            access.invalidate(region.address + 1, 1022).unwrap();
        }
        driver(|it| {
            assert_eq!(
                (&*it.flushed, &*it.invalidated),
                (&[(256, 512)][..], &[(0, 1024)][..])
            )
        });
        stowmem_testkit::check_backend(&download).unwrap();
    });
}

#[test]
fn a_device_with_no_optional_feature_keeps_the_contract() {
    on_device(|rig| {
        (
            rig.handles.has_device_addresses,
            rig.handles.has_sparse_buffers,
        ) = (false, false);
        assert!(lacks(&rig.join(Vulkan::builder().capacity(64 * MIB))).contains(&"pages"));
        // SAFETY: the handles outlive the call.
        let insisting = unsafe { Vulkan::builder().pages(true).join(rig.handles.clone(), ()) };
        assert!(matches!(insisting, Err(Error::Unsupported(_))));
    });
}

#[test]
fn budgets_and_recording_work_unchanged() {
    run(true, |vulkan| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let builder = Device::builder(vulkan).record(stowmem::Recording::to_file(log.path()));
        let (device, tenant) = (
            builder.build().unwrap(),
            Budget::new("tenant", 3 * MIB).unwrap(),
        );
        let request = Request::new(2 * MIB).budget(&tenant);
        let buffer = device.default_stream().alloc(request).unwrap();
        assert!(matches!(
            device.default_stream().alloc(request),
            Err(Error::OverLimit { .. })
        ));
        let row = format!("allocate,{:#x},{}", buffer.address(), 2 * MIB);
        drop((buffer, device));
        assert!(std::fs::read_to_string(log).unwrap().contains(&row));
    });
}

#[test]
fn a_device_invalidates_before_the_host_reads_and_flushes_after_it_writes() {
    on_pretended_device(|rig| {
        let builder = Device::builder(rig.join(Vulkan::builder()).for_use(Use::Download));
        let device = builder
            .limit(2 * MIB)
            .spill_to_dir(std::env::temp_dir())
            .build()
            .unwrap();
        let stream = device.default_stream();
        let counts = || driver(|it| (it.invalidated.len(), it.flushed.len()));
        let mut array = stream.alloc_array::<u8>(512).unwrap();
        stream.fill(&mut array, 1).unwrap();
        assert_eq!(
            (array.as_slice().unwrap(), counts()),
            (&[1; 512][..], (1, 0))
        );
        stream.upload(&mut array, &[2u8; 512]).unwrap();
        assert_eq!(counts(), (2, 1));
        assert!(matches!(array.as_mut_slice(), Err(Error::Unsupported(_))));
        assert!(array.split_off(255).is_err() && array.split_off(256).is_ok());
        drop(array);

        let spilled = stream.alloc_spillable(2 * MIB).unwrap();
        stream
            .fill(&mut spilled.pin_mut(stream).unwrap(), 3)
            .unwrap();
        drop(stream.alloc(Request::new(2 * MIB).zeroed()).unwrap());
        assert!(
            spilled.pin(stream).unwrap().as_slice::<u8>().unwrap() == vec![3; 2 * MIB as usize]
        );
    });
}
