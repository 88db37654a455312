//! The stand-in driver fails a test for any race, early free or call on a dead stream.

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, DeviceSlice, DriverError, result};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs, thread};
use stowmem::{Budget, Device, Error, MIB, Request, View, cuda::Cuda, cudarc::Pool, host::Host};
use stowmem_standin::{Feature, Live, run};

const BLOCK: usize = 2 * MIB as usize;

/// A pool with room for `blocks`, and two streams.
fn rig(blocks: u64) -> (Pool, Arc<CudaStream>, Arc<CudaStream>) {
    let context = CudaContext::new(0).unwrap();
    let pool = Pool::with_settings(&context, |device| device.limit(blocks * BLOCK as u64));
    let stream = || context.new_stream().unwrap();
    (pool.unwrap(), stream(), stream())
}

#[test]
fn copies_are_ordered_across_streams_of_every_kind() {
    run(|standin| {
        let (pool, first, second) = rig(2);
        let context = first.context().clone();
        let mut values = pool.alloc_zeros::<u32>(&first, 4).unwrap();
        let streams = [
            first,
            second,
            context.default_stream(),
            context.per_thread_stream(),
        ];
        for (index, stream) in streams.iter().enumerate() {
            let mut one = values.view_mut(index..=index).unwrap();
            stream.memcpy_htod(&[index as u32 + 1], &mut one).unwrap();
        }
        let mut theirs = streams[1].alloc_zeros::<u32>(3).unwrap();
        streams[1]
            .memcpy_dtod(&values.view(1..).unwrap(), &mut theirs)
            .unwrap();
        assert_eq!(streams[1].clone_dtoh(&theirs).unwrap(), [2, 3, 4]);
        assert_eq!(streams[0].clone_dtoh(&values).unwrap(), [1, 2, 3, 4]);
        drop((theirs, values, streams, pool, context));
        assert_eq!(standin.live(), Live::default());
    });
}

#[test]
fn streams_that_the_pool_was_given_wait_for_each_other_on_the_device() {
    run(|standin| {
        let (pool, first, second) = rig(2);
        let mut copy = pool.alloc_zeros::<u8>(&second, BLOCK).unwrap();
        let host_waits = standin.calls("cuCtxSynchronize");
        let stall = standin.stall(first.cu_stream() as u64);
        let mut source = pool.alloc_zeros::<u8>(&first, BLOCK).unwrap();
        let to = source.writes(&first).unwrap();
        // SAFETY: it stands for a kernel that fills the whole slice.
        unsafe { result::memset_d8_async(to.address(), 7, BLOCK, first.cu_stream()) }.unwrap();
        second.memcpy_dtod(&source, &mut copy).unwrap();
        assert_eq!(standin.calls("cuCtxSynchronize"), host_waits);
        drop((source, stall));
        // This is the source's memory again, which must not be zeroed under the copy.
        let _next = pool.alloc_zeros::<u8>(&first, BLOCK).unwrap();
        assert!(second.clone_dtoh(&copy).unwrap() == vec![7; BLOCK]);
    });
}

#[test]
fn streams_may_be_dropped_before_the_memory_and_do_not_pile_up() {
    run(|standin| {
        let (pool, first, _) = rig(1);
        for _ in 0..20 {
            let stream = || first.context().new_stream().unwrap();
            let mut values = pool.alloc_zeros::<u8>(&stream(), BLOCK).unwrap();
            stream().memset_zeros(&mut values).unwrap();
        }
        assert!(standin.live().streams <= 2);
    });
}

#[test]
fn a_budgeted_buffer_becomes_a_slice_if_it_holds_whole_values() {
    run(|_| {
        let (pool, first, _) = rig(1);
        let budget = Budget::new("tenant", 256).unwrap();
        let request = Request::new(8).budget(&budget).zeroed();
        let buffer = pool.stream(&first).unwrap().alloc(request).unwrap();
        for range in [0..6, 1..5] {
            let refused = pool.slice::<f32, _>(&first, buffer.view(range).unwrap());
            assert!(matches!(refused, Err(Error::InvalidArgument(_))));
        }
        let other = Pool::new(first.context()).unwrap();
        let refused = other.slice::<f32, _>(&first, View::from(&buffer));
        assert_eq!(refused.unwrap_err(), Error::ForeignHandle);

        let values = pool.slice::<f32, _>(&first, buffer).unwrap();
        assert_eq!((values.len(), budget.used_bytes()), (2, 256));
        assert!(values.view(..=usize::MAX).is_err() && values.view(3..).is_err());
        assert!(pool.alloc_zeros::<u64>(&first, usize::MAX / 4).is_err());
    });
}

