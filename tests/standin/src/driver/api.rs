//! The exported functions, as in cuda.h. Handles, addresses and sizes are all `u64`.

#![allow(non_snake_case, reason = "the driver's own names")]

use super::clock::Clock;
use super::engine::Task;
use super::memory::{HOST, Kind, PAGE};
use super::work::{End, Work};
use super::{
    Answer, NOT_SUPPORTED, OUT_OF_MEMORY, Refusal, State, capture, context, require, serve,
};
use crate::{DEVICE_NAME, Feature, Rule};
use std::ffi::{CStr, c_char, c_void};

#[repr(C)]
struct Location {
    kind: u32,
    device: i32,
}

impl Location {
    fn device(&self) -> Answer<usize> {
        require(self.kind == 1, Rule::BadArgument)?;
        context::device(self.device)
    }
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    windows_metadata: u64,
    compression: u8,
    is_rdma_capable: u8,
}

#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

/// Exports functions that pass `$guard` and then run their bodies on the state.
macro_rules! export {
    ($state:ident, $guard:expr; $($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            serve(stringify!($name), |$state| {
                let guard: fn(&mut State) -> Answer = $guard;
                guard($state)?;
                $body
            })
        }
    )*};
}

fn put<T>(out: &mut T, value: T) -> Answer {
    *out = value;
    Ok(())
}

fn describe(code: u32, out: &mut *const c_char) -> Answer {
    let text = match code {
        2 => c"out of memory",
        700 => c"an illegal memory access was encountered",
        0..1000 => c"an error from the stand-in driver",
        _ => return Err(Refusal::Code(1)),
    };
    put(out, text.as_ptr())
}

// These work in a ruined context, and no fault strikes them first.
export! { state, |_| Ok(());
    cuGetErrorName(code: u32, out: &mut *const c_char) { describe(code, out) }
    cuGetErrorString(code: u32, out: &mut *const c_char) { describe(code, out) }
    cuCtxGetCurrent(out: &mut u64) { put(out, context::handle_of(context::current())) }
    cuCtxPushCurrent_v2(handle: u64) { state.context(handle).map(context::push) }
    cuCtxPopCurrent_v2(out: Option<&mut u64>) {
        let top = context::pop().ok_or(Rule::NoContext)?;
        put(out.unwrap_or(&mut 0), context::handle_of(Some(top)))
    }
    cuCtxSetCurrent(handle: u64) {
        let device = (handle != 0).then(|| state.context(handle)).transpose()?;
        context::pop();
        device.into_iter().for_each(context::push);
        Ok(())
    }
    cuThreadExchangeStreamCaptureMode(mode: &mut u32) { capture::exchange_mode(mode) }
    cuDevicePrimaryCtxRelease_v2(device: i32) { state.release_context(context::device(device)?) }
    cuStreamEndCapture(stream: u64, out: &mut u64) {
        let stream = state.stream(stream)?;
        put(out, state.end_capture(stream)?)
    }
}

