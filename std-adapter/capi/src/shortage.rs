//! The caller's last resort when memory runs out.

use crate::callback::{Callback, refuse_in_handler};
use crate::device::{admitted, stowmem_device};
use crate::process::lock;
use crate::status::{Failure, STOWMEM_UNSUPPORTED, guard, stowmem_status};
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use stowmem::Shortage;

/// What a shortage handler is told. It is valid until the handler returns.
#[repr(C)]
pub struct stowmem_shortage {
    /// The size of the struct, as the library knows it.
    pub size: usize,
    /// The length that was asked for.
    pub requested_bytes: u64,
    /// The message that the request will fail with if the handler gives up.
    pub message: *const c_char,
    /// The code that it will fail with.
    pub status: stowmem_status,
    /// How many times the handler has been called for this request before.
    pub attempt: u32,
}

/// Returns nonzero, having freed something, to have the request tried again, or 0 to let it fail.
pub type stowmem_shortage_handler =
    Option<unsafe extern "C" fn(context: *mut c_void, shortage: *const stowmem_shortage) -> c_int>;

/// A handler with the address of its context. Each call of it holds the lock shared.
type Registration = RwLock<(stowmem_shortage_handler, usize)>;

/// A device's handler. Each has a lock of its own, so that one which is being removed holds up no request.
#[derive(Clone, Default)]
pub(crate) struct HandlerSlot(Arc<Mutex<Arc<Registration>>>);

impl HandlerSlot {
    /// Returns once the old handler's last call has.
    pub fn set(&self, handler: stowmem_shortage_handler, context: *mut c_void) {
        let new = Arc::new(RwLock::new((handler, context.expose_provenance())));
        let old = std::mem::replace(&mut *lock(&self.0), new);
        old.write().unwrap_or_else(PoisonError::into_inner).0 = None;
    }

    pub fn ask(&self, shortage: &Shortage) -> bool {
        let registration = lock(&self.0).clone();
        let running = registration.try_read();
        let Ok(&(Some(handler), context)) = running.as_deref() else {
            return false;
        };
        let message = CString::new(shortage.error.to_string()).unwrap_or_default();
        let shortage = stowmem_shortage {
            size: size_of::<stowmem_shortage>(),
            requested_bytes: shortage.requested_bytes,
            message: message.as_ptr(),
            status: Failure::from(shortage.error).status(),
            attempt: shortage.attempt,
        };
        let context = std::ptr::with_exposed_provenance_mut(context);
        // SAFETY: whoever set the handler asked for just this call.
        Callback::Handler.run(|| unsafe { handler(context, &shortage) }) != 0
    }
}

/// Has `handler` called, at most 16 times a request, when nothing else can serve one. Null removes
/// it, as closing the device does; either waits for the calls under way. It runs on any thread,
/// and may allocate, free and close buffers. Closing a device, a stream or a budget, or changing what
/// a call is using, gives `STOWMEM_IN_CALLBACK`.
///
/// It may wait for other threads, but not for one that uses a buffer or a spillable buffer of the call
/// that ran short, as `stowmem_sparse_back` or `stowmem_buffer_realloc` has: that thread waits for the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_set_shortage_handler(
    device: Option<&stowmem_device>,
    handler: stowmem_shortage_handler,
    context: *mut c_void,
) -> stowmem_status {
    guard(|| {
        let slot = admitted(device)?.handler.as_ref();
        let why = "a device's pool of host memory has no shortage handler";
        let slot = slot.ok_or_else(|| Failure::new(STOWMEM_UNSUPPORTED, why))?;
        refuse_in_handler()?;
        slot.set(handler, context);
        Ok(())
    })
}
