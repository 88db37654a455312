//! The struct of functions, and the rules on which of them go together.

use crate::args::Growable;
use crate::status::{Failure, stowmem_status};
use crate::work::stowmem_task;
use std::ffi::{c_int, c_void};

/// From `get_stream_id`: the stream is being captured.
pub const STOWMEM_STREAM_IS_CAPTURING: u64 = 0xffff_ffff_ffff_ffff;

/// A source of memory, as functions. Only `acquire` and `release` are required. Each later group
/// is set whole or left null, but for what says "Optional". stowmem copies the struct.
///
/// Each function is passed `context`, may be called from any thread at any time, and may not call
/// stowmem. One that fails changes nothing, and returns `STOWMEM_OUT_OF_MEMORY` for a full device,
/// `STOWMEM_RUINED` if every later call will fail too, `STOWMEM_UNSUPPORTED`, `STOWMEM_CAPTURING`,
/// or any other nonzero code, which the message will quote. When `acquire`, `reserve`, `create_chunk`
/// or `map` is out of memory, stowmem makes room and tries again. Address 0 is never memory. Streams,
/// events, graphs and chunks are numbers of your choice.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[rustfmt::skip]
pub struct stowmem_backend {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// Yours.
    pub context: *mut c_void,
    /// The size of the whole device; 0 if it is not known.
    pub capacity_bytes: u64,
    /// A power of two that every `acquire` is a multiple of; 0 for any size.
    pub granule: u64,
    /// Gives `bytes` that overlap nothing else, aligned to `alignment`, a power of two.
    /// Whatever is stored in `note` comes back to `release`.
    pub acquire: Option<unsafe extern "C" fn(context: *mut c_void, bytes: u64, alignment: u64, address: *mut u64, note: *mut u64) -> stowmem_status>,
    /// Takes back the whole of what one `acquire` gave. All work on it has ended.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, bytes: u64, note: u64) -> stowmem_status>,
    /// Optional. The last call, once the device that was opened on this and all its handles are gone.
    pub destroy: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Optional. The bytes that the device could give now, if others share it.
    pub available_bytes: Option<unsafe extern "C" fn(context: *mut c_void) -> u64>,
    /// Optional. The host's pointer to an address, if the host can load and store there.
    /// Adjacent addresses give adjacent pointers, aligned as they are, and never null.
    pub host_pointer: Option<unsafe extern "C" fn(context: *mut c_void, address: u64) -> *mut c_void>,
    /// Optional. A backend with `host_pointer` and no `flush`, for the host memory that this device copies to
    /// and from. The host tier needs it.
    pub host_memory: *const stowmem_backend,