// Devices, streams, events and graphs.
export! { state, State::check_health;
    cuInit(flags: u32) { require(flags == 0, Rule::BadArgument) }
    cuDriverGetVersion(out: &mut i32) { put(out, 13000) }
    cuDeviceGetCount(out: &mut i32) { put(out, 2) }
    cuDeviceGet(out: &mut i32, ordinal: i32) {
        put(out, context::device(ordinal).or(Err(Refusal::Code(101)))? as i32)
    }
    cuDeviceGetName(out: *mut u8, len: i32, device: i32) {
        context::device(device)?;
        require(len > DEVICE_NAME.len() as i32, Rule::BadArgument)?;
        // SAFETY: the caller's buffer has room for the name and its terminator.
        unsafe { out.copy_from(format!("{DEVICE_NAME}\0").as_ptr(), DEVICE_NAME.len() + 1) };
        Ok(())
    }
    cuDeviceGetUuid_v2(out: &mut [u8; 16], device: i32) {
        put(out, [context::device(device)? as u8 + 1; 16])
    }
    cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, is_active: &mut i32) {
        *flags = 0;
        put(is_active, (state.devices[context::device(device)?].holds > 0).into())
    }
    cuDeviceTotalMem_v2(out: &mut u64, device: i32) {
        put(out, state.memory.limits[context::device(device)?])
    }
    cuDeviceGetAttribute(out: &mut i32, attribute: u32, device: i32) {
        context::device(device)?;
        put(out, match attribute {
            41 => 1, // unified addressing
            75 => 9, // compute capability
            102 => state.has(Feature::VirtualMemory).into(),
            110 => state.offers_rdma.into(),
            115 => state.has(Feature::MemoryPools).into(),
            _ => 0,
        })
    }
    cuDeviceCanAccessPeer(out: &mut i32, device: i32, owner: i32) {
        let differ = context::device(device)? != context::device(owner)?;
        put(out, (differ && state.has(Feature::PeerAccess)).into())
    }
    cuDeviceGetMemPool(out: &mut u64, device: i32) { put(out, context::device(device)? as u64 + 1) }
    cuDevicePrimaryCtxRetain(out: &mut u64, device: i32) {
        let device = context::device(device)?;
        state.check_intact(device)?;
        state.devices[device].holds += 1;
        put(out, context::handle_of(Some(device)))
    }
    cuCtxGetDevice(out: &mut i32) { put(out, state.bound()? as i32) }
    cuCtxEnablePeerAccess(owner: u64, _flags: u32) { state.enable_peer_access(owner) }
    cuCtxSynchronize() { state.device_work() }

    cuStreamCreate(out: &mut u64, flags: u32) { put(out, state.create_stream(flags)?) }
    cuStreamCreateWithPriority(out: &mut u64, flags: u32, _priority: i32) {
        put(out, state.create_stream(flags)?)
    }
    cuStreamDestroy_v2(stream: u64) { state.destroy_stream(stream) }
    cuStreamGetId(stream: u64, out: &mut u64) { put(out, state.stream(stream)? as u64) }
    cuStreamIsCapturing(stream: u64, out: &mut u32) {
        let stream = state.stream(stream)?;
        put(out, state.capture_status(stream)?)
    }
    cuStreamGetCaptureInfo_v3(stream: u64, status: &mut u32, id: Option<&mut u64>) {
        let stream = state.stream(stream)?;
        *status = state.capture_status(stream)?;
        put(id.unwrap_or(&mut 0), state.capture_id(stream))
    }
    cuStreamQuery(stream: u64) { state.stream_work(stream).and_then(|work| state.learn(&work)) }
    cuStreamSynchronize(stream: u64) { state.stream_work(stream) }
    cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) { state.wait_event(stream, event) }
    cuLaunchHostFunc(stream: u64, function: unsafe extern "C" fn(usize), data: usize) {
        state.submit_to(stream, Work::Task(Task(function, data)))
    }

    cuEventCreate(out: &mut u64, flags: u32) { put(out, state.create_event(flags)?) }
    cuEventDestroy_v2(event: u64) { require(state.events.remove(&event).is_some(), Rule::DeadHandle) }
    cuEventRecord(event: u64, stream: u64) { state.record(event, stream) }
    cuEventQuery(event: u64) { state.event_work(event).and_then(|work| state.learn(&work)) }
    cuEventSynchronize(event: u64) { state.event_work(event) }
    cuEventElapsedTime(out: &mut f32, start: u64, end: u64) {
        put(out, state.elapsed_milliseconds(start, end)?)
    }

    cuStreamBeginCapture_v2(stream: u64, mode: u32) {
        state.stream(stream).and_then(|stream| state.begin_capture(stream, mode))
    }
    cuGraphInstantiateWithFlags(out: &mut u64, graph: u64, _flags: u64) {
        put(out, state.add_graph(state.graph(graph)?))
    }
    cuGraphLaunch(graph: u64, stream: u64) {
        let stream = state.stream(stream)?;
        state.graph(graph)?.into_iter().try_for_each(|work| state.submit(stream, work))
    }
    cuGraphDestroy(graph: u64) { state.destroy_graph(graph) }
    cuGraphExecDestroy(graph: u64) { state.destroy_graph(graph) }
}

// Work on memory, and questions about it.
export! { state, |state| state.check_health().and(state.bound().map(drop));
    cuMemsetD8Async(to: u64, byte: u8, len: u64, stream: u64) {
        state.submit_to(stream, Work::Fill { to: End::Local(to), byte, len })
    }
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: u64, stream: u64) {
        let stream = state.stream(stream)?;
        // SAFETY: the driver's contract asks the caller for a readable source.
        unsafe { state.upload(stream, to, from, len) }
    }
    cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: u64) {
        state.stream(stream).and_then(|stream| state.download(stream, to, from, len))
    }
    cuMemcpyHtoD_v2(to: u64, from: *const u8, len: u64) {
        let stream = state.stream(0)?;
        // SAFETY: the driver's contract asks the caller for a readable source.
        unsafe { state.upload(stream, to, from, len) }.and_then(|()| state.stream_work(0))
    }
    cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) {
        let stream = state.stream(0)?;
        state.download(stream, to, from, len).and_then(|_| state.stream_work(0))
    }
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) {
        state.submit_to(stream, Work::Copy { to: End::Unified(to), from: End::Unified(from), len })
    }
    cuMemcpyPeerAsync(to: u64, target: u64, from: u64, source: u64, len: u64, stream: u64) {
        let to = End::Peer(to, state.context(target)?);
        let from = End::Peer(from, state.context(source)?);
        state.submit_to(stream, Work::Copy { to, from, len })
    }
    cuMemAllocAsync(out: &mut u64, len: u64, stream: u64) {
        let stream = state.pool_stream(stream)?;
        put(out, state.allocate_on(stream, len)?)
    }
    cuMemFreeAsync(address: u64, stream: u64) {
        let stream = state.pool_stream(stream)?;
        state.free(address, &[Kind::Pooled, Kind::Plain], &state.streams[stream].clock.clone())
    }
    cuMemGetInfo_v2(free: &mut u64, total: &mut u64) {
        let device = state.bound()?;
        *total = state.memory.limits[device];
        put(free, total.saturating_sub(state.memory.held[device]))
    }
    cuPointerGetAttribute(out: &mut i32, attribute: u32, address: u64) {
        require(attribute == 9, NOT_SUPPORTED)?;
        let (.., physical) = state.memory.find(address).ok_or(Rule::Inaccessible)?;
        put(out, (physical.owner % HOST) as i32)
    }
}

