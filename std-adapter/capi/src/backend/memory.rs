//! The caller's functions as a [`Backend`]: regions, pages and host access.
//!
//! Requests that no device could serve are refused here, and addresses that are plainly wrong
//! go back, so that the functions need few checks of their own.

use super::table::stowmem_backend;
use crate::args::{read, required};
use crate::callback::Callback;
use crate::status::{
    Failure, STOWMEM_CAPTURING, STOWMEM_OK, STOWMEM_OUT_OF_MEMORY, STOWMEM_RUINED,
    STOWMEM_UNSUPPORTED, stowmem_status,
};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use stowmem::backend::{Chunk, Copies, Graphs, HostAccess, Pages, Region, Streams};
use stowmem::core::Request;
use stowmem::{Backend, BackendError, BackendErrorKind, Error};

pub(crate) struct CustomBackend {
    pub(super) table: stowmem_backend,
    host_memory: Option<Box<Self>>,
    /// Until a device has been opened on it, the context is still the caller's to destroy.
    owns_context: AtomicBool,
}

// SAFETY: the header says that the functions are called from any thread, with this context.
unsafe impl Send for CustomBackend {}
// SAFETY: as for `Send`, and at any time.
unsafe impl Sync for CustomBackend {}

/// Calls a function of the table that returns a status. `$bytes` is what it asks of the device.
macro_rules! call {
    ($backend:expr, $function:ident($($argument:expr),*) $(, asking $bytes:expr)?) => {{
        let (backend, name) = ($backend, stringify!($function));
        let function = backend.table.$function.ok_or(Error::Unsupported(name))?;
        // SAFETY: whoever gave the table vouched for its functions, and the trait's caller for the arguments.
        let call = || unsafe { function(backend.table.context $(, $argument)*) };
        backend.outcome(name, crate::callback::Callback::Backend.run(call), 0 $(+ $bytes)?)
    }};
}
pub(super) use call;

fn fault(kind: BackendErrorKind, function: &'static str, code: i32, cause: &'static str) -> Error {
    BackendError::new(kind, function, code, cause).into()
}

/// Fails unless a backend may give these addresses.
fn check_range(function: &'static str, address: u64, size: u64, align: u64) -> Result<(), Error> {
    let cause = match address {
        0 => "it gave address 0, which is null in C",
        _ if !address.is_multiple_of(align) => "it gave an address that is not aligned as asked",
        _ if address.checked_add(size).is_none() => "it gave a range that wraps around",
        _ => return Ok(()),
    };
    Err(fault(BackendErrorKind::Failed, function, 0, cause))
}

impl CustomBackend {
    /// # Safety
    /// `table` is null or valid, and its functions keep the header's promises.
    pub unsafe fn new(table: *const stowmem_backend) -> Result<Self, Failure> {
        let of = |table: *const stowmem_backend| {
            required((!table.is_null()).then_some(()), "the backend")?;
            // SAFETY: the caller's promise, which covers `host_memory`.
            let table = unsafe { read(table) }?;
            table.validate().map(|()| Self {
                table,
                host_memory: None,
                owns_context: AtomicBool::new(false),
            })
        };
        let mut backend = of(table)?;
        if !backend.table.host_memory.is_null() {
            let host = of(backend.table.host_memory)?;
            required(host.table.host_pointer, "host_pointer of host_memory")?;
            if host.table.flush.is_some() {
                return Err(Failure::invalid(
                    "host_memory must be coherent, and so have no flush",
                ));
            }
            backend.host_memory = Some(Box::new(host));
        }
        Ok(backend)
    }

    pub fn take_context(&self) {
        // The reference count that brings the drop about orders this before it.
        self.owns_context.store(true, Ordering::Relaxed);
        self.host_memory.iter().for_each(|host| host.take_context());
    }

    pub(super) fn outcome(
        &self,
        function: &'static str,
        status: stowmem_status,
        requested_bytes: u64,
    ) -> Result<(), Error> {
        let (kind, cause) = match status {
            STOWMEM_OK => return Ok(()),
            STOWMEM_UNSUPPORTED => return Err(Error::Unsupported(function)),
            STOWMEM_CAPTURING => return Err(Error::Capturing),
            STOWMEM_OUT_OF_MEMORY if requested_bytes > 0 => {
                return Err(Error::DeviceFull {
                    requested_bytes,
                    free_bytes: self.available_bytes().unwrap_or(0),
                });
            }
            STOWMEM_OUT_OF_MEMORY => (BackendErrorKind::Failed, "the backend is out of memory"),
            STOWMEM_RUINED => (BackendErrorKind::Ruined, "the backend is ruined"),
            _ => (BackendErrorKind::Failed, "the backend refused"),
        };
        Err(fault(kind, function, status, cause))
    }

    fn host_pointer(&self, address: u64) -> Option<NonNull<u8>> {
        let function = self.table.host_pointer?;
        // SAFETY: the table's giver vouched for it.
        let pointer = Callback::Backend.run(|| unsafe { function(self.table.context, address) });
        NonNull::new(pointer.cast())
    }

