//! The stand-in catches each broken rule, and lets the same calls through when they are
//! made rightly. These tests call it as any program would, through cudarc.

#![cfg(target_os = "linux")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every block is a call into the stand-in, which checks its arguments"
)]

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::*;
use cudarc::driver::sys::{self as cu, CUevent, CUstream};
use std::ptr::{null, null_mut};
use std::time::Duration;
use stowmem_standin::{Fault, Rule, Standin, run};

const PAGE: usize = 2 << 20;

#[track_caller]
fn ok(result: CUresult) {
    assert_eq!(result, CUDA_SUCCESS);
}

#[track_caller]
fn made<T>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut value = std::mem::MaybeUninit::uninit();
    ok(call(value.as_mut_ptr()));
    unsafe { value.assume_init() }
}

/// Checks that exactly this rule has been broken, once, since the last check.
#[track_caller]
fn broke(standin: &dyn Standin, rule: Rule) {
    assert_eq!(standin.take_violation().map(|it| it.rule), Some(rule));
    assert_eq!(standin.take_violation(), None);
}

fn bind(device: i32) {
    unsafe {
        ok(cu::cuCtxSetCurrent(made(|it| {
            cu::cuDevicePrimaryCtxRetain(it, device)
        })))
    }
}

fn new_stream() -> CUstream {
    made(|it| unsafe { cu::cuStreamCreate(it, 1) })
}

fn event_on(stream: CUstream) -> CUevent {
    let event = made(|it| unsafe { cu::cuEventCreate(it, 0) });
    ok(unsafe { cu::cuEventRecord(event, stream) });
    event
}

fn allocate() -> u64 {
    made(|it| unsafe { cu::cuMemAlloc_v2(it, 4096) })
}

fn fill(address: u64, stream: CUstream) -> CUresult {
    unsafe { cu::cuMemsetD8Async(address, 7, 256, stream) }
}

/// Binds device 0, and gives two streams and some memory.
fn start() -> (CUstream, CUstream, u64) {
    bind(0);
    (new_stream(), new_stream(), allocate())
}

/// Reserves four pages, and makes a handle of two. The structures are spelt as words
/// because cudarc's change with the CUDA version.
fn reserve_and_create() -> (u64, u64) {
    let properties = [1_u64, 1, 0, 0];
    (
        made(|it| unsafe { cu::cuMemAddressReserve(it, 4 * PAGE, 0, 0, 0) }),
        made(|it| unsafe { cu::cuMemCreate(it, 2 * PAGE, properties.as_ptr().cast(), 0) }),
    )
}

fn map_and_open(address: u64, handle: u64) {
    ok(unsafe { cu::cuMemMap(address, 2 * PAGE, 0, handle, 0) });
    ok(unsafe { cu::cuMemSetAccess(address, 2 * PAGE, [1_u32, 0, 3].as_ptr().cast(), 1) });
}

#[test]
fn a_broken_rule_fails_the_test() {
    let test = || run(|_| _ = unsafe { cu::cuMemFree_v2(4096) });
    // In the child, where the body runs, nothing panics.
    match std::panic::catch_unwind(test).map_err(|panic| panic.downcast::<String>().unwrap()) {
        Ok(()) => assert!(std::env::var_os("STANDIN_TEST").is_some()),
        Err(message) => assert!(message.contains("cuMemFree broke the rule NoContext")),
    }
}

#[test]
fn work_lags_and_a_stall_holds_it_back() {
    run(|standin| unsafe {
        let (a, b, _) = start();
        let host: *mut u8 = made(|it| cu::cuMemHostAlloc(it, 4096, 0)).cast();
        host.write(0);
        let stall = standin.stall(a as u64);
        ok(fill(host as u64, a));
        ok(cu::cuStreamWaitEvent(b, event_on(a), 0));
        std::thread::sleep(Duration::from_millis(5));
        assert_eq!(
            (cu::cuStreamQuery(b), host.read()),
            (CUDA_ERROR_NOT_READY, 0)
        );
        drop(stall);
        ok(cu::cuStreamSynchronize(b));
        assert_eq!(host.read(), 7);

        standin.set_lag(Duration::from_secs(3600));
        assert_eq!(cu::cuEventQuery(event_on(a)), CUDA_ERROR_NOT_READY);
    });
}

#[test]
fn a_dead_stream_is_caught_until_its_handle_names_another() {
    run(|standin| unsafe {
        let (a, _, memory) = start();
        let id = made(|it| cu::cuStreamGetId(a, it));
        ok(cu::cuStreamDestroy_v2(a));
        assert_eq!(fill(memory, a), CUDA_ERROR_INVALID_HANDLE);
        broke(standin, Rule::DeadHandle);
        assert_eq!(new_stream(), a);
        assert_ne!(made(|it| cu::cuStreamGetId(a, it)), id);
    });
}