#[test]
fn a_use_on_another_devices_stream_is_ordered_by_the_host() {
    run(|standin| {
        standin.withhold(Feature::VirtualMemory);
        let context = CudaContext::new(0).unwrap();
        let (pool, here) = (Pool::new(&context).unwrap(), context.new_stream().unwrap());
        let there = CudaContext::new(1).unwrap().new_stream().unwrap();
        // The driver lets a peer's stream use the memory, so nothing refuses these calls.
        Cuda::open(0).unwrap().add_peer(1).unwrap();
        let mut values = pool.alloc_zeros::<u8>(&here, BLOCK).unwrap();
        assert!(there.clone_dtoh(&values).unwrap() == vec![0; BLOCK]);
        there.memcpy_htod(&vec![7; BLOCK], &mut values).unwrap();
        assert!(here.clone_dtoh(&values).unwrap() == vec![7; BLOCK]);
        there.memset_zeros(&mut values).unwrap();
        drop((values, pool));
        assert_eq!(there.context().check_err(), Ok(()));
    });
}

#[test]
fn settings_cannot_put_another_backend_under_the_pool() {
    run(|_| {
        let context = CudaContext::new(0).unwrap();
        let other_gpu = Device::builder(Cuda::open(1).unwrap());
        for other in [other_gpu, Device::builder(Host::new())] {
            let pool = Pool::with_settings(&context, |_| other);
            assert_eq!(pool.unwrap_err(), Error::ForeignHandle);
        }
    });
}

#[test]
fn a_slice_may_be_empty() {
    run(|_| {
        let (pool, first, _) = rig(1);
        let values = pool.alloc_zeros::<u32>(&first, 0).unwrap();
        assert!(first.clone_dtoh(&values).unwrap().is_empty());
    });
}

#[test]
fn a_use_that_cannot_be_tracked_is_an_error() {
    run(|_| {
        let (pool, first, _) = rig(1);
        let mut values = pool.alloc_zeros::<u8>(&first, 8).unwrap();
        let elsewhere = CudaContext::new(1).unwrap().default_stream();
        assert_eq!(values.reads(&elsewhere).unwrap_err(), Error::ForeignHandle);
        assert_eq!(pool.stream(&elsewhere).unwrap_err(), Error::ForeignHandle);

        first
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .unwrap();
        first.memset_zeros(&mut values).unwrap();
        let refusal = DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        assert_eq!(first.context().check_err(), Err(refusal));
        // SAFETY: the stream is being captured.
        let ended =
            unsafe { sys::cuStreamEndCapture(first.cu_stream(), &mut std::ptr::null_mut()) };
        assert_eq!(ended, CUresult::CUDA_SUCCESS);
    });
}

/// cudarc prefers `libcuda.so`, and the backend alone takes `libcuda.so.1`. Here they are two drivers.
#[test]
fn the_backend_calls_the_library_that_cudarc_loaded() {
    if env::var_os("TWO_DRIVERS").is_some() {
        let context = CudaContext::new(1).unwrap();
        let cuda = Cuda::from_cudarc(&context).unwrap();
        assert_eq!(cuda.ordinal(), 1);
        let free_bytes = cuda.free_bytes().unwrap();
        let _theirs = context.default_stream().alloc_zeros::<u8>(BLOCK).unwrap();
        assert_eq!(cuda.free_bytes().unwrap(), free_bytes - BLOCK as u64);
        return;
    }
    let (program, drivers) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    for name in ["libcuda.so", "libcuda.so.1"] {
        let standin = program.with_file_name("libstowmem_standin.so");
        fs::copy(standin, drivers.path().join(name)).unwrap();
    }
    let child = Command::new(program)
        .args([thread::current().name().unwrap(), "--exact"])
        .env("TWO_DRIVERS", "")
        .env("LD_LIBRARY_PATH", drivers.path())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&child.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
}
