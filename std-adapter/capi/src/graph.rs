//! Graph pools, captures and launches.

use crate::args::{array, give, required};
use crate::buffer::stowmem_range;
use crate::device::{device_of, stowmem_device};
use crate::handle::{Kind, close, create, with, with_mut};
use crate::memory::{request_of, stowmem_request};
use crate::status::{Failure, STOWMEM_OK, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use crate::work::with_views;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use stowmem::{AnnouncedCapture, Graph, GraphPool, Launch};

/// Memory for the temporaries of graphs that never run together, so that they cost their
/// maximum and not their sum.
#[derive(Clone)]
pub struct stowmem_graph_pool {
    pool: GraphPool,
    /// It outlasts a capture, so that a caller who kept it gets a status.
    capture_stream: Arc<OnceLock<stowmem_stream>>,
}

impl Kind for stowmem_graph_pool {
    const NAME: &str = "the graph pool";
}

/// Captured work, to launch any number of times.
pub struct stowmem_graph(Graph);

impl Kind for stowmem_graph {
    const NAME: &str = "the graph";
}

/// A pool's part in a capture that you began yourself.
pub struct stowmem_capture(AnnouncedCapture);

impl Kind for stowmem_capture {
    const NAME: &str = "the capture";
}

/// Word that some stream of a device may be captured.
pub struct stowmem_capture_notice {
    _notice: stowmem::CaptureNotice,
}

impl Kind for stowmem_capture_notice {
    const NAME: &str = "the notice of a capture";
}

/// Makes a pool that holds nothing yet. Its memory has the tag and the budget of `request`, which
/// may be null, and sleeps with that tag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_graph_pool_create(
    device: Option<&stowmem_device>,
    request: *const stowmem_request,
    out: *mut *mut stowmem_graph_pool,
) -> stowmem_status {
    let make = || {
        // SAFETY: A3.
        let pool = GraphPool::like(device_of(device)?, unsafe { request_of(0, request) }?)?;
        Ok(stowmem_graph_pool {
            pool,
            capture_stream: Arc::default(),
        })
    };
    // SAFETY: A3.
    unsafe { create(out, make) }
}

/// Gives up the handle. The pool lives on until its graphs are closed. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_graph_pool_close(pool: *mut stowmem_graph_pool) -> stowmem_status {
    close(pool)
}

/// Gives the bytes that the pool holds for its graphs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_graph_pool_get_held(
    pool: *const stowmem_graph_pool,
    bytes: *mut u64,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { give(bytes, || with(pool, |pool| Ok(pool.pool.held_bytes()))) })
}

/// Captures what `work` queues on the stream that it is lent, in place of running it. There the
/// stream allocates, frees, fills, copies and takes your own work, on this thread alone. What it
/// allocates is a temporary in the pool, unless the request is long-lived. If `work` returns
/// anything but `STOWMEM_OK`, the capture is dropped and that is this call's status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_graph_capture(
    pool: *const stowmem_graph_pool,
    work: Option<
        unsafe extern "C" fn(context: *mut c_void, stream: *mut stowmem_stream) -> stowmem_status,
    >,
    context: *mut c_void,
    out: *mut *mut stowmem_graph,
) -> stowmem_status {
    let capture = || {
        // A clone, so that `work` runs under no lock.
        let pool = with(pool, |pool| Ok(pool.clone()))?;
        let work = required(work, "the work")?;
        let graph = pool.pool.capture(|stream| {
            let stream = (pool.capture_stream).get_or_init(|| stowmem_stream::lent(stream));
            // SAFETY: the caller asks for just this call. Nothing writes through a stream's handle.
            match unsafe { work(context, std::ptr::from_ref(stream).cast_mut()) } {
                STOWMEM_OK => Ok(()),
                status => Err(Failure::of_callback("the captured work", status)),
            }
        });
        Ok(stowmem_graph(graph?))
    };
    // SAFETY: A3.
    unsafe { create(out, capture) }
}

/// Queues the graph's work, after conflicting work on any stream and after every earlier launch
/// from its pool. It must be given all the memory outside the pool that the captured work reads
/// or writes, each written buffer once. An array with a count of 0 may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_graph_launch(
    graph: *const stowmem_graph,
    stream: Option<&stowmem_stream>,
    reads: *const stowmem_range,
    read_count: usize,
    writes: *const stowmem_range,
    write_count: usize,
) -> stowmem_status {
    guard(|| {
        let stream = stream_of(stream)?;
        // SAFETY: A3, which for an array means as many elements as its count.
        let (reads, writes) = unsafe {
            (
                array(reads, read_count, "the array of reads")?,
                array(writes, write_count, "the array of writes")?,
            )
        };
        // The graph's lock comes before any buffer's, and no other call takes both.
        with_mut(graph, |graph| {
            with_views(reads, writes, |reads, writes| {
                let launch = reads.into_iter().fold(graph.0.on(stream), Launch::reads);
                Ok(writes.into_iter().fold(launch, Launch::writes).launch()?)
            })
        })
    })
}

/// Gives the backend's handle: on CUDA, a `cudaGraphExec_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_graph_get_raw(
    graph: *const stowmem_graph,
    out: *mut *mut c_void,
) -> stowmem_status {
    let raw = |graph: &stowmem_graph| Ok(graph.0.raw().0 as *mut c_void);
    // SAFETY: A3.
    guard(|| unsafe { give(out, || with(graph, raw)) })
}

/// Destroys the graph. Its temporaries go back once its launches have ended. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_graph_close(graph: *mut stowmem_graph) -> stowmem_status {
    close(graph)
}

/// Says that you are about to capture `stream` yourself, with `cudaStreamBeginCapture` or the like.
/// Until `stowmem_capture_end`, what any thread allocates on it, by `stowmem_malloc` too, is a
/// temporary in the pool. You launch the graph, never beside another of the pool, and keep the
/// other memory that it uses alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_capture_announce(
    pool: *const stowmem_graph_pool,
    stream: Option<&stowmem_stream>,
    out: *mut *mut stowmem_capture,
) -> stowmem_status {
    // SAFETY: A3, and the caller promises what `announce` asks.
    unsafe {
        create(out, || {
            let stream = stream_of(stream)?;
            with(pool, |pool| {
                Ok(stowmem_capture(pool.pool.announce(stream)?))
            })
        })
    }
}

/// Says that you have ended the capture, so that its stream is as it was. Later calls do nothing.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_capture_end(capture: *const stowmem_capture) -> stowmem_status {
    guard(|| {
        with_mut(capture, |capture| {
            capture.0.end();
            Ok(())
        })
    })
}

/// Says that the graph will not be launched again. Its temporaries go back once the work that is
/// queued on the device by now has ended. It ends the capture first, if need be. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_capture_close(capture: *mut stowmem_capture) -> stowmem_status {
    close(capture)
}

/// Says that you may capture trusted streams of the device, with no pool of ours, until the notice is closed.
/// Meanwhile they are treated as borrowed ones are, and a call that would wait for the
/// whole device gives `STOWMEM_CAPTURING`. `stowmem_capture_announce` needs no such notice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_announce_capture(
    device: Option<&stowmem_device>,
    out: *mut *mut stowmem_capture_notice,
) -> stowmem_status {
    let announce = || {
        Ok(stowmem_capture_notice {
            _notice: device_of(device)?.announce_capture(),
        })
    };
    // SAFETY: A3.
    unsafe { create(out, announce) }
}

/// Says that the captures have ended. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_capture_notice_close(
    notice: *mut stowmem_capture_notice,
) -> stowmem_status {
    close(notice)
}