#[test]
fn dead_events_and_double_frees_are_caught() {
    run(|standin| unsafe {
        let (a, _, memory) = start();
        let (event, (_, handle)) = (event_on(a), reserve_and_create());
        let frees: [&dyn Fn() -> CUresult; 3] = [
            &|| cu::cuEventDestroy_v2(event),
            &|| cu::cuMemFree_v2(memory),
            &|| cu::cuMemRelease(handle),
        ];
        for free in frees {
            ok(free());
            assert_ne!(free(), CUDA_SUCCESS);
            broke(standin, Rule::DeadHandle);
        }
    });
}

#[test]
fn memory_may_go_only_once_its_work_is_known_to_have_ended() {
    run(|standin| unsafe {
        let (a, _, memory) = start();
        ok(fill(memory, a));
        std::thread::sleep(Duration::from_millis(5));
        ok(cu::cuMemFree_v2(memory));
        broke(standin, Rule::FreedInUse);

        let (address, handle) = reserve_and_create();
        map_and_open(address, handle);
        ok(fill(address, a));
        ok(cu::cuMemUnmap(address, 2 * PAGE));
        broke(standin, Rule::FreedInUse);

        map_and_open(address, handle);
        ok(fill(address, a));
        ok(cu::cuEventSynchronize(event_on(a)));
        ok(cu::cuMemUnmap(address, 2 * PAGE));
    });
}

#[test]
fn unordered_streams_race_even_through_another_address() {
    run(|standin| unsafe {
        let (a, b, _) = start();
        let (address, handle) = reserve_and_create();
        let alias = address + 2 * PAGE as u64;
        map_and_open(address, handle);
        map_and_open(alias, handle);
        ok(fill(address, a));
        ok(fill(alias + 256, b));
        assert_eq!(standin.take_violation(), None);
        ok(fill(alias, b));
        broke(standin, Rule::Race);

        ok(cu::cuStreamWaitEvent(a, event_on(b), 0));
        ok(fill(address + 256, a));
        ok(cu::cuCtxSynchronize());
        for reader in [a, b] {
            ok(cu::cuMemcpyDtoDAsync_v2(allocate(), address, 256, reader));
        }
    });
}

#[test]
fn pool_memory_is_ordered_by_its_stream() {
    run(|standin| unsafe {
        let (a, b, _) = start();
        let memory = made(|it| cu::cuMemAllocAsync(it, 4096, a));
        ok(fill(memory, b));
        broke(standin, Rule::Race);
        ok(cu::cuMemFreeAsync(memory, a));
        broke(standin, Rule::FreedInUse);

        let memory = made(|it| cu::cuMemAllocAsync(it, 4096, a));
        ok(fill(memory, a));
        ok(cu::cuMemFreeAsync(memory, a));
    });
}

#[test]
fn mappings_are_whole_opened_and_hold_their_memory() {
    run(|standin| unsafe {
        bind(0);
        let (address, handle) = reserve_and_create();
        let refused = |result, rule| {
            assert_eq!(result, CUDA_ERROR_INVALID_VALUE);
            broke(standin, rule);
        };
        refused(
            cu::cuMemMap(address, PAGE, PAGE, handle, 0),
            Rule::BadMapping,
        );
        refused(
            cu::cuMemMap(address + 3 * PAGE as u64, 2 * PAGE, 0, handle, 0),
            Rule::BadMapping,
        );
        refused(fill(address, null_mut()), Rule::Inaccessible);
        ok(cu::cuMemMap(address, 2 * PAGE, 0, handle, 0));
        refused(fill(address, null_mut()), Rule::Inaccessible);
        refused(
            cu::cuMemMap(address + PAGE as u64, 2 * PAGE, 0, handle, 0),
            Rule::BadMapping,
        );
        refused(cu::cuMemUnmap(address, PAGE), Rule::BadMapping);
        refused(cu::cuMemAddressFree(address, 4 * PAGE), Rule::BadMapping);
        refused(
            cu::cuMemAddressReserve(&mut 0, 4096, 0, 0, 0),
            Rule::BadArgument,
        );

        ok(cu::cuMemRelease(handle));
        assert_eq!(standin.held_bytes(0), 2 * PAGE as u64);
        ok(cu::cuMemUnmap(address, 2 * PAGE));
        assert_eq!(standin.held_bytes(0), 0);
    });
}

#[test]
fn devices_keep_their_memory_and_events_to_themselves() {
    run(|standin| unsafe {
        let (a, _, memory) = start();
        let (event, owner) = (event_on(a), made(|it| cu::cuCtxGetCurrent(it)));
        bind(1);
        let other = new_stream();
        assert_ne!(cu::cuEventRecord(event, other), CUDA_SUCCESS);
        broke(standin, Rule::WrongDevice);
        assert_ne!(fill(memory, other), CUDA_SUCCESS);
        broke(standin, Rule::Inaccessible);
        ok(cu::cuCtxEnablePeerAccess(owner, 0));
        ok(fill(memory, other));
    });
}

