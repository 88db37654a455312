//! Fills and copies, as jobs.

use super::Scheduler;
use super::queue::Job;
use crate::os;
use stowmem_core::Error;
use stowmem_core::backend::{Copies, RawStream};

// SAFETY: each is one job on its stream, over memory that started as zeros.
unsafe impl Copies for Scheduler {
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        self.submit(
            stream,
            Job::Fill {
                to: os::pointer(to).as_ptr(),
                byte,
                len: size as usize,
            },
        )
    }

    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        self.submit(
            stream,
            Job::Copy {
                to: os::pointer(to).as_ptr(),
                from,
                len: size as usize,
            },
        )
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        self.submit(
            stream,
            Job::Copy {
                to,
                from: os::pointer(from).as_ptr(),
                len: size as usize,
            },
        )
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        // SAFETY: a device address is a host address, and the caller's promise is the same.
        unsafe { self.upload(stream, to, os::pointer(from).as_ptr(), size) }
    }

    fn copy_family(&self) -> Option<&'static str> {
        Some("host")
    }
}
