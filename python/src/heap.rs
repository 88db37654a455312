//! A host device as a `malloc`, for libraries that touch their memory at once and free it by address.
//! `stowmem/cpp/heap.h` declares the functions for the plug-ins that are written in C++.

use crate::budget::Budget;
use crate::device::{Device, Place};
use crate::error::{Failure, Result};
use crate::process::PerProcess;
use crate::tagged;
use pyo3::prelude::*;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use stowmem::{Error, MIB, Name, Request, Stream};
use stowmem_capi_rlib::embedding;

/// From here on, zeros come cheaper from the kernel, which also commits none before it is used.
const LAZY_ZEROS_BYTES: u64 = 4 * MIB;

pub struct HostHeap {
    device: Device,
    /// Nobody queues work on it. It is busy only when memory comes from another stream, or is poisoned.
    stream: PerProcess<Stream>,
    tag: Option<Name>,
    budget: Option<Budget>,
    machine_bytes: u64,
}

/// The machine's memory and swap. The host backend would give more, and the kernel then kill its user.
fn machine_bytes() -> u64 {
    // SAFETY: any bits make one, and the call only fills it.
    let info = unsafe {
        let mut info: libc::sysinfo = std::mem::zeroed();
        libc::sysinfo(&mut info);
        info
    };
    (info.totalram + info.totalswap) * u64::from(info.mem_unit)
}

/// Gives 0 for a failure, and makes its reason the thread's `stowmem_last_error`.
pub fn address_or_null(address: Result<u64>) -> u64 {
    address.unwrap_or_else(|failure| {
        embedding::report_refusal(failure.to_string());
        0
    })
}

/// The reason for this thread's last failure, if that has not been taken yet.
#[pyfunction]
pub fn take_refusal() -> Option<String> {
    embedding::take_last_error()
}

impl HostHeap {
    /// Zero bytes get an address of their own.
    pub fn alloc(&self, bytes: u64, align: u64) -> Result<u64> {
        self.admit(bytes)?;
        let mut request = Request::new(bytes.max(1)).align(align);
        if let Some(tag) = &self.tag {
            request = request.tag(tag.as_str());
        }
        if let Some(budget) = &self.budget {
            request = request.budget(budget.get()?);
        }
        let address = self.stream.get()?.alloc_raw(request)?;
        self.settle().map(|()| address)
    }

    fn admit(&self, requested_bytes: u64) -> Result<(), Error> {
        match requested_bytes > self.machine_bytes {
            true => Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes: self.machine_bytes,
            }),
            false => Ok(()),
        }
    }

    /// Waits until the host may touch what the stream has just been given.
    fn settle(&self) -> Result<()> {
        let stream = self.stream.get()?;
        if !stream.is_idle()? {
            stream.synchronize()?;
        }
        Ok(())
    }

    pub fn alloc_zeroed(&self, bytes: u64) -> Result<u64> {
        // SAFETY: it only reads a constant.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let is_lazy = bytes >= LAZY_ZEROS_BYTES;
        let address = self.alloc(bytes, if is_lazy { page } else { 1 })?;
        let pages = bytes - bytes % page;
        // SAFETY: the bytes are ours alone. They are private and anonymous, so dropped pages read as zeros.
        unsafe {
            let dropped =
                is_lazy && libc::madvise(address as _, pages as _, libc::MADV_DONTNEED) == 0;
            let zeroed = if dropped { pages } else { 0 };
            ((address + zeroed) as *mut u8).write_bytes(0, (bytes - zeroed) as usize);
        }
        Ok(address)
    }

    /// After a failure the old memory is as it was.
    ///
    /// # Safety
    /// As for [`Self::free`].
    pub unsafe fn resize(&self, old: u64, bytes: u64, align: u64) -> Result<u64> {
        self.admit(bytes)?;
        let stream = self.stream.get()?;
        // SAFETY: the memory is the caller's, and goes back to raw form.
        let old_bytes = match unsafe { self.device.get()?.buffer_from_raw(old) } {
            Ok(mut buffer) => {
                let is_resized = old != 0 && stream.resize(&mut buffer, bytes.max(1)).is_ok();
                let old_bytes = buffer.len();
                buffer.into_raw();
                if is_resized {
                    return self.settle().map(|()| old);
                }
                Some(old_bytes)
            }
            Err(_) => None,
        };
        let new = self.alloc(bytes, align)?;
        let kept = old_bytes.map_or(bytes, |old_bytes| old_bytes.min(bytes));
        // SAFETY: the new block is ours alone, and the old one has `kept` bytes where its length is known.
        unsafe {
            let to = std::slice::from_raw_parts_mut(new as *mut u8, kept as usize);
            match old_bytes {
                Some(_) if kept == 0 => {}
                Some(_) => to.copy_from_slice(std::slice::from_raw_parts(old as _, kept as _)),
                None => read_inherited(to, old).inspect_err(|_| self.free(new, bytes))?,
            }
            self.free(old, kept);
        }
        Ok(new)
    }

    /// `bytes` is only a hint. What is not this process's, such as a parent's memory, is left alone.
    ///
    /// # Safety
    /// `address` is 0, or is the caller's and not used again.
    pub unsafe fn free(&self, address: u64, bytes: u64) {
        let Ok(stream) = self.stream.get() else {
            return;
        };
        // SAFETY: the caller's promise.
        if unsafe { stream.free_raw(address, bytes) }.is_err()
            && let Ok(slabs) = self.device.slabs()
        {
            slabs.free(address);
        }
    }
}

