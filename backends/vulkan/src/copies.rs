//! Fills and copies. Those to and from the host block, unless its bytes are in our own coherent memory.

use crate::backend::Device;
use crate::lock;
use crate::timeline::Point;
use ash::vk;
use stowmem_core::backend::{Copies, HostAccess, RawStream};
use stowmem_core::{Backend, Error, MIB};

/// `vkCmdFillBuffer` sets only whole words.
const WORD: u64 = 4;
const BOUNCE_BYTES: u64 = 4 * MIB;

/// The backend's own bits of host memory, which last as long as it does.
#[derive(Default)]
pub(crate) struct Scratch {
    /// A word of each byte, which the ragged ends of a fill are copied from.
    words: Option<u64>,
    /// Idle regions that the host's other memory is copied through.
    bounces: Vec<u64>,
}

impl Device {
    fn in_buffer(&self, address: u64) -> Result<(vk::Buffer, u64), Error> {
        let place = self.staging.addresses.locate(address)?;
        if place.buffer == vk::Buffer::null() {
            return Err(Error::Unsupported(
                "fills and copies in memory that is one resource's alone",
            ));
        }
        Ok((place.buffer, place.offset))
    }

    fn word_of(&self, byte: u8) -> Result<u64, Error> {
        let mut scratch = lock(&self.scratch);
        let words = match scratch.words {
            Some(words) => words,
            None => {
                let words: [_; 256] = std::array::from_fn(|byte| [byte as u8; WORD as usize]);
                let address = self.staging.acquire((256 * WORD).into())?.address;
                // SAFETY: the region is new, and as long as the words.
                unsafe { self.staging.pointer(address).cast().write(words) };
                *scratch.words.insert(address)
            }
        };
        Ok(words + u64::from(byte) * WORD)
    }

    /// # Safety
    /// As [`Copies::copy`], and `size` is not 0.
    unsafe fn transfer(
        &self,
        stream: RawStream,
        to: u64,
        from: u64,
        size: u64,
    ) -> Result<Point, Error> {
        let ((target, dst_offset), (source, src_offset)) =
            (self.in_buffer(to)?, self.in_buffer(from)?);
        let range = vk::BufferCopy {
            src_offset,
            dst_offset,
            size,
        };
        let device = self.context.device();
        // SAFETY: the caller's promise.
        unsafe {
            (self.scheduler.stream(stream)?)
                .record(|commands| device.cmd_copy_buffer(commands, source, target, &[range]))
        }
    }

    /// Once the stream is idle, calls `carry` with a region to copy through, and the offset and
    /// length of each piece of `size` bytes. `carry` returns only once its copy has ended.
    fn bounce(
        &self,
        stream: RawStream,
        size: u64,
        carry: impl Fn(u64, u64, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.scheduler.stream(stream)?.tail().wait()?;
        let idle = lock(&self.scratch).bounces.pop();
        let new = || {
            self.staging
                .acquire(BOUNCE_BYTES.into())
                .map(|it| it.address)
        };
        let bounce = idle.map_or_else(new, Ok)?;
        let outcome = (0..size)
            .step_by(BOUNCE_BYTES as usize)
            .try_for_each(|done| carry(bounce, done, BOUNCE_BYTES.min(size - done)));
        // After a failed wait, the device may still be using it.
        if self.scheduler.stream(stream)?.tail().wait().is_ok() {
            lock(&self.scratch).bounces.push(bounce);
        }
        outcome
    }
}

// SAFETY: each is a step of its stream, over exactly these bytes. Mapped memory always has a value.
unsafe impl Copies for Device {
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        if size == 0 {
            return Ok(());
        }
        let (buffer, start) = self.in_buffer(to)?;
        let end = start + size;
        let first_word = start.next_multiple_of(WORD).min(end);
        let words_end = (end - end % WORD).max(first_word);
        let mut ends = Vec::new();
        for ragged in [start..first_word, words_end..end] {
            if !ragged.is_empty() {
                let (source, src_offset) = self.in_buffer(self.word_of(byte)?)?;
                let range = vk::BufferCopy {
                    src_offset,
                    dst_offset: ragged.start,
                    size: ragged.end - ragged.start,
                };
                ends.push((source, range));
            }
        }
        let (device, word) = (self.context.device(), u32::from_ne_bytes([byte; 4]));
        // SAFETY: the three parts tile the caller's range, and the words last as long as the device.
        let queued = unsafe {
            self.scheduler.stream(stream)?.record(|commands| {
                if first_word < words_end {
                    device.cmd_fill_buffer(
                        commands,
                        buffer,
                        first_word,
                        words_end - first_word,
                        word,
                    );
                }
                for (source, range) in ends {
                    device.cmd_copy_buffer(commands, source, buffer, &[range]);
                }
            })
        };
        queued.map(drop)
    }

    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        match self.staging.addresses.of_pointer(from.addr(), size) {
            _ if size == 0 => Ok(()),
            // SAFETY: the caller's promise.
            Some(from) => unsafe { self.copy(stream, to, from, size) },
            // SAFETY: the piece is within the caller's ranges, and the region is this call's alone.
            None => self.bounce(stream, size, |bounce, done, len| unsafe {
                let staged = self.staging.pointer(bounce).as_ptr();
                staged.copy_from_nonoverlapping(from.add(done as usize), len as usize);
                self.transfer(stream, to + done, bounce, len)?.wait()
            }),
        }
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        match self.staging.addresses.of_pointer(to.addr(), size) {
            _ if size == 0 => Ok(()),
            // SAFETY: the caller's promise.
            Some(to) => unsafe { self.copy(stream, to, from, size) },
            // SAFETY: the piece is within the caller's ranges, and the region is this call's alone.
            None => self.bounce(stream, size, |bounce, done, len| unsafe {
                self.transfer(stream, bounce, from + done, len)?.wait()?;
                let staged = self.staging.pointer(bounce).as_ptr();
                staged.copy_to_nonoverlapping(to.add(done as usize), len as usize);
                Ok(())
            }),
        }
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        match size {
            0 => Ok(()),
            // SAFETY: the caller's promise.
            _ => unsafe { self.transfer(stream, to, from, size) }.map(drop),
        }
    }

    fn copy_family(&self) -> Option<&'static str> {
        Some(self.scheduler.family)
    }
}