#[test]
fn a_capture_is_spoilt_by_each_barred_call() {
    run(|standin| unsafe {
        let (a, b, memory) = start();
        let outside = event_on(b);
        let breaches: [(Rule, &dyn Fn() -> CUresult); 6] = [
            (Rule::BarredInCapture, &|| cu::cuMemAlloc_v2(&mut 0, 256)),
            (Rule::BarredInCapture, &|| cu::cuEventQuery(outside)),
            (Rule::WaitedForCapture, &|| cu::cuStreamQuery(a)),
            (Rule::WaitedForCapture, &|| cu::cuCtxSynchronize()),
            (Rule::WaitedForCapture, &|| {
                cu::cuEventSynchronize(event_on(a))
            }),
            (Rule::CrossedCapture, &|| {
                cu::cuStreamWaitEvent(a, outside, 0)
            }),
        ];
        for (rule, breach) in breaches {
            ok(cu::cuStreamBeginCapture_v2(
                a,
                CU_STREAM_CAPTURE_MODE_GLOBAL,
            ));
            ok(fill(memory, a));
            assert_ne!(breach(), CUDA_SUCCESS);
            broke(standin, rule);
            let ended = cu::cuStreamEndCapture(a, &mut null_mut());
            assert_eq!(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
        assert_ne!(cu::cuStreamEndCapture(a, &mut null_mut()), CUDA_SUCCESS);
        broke(standin, Rule::BadCapture);
    });
}

#[test]
fn a_forked_capture_must_be_joined_and_its_memory_must_outlive_it() {
    run(|standin| unsafe {
        let (a, b, memory) = start();
        let fork = || {
            ok(cu::cuStreamBeginCapture_v2(
                a,
                CU_STREAM_CAPTURE_MODE_RELAXED,
            ));
            ok(cu::cuStreamWaitEvent(b, event_on(a), 0));
            ok(fill(memory, b));
        };
        fork();
        assert_ne!(cu::cuStreamEndCapture(a, &mut null_mut()), CUDA_SUCCESS);
        broke(standin, Rule::CrossedCapture);

        fork();
        ok(cu::cuStreamWaitEvent(a, event_on(b), 0));
        let graph = made(|it| cu::cuStreamEndCapture(a, it));
        let ready = made(|it| cu::cuGraphInstantiateWithFlags(it, graph, 0));
        ok(cu::cuMemFree_v2(memory));
        assert_ne!(cu::cuGraphLaunch(ready, a), CUDA_SUCCESS);
        broke(standin, Rule::Inaccessible);
    });
}

#[test]
fn a_host_function_may_not_call_the_driver() {
    unsafe extern "C" fn meddle(_: *mut std::ffi::c_void) {
        let _ = unsafe { cu::cuInit(0) };
    }
    run(|standin| unsafe {
        let (a, ..) = start();
        ok(cu::cuLaunchHostFunc(a, Some(meddle), null_mut()));
        ok(cu::cuStreamSynchronize(a));
        broke(standin, Rule::CalledFromHostFunction);
    });
}

#[test]
fn a_fault_strikes_the_chosen_calls() {
    run(|standin| unsafe {
        let results = || [(); 3].map(|()| cu::cuInit(0));
        standin.inject(Fault::on("cuInit").after(1).code(2));
        assert_eq!(
            results(),
            [CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS]
        );
        standin.inject(Fault::any().after(1).lasting());
        assert_eq!(
            results(),
            [CUDA_SUCCESS, CUDA_ERROR_UNKNOWN, CUDA_ERROR_UNKNOWN]
        );
        ok(cu::cuGetErrorName(CUDA_ERROR_UNKNOWN, &mut null()));
        assert_eq!(standin.clear_faults(), 3);
        assert_eq!(results(), [CUDA_SUCCESS; 3]);
    });
}

#[test]
fn the_safe_api_of_cudarc_runs_on_it() {
    run(|_| {
        let context = cudarc::driver::CudaContext::new(1).unwrap();
        let stream = context.new_stream().unwrap();
        let numbers = stream.clone_htod(&[1_u32, 2, 3]).unwrap();
        let copy = stream.clone_dtod(&numbers).unwrap();
        assert_eq!(stream.clone_dtoh(&copy).unwrap(), [1, 2, 3]);
    });
}

#[test]
fn the_launcher_puts_the_standin_first_on_the_library_path() {
    let status = std::process::Command::new(env!("CARGO_BIN_EXE_on-standin"))
        .args([
            "sh",
            "-c",
            r#"test -f "${LD_LIBRARY_PATH%%:*}/libcuda.so.1" && exit 7"#,
        ])
        .status();
    assert_eq!(status.unwrap().code(), Some(7));
}
