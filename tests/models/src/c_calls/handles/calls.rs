//! The calls on checked handles, declared as `stowmem.h` has them, and the caller's side of each callback.

use super::super::*;
use std::alloc::Layout;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Range(pub Handle, pub u64, pub u64);

type Out<'a> = &'a mut Handle;
type Handler = extern "C" fn(*const c_void, &[u64; 4]) -> i32;
type Work = extern "C" fn(&mut Capture, Handle) -> i32;

#[rustfmt::skip]
#[allow(improper_ctypes, reason = "a context is only passed on")]
unsafe extern "C" {
    pub fn stowmem_buffer_alloc(stream: Handle, bytes: u64, request: Words, out: Out) -> i32;
    pub fn stowmem_buffer_alloc_waiting(stream: Handle, bytes: u64, request: Words, ms: u64, out: Out) -> i32;
    pub fn stowmem_buffer_realloc(buffer: Handle, stream: Handle, bytes: u64, request: Words) -> i32;
    pub fn stowmem_buffer_close(buffer: Handle) -> i32;
    pub fn stowmem_buffer_get_info(buffer: Handle, out: *mut u64) -> i32;
    pub fn stowmem_buffer_record_use(buffer: Handle, stream: Handle) -> i32;
    pub fn stowmem_buffer_from_pointer(device: Handle, address: u64, out: Out) -> i32;
    pub fn stowmem_buffer_into_pointer(buffer: Handle, out: &mut u64) -> i32;
    pub fn stowmem_host_reads(range: Range, out: &mut *const u8) -> i32;
    pub fn stowmem_stream_writes(stream: Handle, range: Range, out: &mut u64) -> i32;
    pub fn stowmem_stream_fill(stream: Handle, to: Range, byte: u8) -> i32;
    pub fn stowmem_stream_copy(stream: Handle, to: Range, from: Range) -> i32;
    pub fn stowmem_stream_upload(stream: Handle, to: Range, from: &u8) -> i32;
    pub fn stowmem_stream_queue_upload(stream: Handle, to: Range, from: &u8) -> i32;
    pub fn stowmem_stream_download(stream: Handle, to: &mut u8, from: Range) -> i32;
    pub fn stowmem_stream_calloc(stream: Handle, count: u64, size: u64, request: Words, out: &mut u64) -> i32;
    pub fn stowmem_get_size(device: Handle, address: u64, out: &mut u64) -> i32;
    pub fn stowmem_sparse_alloc(stream: Handle, bytes: u64, chunk: u64, request: Words, out: Out) -> i32;
    pub fn stowmem_sparse_back(stream: Handle, range: Range) -> i32;
    pub fn stowmem_sparse_release(stream: Handle, range: Range) -> i32;
    pub fn stowmem_scratch_create(device: Handle, bytes: u64, request: Words, out: Out) -> i32;
    pub fn stowmem_scratch_alloc(scratch: Handle, stream: Handle, bytes: u64, request: Words, out: Out) -> i32;
    pub fn stowmem_scratch_close(scratch: Handle) -> i32;
    pub fn stowmem_spillable_alloc(stream: Handle, bytes: u64, request: Words, out: Out) -> i32;
    pub fn stowmem_spillable_from_buffer(buffer: Handle, out: Out) -> i32;
    pub fn stowmem_spillable_from_weights(stream: Handle, weights: Handle, offset: u64, bytes: u64, request: Words, out: Out) -> i32;
    pub fn stowmem_spillable_pin(spillable: Handle, stream: Handle, flags: u32, out: Out) -> i32;
    pub fn stowmem_spillable_pin_set(all: *const Handle, count: usize, writes: usize, stream: Handle, flags: u32, pins: *mut Handle) -> i32;
    pub fn stowmem_spillable_prefetch(spillable: Handle, stream: Handle, out: Out) -> i32;
    pub fn stowmem_spillable_move_to(spillable: Handle, tier: u32) -> i32;
    pub fn stowmem_spillable_start_move_to(spillable: Handle, tier: u32, out: Out) -> i32;
    pub fn stowmem_spillable_discard(spillable: Handle) -> i32;
    pub fn stowmem_spillable_hint(spillable: Handle, eviction: u32) -> i32;
    pub fn stowmem_spillable_close(spillable: Handle) -> i32;
    pub fn stowmem_pending_wait(pending: Handle, ms: u64) -> i32;
    pub fn stowmem_pending_close(pending: Handle) -> i32;
    pub fn stowmem_weights_open(path: *const c_char, out: Out) -> i32;
    pub fn stowmem_weights_close(weights: Handle) -> i32;
    pub fn stowmem_device_sleep(device: Handle, tag: *const c_char, flags: u32, out: *mut u64) -> i32;
    pub fn stowmem_device_wake(device: Handle, tag: *const c_char) -> i32;
    pub fn stowmem_device_get_tier_stats(device: Handle, tier: u32, out: *mut u64) -> i32;
    pub fn stowmem_device_set_shortage_handler(device: Handle, handler: Handler, context: *const c_void) -> i32;
    pub fn stowmem_event_create(device: Handle, kind: u32, out: Out) -> i32;
    pub fn stowmem_event_record(event: Handle, stream: Handle) -> i32;
    pub fn stowmem_stream_wait_event(stream: Handle, event: Handle) -> i32;
    pub fn stowmem_event_close(event: Handle) -> i32;
    pub fn stowmem_reservation_create(budget: Handle, bytes: u64, ms: u64, out: Out) -> i32;
    pub fn stowmem_reservation_resize(reservation: Handle, bytes: u64) -> i32;
    pub fn stowmem_reservation_attach(reservation: Handle, stream: Handle, overdraft: u64) -> i32;
    pub fn stowmem_reservation_close(reservation: Handle) -> i32;
    pub fn stowmem_graph_pool_create(device: Handle, request: Words, out: Out) -> i32;
    pub fn stowmem_graph_pool_close(pool: Handle) -> i32;
    pub fn stowmem_graph_capture(pool: Handle, work: Work, context: &mut Capture, out: Out) -> i32;
    pub fn stowmem_graph_launch(graph: Handle, stream: Handle, reads: *const Range, read_count: usize, writes: *const Range, write_count: usize) -> i32;
    pub fn stowmem_graph_close(graph: Handle) -> i32;
    pub fn stowmem_capture_announce(pool: Handle, stream: Handle, out: Out) -> i32;
    pub fn stowmem_device_announce_capture(device: Handle, out: Out) -> i32;
    pub fn stowmem_capture_notice_close(notice: Handle) -> i32;
    pub fn stowmem_capture_end(capture: Handle) -> i32;
    pub fn stowmem_capture_close(capture: Handle) -> i32;

    pub fn stowmem_spillable_get_info(spillable: Handle, out: *mut u64) -> i32;
    pub fn stowmem_weights_get_size(weights: Handle, out: &mut u64) -> i32;
    pub fn stowmem_scratch_get_stats(scratch: Handle, out: *mut u64) -> i32;
    pub fn stowmem_event_synchronize(event: Handle) -> i32;
    pub fn stowmem_event_is_finished(event: Handle, out: &mut i32) -> i32;
    pub fn stowmem_event_get_raw(event: Handle, out: &mut u64) -> i32;
    pub fn stowmem_event_get_elapsed(start: Handle, end: Handle, out: &mut u64) -> i32;
    pub fn stowmem_graph_pool_get_held(pool: Handle, out: &mut u64) -> i32;
    pub fn stowmem_graph_get_raw(graph: Handle, out: &mut u64) -> i32;
    pub fn stowmem_host_writes(range: Range, out: &mut u64) -> i32;
    pub fn stowmem_stream_reads(stream: Handle, range: Range, out: &mut u64) -> i32;
    pub fn stowmem_stream_run(stream: Handle, task: extern "C" fn(&Caller), context: &Caller) -> i32;
    pub fn stowmem_stream_wait_stream(stream: Handle, other: Handle) -> i32;
    pub fn stowmem_stream_is_idle(stream: Handle, out: &mut i32) -> i32;
    pub fn stowmem_stream_adopt(device: Handle, raw: Handle, out: Out) -> i32;
    pub fn stowmem_device_trim_idle(device: Handle, target: u64, out: *mut u64) -> i32;
    pub fn stowmem_device_reset_peaks(device: Handle) -> i32;
    pub fn stowmem_device_set_limit(device: Handle, limit: u64) -> i32;
    pub fn stowmem_device_synchronize(device: Handle) -> i32;
    pub fn stowmem_device_add_peer(device: Handle, peer: i32) -> i32;
    pub fn stowmem_device_get_tags(device: Handle, tags: *mut u64, capacity: u64, count: &mut u64) -> i32;
    pub fn stowmem_device_check_recording(device: Handle) -> i32;
    pub fn stowmem_device_write_recording(device: Handle, path: *const c_char) -> i32;
    pub fn stowmem_device_tier_budget(device: Handle, owner: Handle, tier: u32, out: Out) -> i32;
    pub fn stowmem_device_open_host_memory(device: Handle, out: Out) -> i32;
    pub fn stowmem_backend_check(backend: Words, report: *mut u8, capacity: usize) -> i32;
    pub fn stowmem_version() -> u32;
    pub fn stowmem_vulkan_get_handles(device: Handle, out: *mut u64) -> i32;
    pub fn stowmem_vulkan_locate(device: Handle, address: u64, out: *mut u64) -> i32;
    pub fn stowmem_vulkan_record(stream: Handle, record: *const c_void, context: *const c_void) -> i32;
    pub fn stowmem_vulkan_signal(stream: Handle, semaphore: Out, value: &mut u64) -> i32;
    pub fn stowmem_vulkan_alloc_for(stream: Handle, image: Handle, buffer: Handle, request: Words, out: Out) -> i32;
    pub fn stowmem_vulkan_wait(stream: Handle, semaphore: Handle, value: u64) -> i32;
    pub fn stowmem_vulkan_with_queues(device: Handle, task: *const c_void, context: *const c_void) -> i32;
}