/// Only the parent knows the length of what a child inherits. The kernel reads as far as it safely can.
fn read_inherited(to: &mut [u8], from: u64) -> Result<()> {
    let memory = std::fs::File::open("/proc/self/mem").or(Err(Failure::Forked))?;
    match memory.read_exact_at(to, from) {
        Err(error) if error.raw_os_error() != Some(libc::EIO) => Err(Failure::Forked),
        _ => Ok(()),
    }
}

/// Keeps a heap alive for a plug-in.
#[pyclass(frozen, module = "stowmem._native")]
pub struct Heap(pub Arc<HostHeap>);

#[pymethods]
impl Heap {
    #[new]
    #[pyo3(signature = (device, tag=None, budget=None))]
    fn new(device: Device, tag: Option<&str>, budget: Option<Budget>) -> Result<Self> {
        if device.place != Place::Host {
            return Err(Failure::Invalid(format!(
                "this needs a device on the 'host' backend, not '{}'",
                device.backend()
            )));
        }
        let owner = device.clone();
        let heap = HostHeap {
            stream: PerProcess::new(move |_| Ok(owner.get()?.new_stream()?))?,
            tag: tag.map(Name::new).transpose()?,
            machine_bytes: machine_bytes(),
            device,
            budget,
        };
        Ok(Self(Arc::new(heap)))
    }

    /// Gives a `stowmem_heap*` that is valid for good.
    fn leak(&self) -> usize {
        Arc::into_raw(self.0.clone()) as usize
    }
}

#[unsafe(no_mangle)]
extern "C" fn stowmem_heap_alloc(heap: &HostHeap, bytes: u64, align: u64) -> u64 {
    address_or_null(heap.alloc(bytes, align))
}

#[unsafe(no_mangle)]
extern "C" fn stowmem_heap_alloc_tensor(heap: &HostHeap, bytes: u64) -> u64 {
    let tagged = |tag| {
        heap.admit(bytes)?;
        heap.device.slabs()?.alloc(tag, bytes)
    };
    address_or_null(tagged::thread_tag().map_or_else(|| heap.alloc(bytes, 1), tagged))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stowmem_heap_resize(heap: &HostHeap, old: u64, bytes: u64, align: u64) -> u64 {
    // SAFETY: the header asks for the same promise.
    address_or_null(unsafe { heap.resize(old, bytes, align) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stowmem_heap_free(heap: &HostHeap, address: u64, bytes: u64) {
    // SAFETY: the header asks for the same promise.
    unsafe { heap.free(address, bytes) }
}

#[unsafe(no_mangle)]
extern "C" fn stowmem_heap_trim(heap: &HostHeap) {
    // What the backend won't take back is still usable.
    let _ = heap.device.get().map(|device| device.trim(0));
}