// Allocation-like calls, which a capture bars.
export! { state, |state| state.check_health().and_then(|()| state.bar_during_capture());
    cuMemAlloc_v2(out: &mut u64, len: u64) {
        put(out, state.allocate(state.bound()?, len, Kind::Plain)?)
    }
    cuMemFree_v2(address: u64) {
        state.bound()?;
        state.free(address, &[Kind::Plain, Kind::Pooled], &Clock::default())
    }
    cuMemHostAlloc(out: &mut u64, len: u64, _flags: u32) {
        state.bound()?;
        put(out, state.allocate(HOST, len, Kind::Pinned)?)
    }
    cuMemFreeHost(address: u64) {
        state.bound()?;
        state.free(address, &[Kind::Pinned], &Clock::default())
    }
    cuMemGetAllocationGranularity(out: &mut u64, properties: &Properties, _which: u32) {
        properties.location.device().and_then(|_| put(out, PAGE))
    }
    cuMemAddressReserve(out: &mut u64, len: u64, align: u64, _hint: u64, _flags: u64) {
        let reserved: u64 = state.memory.reservations.values().sum();
        require(state.address_limit.is_none_or(|limit| reserved.saturating_add(len) <= limit), OUT_OF_MEMORY)?;
        put(out, state.memory.reserve(len, align)?)
    }
    cuMemAddressFree(address: u64, len: u64) { state.memory.unreserve(address, len) }
    cuMemCreate(out: &mut u64, len: u64, properties: &Properties, _flags: u64) {
        require(state.has(Feature::VirtualMemory), NOT_SUPPORTED)?;
        let is_ordinary = properties.kind == 1 && properties.handle_kinds == 0;
        require(is_ordinary && len.is_multiple_of(PAGE), Rule::BadArgument)?;
        let is_rdma = properties.is_rdma_capable != 0;
        require(state.offers_rdma || !is_rdma, Rule::BadArgument)?;
        state.rdma_refusal.filter(|_| is_rdma).map_or(Ok(()), |code| Err(Refusal::Code(code)))?;
        *out = state.create(properties.location.device()?, len, Kind::Virtual)?;
        state.rdma_chunks += u64::from(is_rdma);
        Ok(())
    }
    cuMemRelease(handle: u64) { state.memory.release(handle) }
    cuMemMap(address: u64, len: u64, offset: u64, handle: u64, _flags: u64) {
        state.memory.map(address, len, offset, handle)
    }
    cuMemUnmap(address: u64, len: u64) { state.unmap(address, len) }
    cuMemSetAccess(address: u64, len: u64, access: *const Access, count: usize) {
        // SAFETY: the driver's contract asks the caller for `count` descriptors.
        unsafe { std::slice::from_raw_parts(access, count) }.iter().try_for_each(|access| {
            state.memory.set_access(address, len, access.location.device()?, access.flags == 3)
        })
    }
    cuMemPoolSetAccess(pool: u64, access: &Access, count: usize) {
        let owner = context::device(pool as i32 - 1)?;
        require(count == 1 && access.location.device()? != owner, Rule::BadArgument)?;
        put(&mut state.devices[owner].shares_pool, access.flags == 3)
    }
}

/// Finds a function by its name with no version, as the runtime and NVIDIA's Python bindings do.
/// Those insist on finding many that they never call.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    out: &mut *mut c_void,
    _version: i32,
    _flags: u64,
    is_missing: Option<&mut u32>,
) -> u32 {
    extern "C" fn not_supported() -> u32 {
        801
    }
    // SAFETY: the names are C strings, and the library is this one, which stays loaded.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let name = CStr::from_ptr(name).to_bytes();
        let versions = [&b"_v3\0"[..], b"_v2\0", b"\0"].into_iter();
        let mut found = versions.map(|it| libc::dlsym(driver, [name, it].concat().as_ptr().cast()));
        *out = found.find(|it| !it.is_null()).unwrap_or(not_supported as _);
    }
    *is_missing.unwrap_or(&mut 0) = 0;
    0
}

/// How many calls the driver has had, for tests that are not in Rust.
#[unsafe(no_mangle)]
extern "C" fn standin_call_count() -> u64 {
    super::lock().calls.values().sum()
}

impl State {
    fn submit_to(&mut self, stream: u64, work: Work) -> Answer {
        self.stream(stream)
            .and_then(|stream| self.submit(stream, work))
    }

    /// The stream of a pool call. Graphs that own memory are not modelled.
    fn pool_stream(&mut self, stream: u64) -> Answer<usize> {
        let stream = self.stream(stream)?;
        let is_modelled = self.has(Feature::MemoryPools) && !self.is_capturing(stream);
        require(is_modelled, NOT_SUPPORTED).map(|()| stream)
    }
}