    /// Fails if the host is meant to reach this new memory, and can't.
    fn check_host_pointer(&self, address: u64) -> Result<(), Error> {
        if self.table.host_pointer.is_some() && self.host_pointer(address).is_none() {
            let cause = "it gave null for the backend's own memory";
            return Err(fault(BackendErrorKind::Failed, "host_pointer", 0, cause));
        }
        Ok(())
    }

    fn require_room(&self, requested_bytes: u64) -> Result<u64, Error> {
        match self.capacity() {
            Some(capacity_bytes) if requested_bytes > capacity_bytes => Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes,
            }),
            _ => Ok(requested_bytes),
        }
    }
}

impl Drop for CustomBackend {
    fn drop(&mut self) {
        // It may rest on this backend's context.
        self.host_memory = None;
        if let Some(destroy) = self.table.destroy.filter(|_| *self.owns_context.get_mut()) {
            // SAFETY: the table's giver asked for this last call.
            Callback::Backend.run(|| unsafe { destroy(self.table.context) });
        }
    }
}

// SAFETY: the header asks the functions for what the trait promises, and the accessors read a
// table that never changes.
unsafe impl Backend for CustomBackend {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let size = self.require_room(request.rounded_size(self.granule())?)?;
        let (align, mut address, mut note) = (request.alignment(), 0, 0);
        call!(self, acquire(size, align, &mut address, &mut note), asking size)?;
        let mut region = Region::new(address, size);
        region.token[0] = note;
        let checked = check_range("acquire", address, size, align)
            .and_then(|()| self.check_host_pointer(address));
        checked.inspect_err(|_| {
            // SAFETY: it was just given, and nobody has used it. The first error is the one to report.
            let _ = unsafe { self.release(region) };
        })?;
        Ok(region)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        call!(self, release(region.address, region.size, region.token[0]))
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.table.capacity_bytes).filter(|&bytes| bytes != 0)
    }

    fn available_bytes(&self) -> Option<u64> {
        let function = self.table.available_bytes?;
        // SAFETY: the table's giver vouched for it.
        Some(Callback::Backend.run(|| unsafe { function(self.table.context) }))
    }

    fn granule(&self) -> u64 {
        self.table.granule.max(1)
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.table.reserve.map(|_| self as _)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        self.table.create_stream.map(|_| self as _)
    }

    fn copies(&self) -> Option<&dyn Copies> {
        self.table.fill.map(|_| self as _)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        self.table.begin_capture.map(|_| self as _)
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        self.table.host_pointer.map(|_| self as _)
    }

    fn host_memory(&self) -> Option<&dyn Backend> {
        self.host_memory.as_deref().map(|host| host as _)
    }
}

// SAFETY: the header asks `host_pointer` for what the trait promises.
unsafe impl HostAccess for CustomBackend {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        (self.host_pointer(address))
            .expect("the backend's host_pointer gives null in memory that it gave a pointer to")
    }

    fn is_coherent(&self) -> bool {
        self.table.flush.is_none()
    }

    unsafe fn flush(&self, address: u64, size: u64) -> Result<(), Error> {
        (self.table.flush).map_or(Ok(()), |_| call!(self, flush(address, size)))
    }

    unsafe fn invalidate(&self, address: u64, size: u64) -> Result<(), Error> {
        (self.table.invalidate).map_or(Ok(()), |_| call!(self, invalidate(address, size)))
    }
}

// SAFETY: the header asks the functions for what the trait promises.
unsafe impl Pages for CustomBackend {
    fn page_size(&self) -> u64 {
        self.table.page_size
    }

    fn reservation_hint(&self) -> Option<u64> {
        Some(self.table.reservation_bytes).filter(|&bytes| bytes != 0)
    }

    fn reserve(&self, size: u64) -> Result<u64, Error> {
        let (size, mut address) = (Request::new(size).rounded_size(self.page_size())?, 0);
        call!(self, reserve(size, &mut address), asking size)?;
        check_range("reserve", address, size, self.page_size()).inspect_err(|_| {
            // SAFETY: it was just given, and nothing is mapped. The first error is the one to report.
            let _ = unsafe { self.unreserve(address, size) };
        })?;
        Ok(address)
    }

    unsafe fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        call!(self, unreserve(address, size))
    }

    fn create(&self, size: u64) -> Result<Chunk, Error> {
        let size = self.require_room(Request::new(size).rounded_size(self.page_size())?)?;
        let mut chunk = 0;
        call!(self, create_chunk(size, &mut chunk), asking size)?;
        Ok(Chunk::new(chunk, size))
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        call!(self, destroy_chunk(chunk.handle, chunk.size))
    }

    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        call!(self, map(address, chunk.handle, chunk.size), asking chunk.size)?;
        self.check_host_pointer(address).inspect_err(|_| {
            // SAFETY: it was just mapped, and nobody has used it. The first error is the one to report.
            let _ = unsafe { self.unmap(address, chunk) };
        })
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        call!(self, unmap(address, chunk.handle, chunk.size))
    }
}