pub const CAPTURING: i32 = 6;
pub const SYSTEM: i32 = 8;
pub const BAD_HANDLE: i32 = 11;
pub const PINNED: i32 = 12;
pub const TIMED_OUT: i32 = 13;
pub const IN_CALLBACK: i32 = 14;
pub const REST: u64 = u64::MAX;

/// The context of the handler and of the backend, both of which call back in.
#[derive(Default)]
pub struct Caller {
    /// The address of an open stream, or 0.
    pub stream: Mutex<usize>,
    pub calls_until_failure: AtomicI64,
    pub held_bytes: AtomicU64,
    pub refused_calls: AtomicU64,
}

impl Caller {
    pub fn try_to_close_the_stream(&self) {
        let stream = self.stream.lock().unwrap();
        if *stream != 0 {
            expect(
                unsafe { stowmem_stream_close(*stream as Handle) },
                &[IN_CALLBACK],
            );
            self.refused_calls.fetch_add(1, Relaxed);
        }
    }

    /// A `stowmem_backend` with the host's heap for its memory, up to `host_pointer`.
    pub fn backend(&self) -> [u64; 9] {
        extern "C" fn acquire(
            caller: &Caller,
            size: usize,
            align: usize,
            out: &mut *mut u8,
            note: &mut usize,
        ) -> i32 {
            caller.try_to_close_the_stream();
            if caller.calls_until_failure.fetch_sub(1, Relaxed) == 1 {
                return -5;
            }
            if align as u64 > LIMIT || caller.held_bytes.load(Relaxed) + size as u64 > LIMIT {
                return OUT_OF_MEMORY;
            }
            *out =
                unsafe { std::alloc::alloc_zeroed(Layout::from_size_align(size, align).unwrap()) };
            *note = align;
            caller.held_bytes.fetch_add(size as u64, Relaxed);
            OK
        }
        extern "C" fn release(caller: &Caller, memory: *mut u8, size: usize, align: usize) -> i32 {
            caller.try_to_close_the_stream();
            unsafe { std::alloc::dealloc(memory, Layout::from_size_align(size, align).unwrap()) };
            caller.held_bytes.fetch_sub(size as u64, Relaxed);
            OK
        }
        extern "C" fn host_pointer(_: &Caller, address: u64) -> u64 {
            address
        }
        let [context, acquire, release, host_pointer] = [
            std::ptr::from_ref(self).cast(),
            acquire as _,
            release as _,
            host_pointer as _,
        ]
        .map(|pointer: *const ()| pointer as u64);
        [72, context, LIMIT, 0, acquire, release, 0, 0, host_pointer]
    }
}

/// Claims once to have freed something.
pub extern "C" fn handler(caller: *const c_void, &[.., status_and_attempt]: &[u64; 4]) -> i32 {
    unsafe { &*caller.cast::<Caller>() }.try_to_close_the_stream();
    (status_and_attempt >> 32 == 0).into()
}

/// Work that sets the first `len` bytes of `target` through a temporary, and may then fail.
#[repr(C)]
pub struct Capture {
    pub target: Handle,
    pub len: u64,
    pub byte: u8,
    pub status: i32,
}

pub extern "C" fn captured_work(capture: &mut Capture, stream: Handle) -> i32 {
    let mut temporary = null_mut();
    unsafe {
        expect(stowmem_stream_close(stream), &[INVALID_ARGUMENT]);
        match stowmem_buffer_alloc(stream, capture.len, null(), &mut temporary) {
            OK => {}
            status => return status,
        }
        let from = Range(temporary, 0, REST);
        expect(stowmem_stream_fill(stream, from, capture.byte), &[OK]);
        let copied = stowmem_stream_copy(stream, Range(capture.target, 0, capture.len), from);
        expect(stowmem_buffer_close(temporary), &[OK]);
        if copied == OK { capture.status } else { copied }
    }
}