    /// Caches, for memory behind `host_pointer` that is not coherent. A range may be widened to
    /// multiples of 256. This one shows the device what the host wrote.
    pub flush: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, bytes: u64) -> stowmem_status>,
    /// Shows the host what finished work wrote.
    pub invalidate: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, bytes: u64) -> stowmem_status>,

    /// Copies: each is queued on `stream`. With no streams that is 0, and it ends before it returns.
    /// This one sets `bytes` at `to`.
    pub fill: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, to: u64, byte: u8, bytes: u64) -> stowmem_status>,
    /// Copies from the host.
    pub upload: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, to: u64, from: *const c_void, bytes: u64) -> stowmem_status>,
    /// Copies to the host.
    pub download: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, to: *mut c_void, from: u64, bytes: u64) -> stowmem_status>,
    /// Copies within the device, between ranges that don't overlap.
    pub copy: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, to: u64, from: u64, bytes: u64) -> stowmem_status>,

    /// Pages: addresses and their memory, apart. Each address and size is a multiple of this power of two.
    pub page_size: u64,
    /// Optional. The most addresses to reserve at a time, if they are scarce, unless one block needs more.
    pub reservation_bytes: u64,
    /// Reserves addresses, which cost no memory.
    pub reserve: Option<unsafe extern "C" fn(context: *mut c_void, bytes: u64, address: *mut u64) -> stowmem_status>,
    /// Takes back one whole reservation, in which nothing is mapped.
    pub unreserve: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, bytes: u64) -> stowmem_status>,
    /// Takes memory from the device.
    pub create_chunk: Option<unsafe extern "C" fn(context: *mut c_void, bytes: u64, chunk: *mut u64) -> stowmem_status>,
    /// Gives back a chunk that is mapped nowhere.
    pub destroy_chunk: Option<unsafe extern "C" fn(context: *mut c_void, chunk: u64, bytes: u64) -> stowmem_status>,
    /// Puts a whole chunk behind reserved addresses.
    pub map: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, chunk: u64, bytes: u64) -> stowmem_status>,
    /// Takes it away again. All work on it has ended, and its contents may be lost.
    pub unmap: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, chunk: u64, bytes: u64) -> stowmem_status>,

    /// Streams: each runs its work in order, and stream 0 always exists. This makes one that waits
    /// for no other by itself. A lower `priority` is more urgent.
    pub create_stream: Option<unsafe extern "C" fn(context: *mut c_void, priority: c_int, stream: *mut u64) -> stowmem_status>,
    /// Destroys a stream. Its queued work still runs.
    pub destroy_stream: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64) -> stowmem_status>,
    /// Gives a number that no other stream ever has, 0 for stream 0, or `STOWMEM_STREAM_IS_CAPTURING`.
    pub get_stream_id: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, id: *mut u64) -> stowmem_status>,
    /// Gives nonzero if all work queued on the stream has ended.
    pub query_stream: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, is_idle: *mut c_int) -> stowmem_status>,
    /// Blocks until it has.
    pub sync_stream: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64) -> stowmem_status>,
    /// Blocks until all work on the device has ended, on destroyed streams too.
    pub sync_device: Option<unsafe extern "C" fn(context: *mut c_void) -> stowmem_status>,
    /// Makes an event of a `STOWMEM_EVENT_` kind. It reads as finished until it is recorded.
    pub create_event: Option<unsafe extern "C" fn(context: *mut c_void, kind: u32, event: *mut u64) -> stowmem_status>,
    /// Destroys an event. Waits that are queued for it still hold.
    pub destroy_event: Option<unsafe extern "C" fn(context: *mut c_void, event: u64) -> stowmem_status>,
    /// Makes the event stand for the stream's work so far. Earlier waits for it are unchanged.
    pub record_event: Option<unsafe extern "C" fn(context: *mut c_void, event: u64, stream: u64) -> stowmem_status>,
    /// Gives nonzero if the event's work has ended.
    pub query_event: Option<unsafe extern "C" fn(context: *mut c_void, event: u64, is_finished: *mut c_int) -> stowmem_status>,
    /// Blocks until it has.
    pub sync_event: Option<unsafe extern "C" fn(context: *mut c_void, event: u64) -> stowmem_status>,
    /// Makes the stream's later work wait for the event's.
    pub wait_event: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, event: u64) -> stowmem_status>,
    /// Optional. Gives the time between two finished timing events.
    pub get_elapsed: Option<unsafe extern "C" fn(context: *mut c_void, start: u64, end: u64, nanoseconds: *mut u64) -> stowmem_status>,
    /// Optional. Queues `task(data)`, to run on another thread in the stream's order.
    pub enqueue: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, task: stowmem_task, data: *mut c_void) -> stowmem_status>,

    /// Graphs, which need streams: this starts to record the stream's work in place of running it.
    pub begin_capture: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64) -> stowmem_status>,
    /// Ends the capture, even when it fails, and gives a graph that is ready to launch.
    pub end_capture: Option<unsafe extern "C" fn(context: *mut c_void, stream: u64, graph: *mut u64) -> stowmem_status>,
    /// Queues the graph's work.
    pub launch_graph: Option<unsafe extern "C" fn(context: *mut c_void, graph: u64, stream: u64) -> stowmem_status>,
    /// Destroys a graph. Queued launches still run.
    pub destroy_graph: Option<unsafe extern "C" fn(context: *mut c_void, graph: u64) -> stowmem_status>,
}

// SAFETY: it is numbers, raw pointers and nullable functions in whole words, after its size.
unsafe impl Growable for stowmem_backend {}

impl stowmem_backend {
    /// Fails unless each group is whole or absent, and the numbers make sense.
    pub(super) fn validate(&self) -> Result<(), Failure> {
        macro_rules! require {
            ($is_needed:expr, $($function:ident),+) => {
                if $is_needed $(|| self.$function.is_some())+ {
                    $(self.$function.ok_or_else(|| {
                        Failure::invalid(concat!("the backend lacks ", stringify!($function)))
                    })?;)+
                }
            };
        }
        let uses_streams =
            self.begin_capture.is_some() || self.enqueue.is_some() || self.get_elapsed.is_some();
        require! { true, acquire, release }
        require! { false, flush, invalidate }
        if self.flush.is_some() {
            require! { true, host_pointer }
        }
        require! { false, fill, upload, download, copy }
        require! { self.page_size != 0, reserve, unreserve, create_chunk, destroy_chunk, map, unmap }
        require! {
            uses_streams, create_stream, destroy_stream, get_stream_id, query_stream, sync_stream,
            sync_device, create_event, destroy_event, record_event, query_event, sync_event,
            wait_event
        }
        require! { false, begin_capture, end_capture, launch_graph, destroy_graph }
        let unit = |name: &str, bytes: u64| match bytes.is_power_of_two() {
            true => Ok(()),
            false => Err(Failure::invalid(format!(
                "the backend's {name}, {bytes}, is not a power of two"
            ))),
        };
        unit("granule", self.granule.max(1))?;
        self.reserve
            .map_or(Ok(()), |_| unit("page_size", self.page_size))
    }
}
