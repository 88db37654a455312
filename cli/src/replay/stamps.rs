//! Shows that each block's memory is really there, and is its own until it is freed.
//!
//! A number of its own is copied to both ends of a block, and back before the
//! free. The copies are queued on the block's streams like a program's kernels,
//! and compared in batches.
//!
//! M1. A word of `staging` that a queued copy uses is not touched until `settle`.
//! M2. The blocks in `live` don't overlap, which the ends alone could not show.

use super::Fault;
use std::{cell::Cell, collections::BTreeMap};
use stowmem::{
    Backend, Error, RawStream,
    backend::{Copies, Region},
};

const STAGING_WORDS: usize = 8192;

#[derive(Clone, Copy)]
struct Stamp {
    address: u64,
    size: u64,
    word: [u8; 8],
    stream: RawStream,
}

impl Stamp {
    /// The address and length of each copy of the word.
    fn places(&self) -> impl Iterator<Item = (u64, usize)> + use<> {
        let tail = (self.size >= 16).then(|| (self.address + self.size - 8, 8));
        [(self.address, self.size.min(8) as usize)]
            .into_iter()
            .chain(tail)
    }
}

/// The caller keeps each block allocated from `write` to `check`, and after that
/// frees it in the order of the stream that it gave `check`, or calls `settle` first.
pub(super) struct Stamps<'a> {
    backend: &'a dyn Backend,
    copies: &'a dyn Copies,
    live: BTreeMap<u64, Stamp>,
    /// Where `staging` lies: in the memory that the device copies to and from without blocking.
    host: (&'a dyn Backend, Region),
    staging: &'a [Cell<[u8; 8]>],
    staged: usize,
    /// For each word on its way back: its index in `staging`, its length and its stamp.
    expected: Vec<(usize, usize, Stamp)>,
    written: u64,
    checked: u64,
}

impl<'a> Stamps<'a> {
    pub fn new(backend: &'a dyn Backend) -> Result<Self, Error> {
        let copies = backend.copies().ok_or(Error::Unsupported("copies"))?;
        let (host, access) = (backend.host_memory())
            .and_then(|host| Some((host, host.host_access()?)))
            .ok_or(Error::Unsupported("host memory"))?;
        let region = host.acquire((STAGING_WORDS as u64 * 8).into())?;
        let first = access.pointer(region.address).cast().as_ptr();
        Ok(Self {
            backend,
            copies,
            host: (host, region),
            live: BTreeMap::new(),
            // SAFETY: the region is this long, initialised, and ours until we are dropped.
            staging: unsafe { std::slice::from_raw_parts(first, STAGING_WORDS) },
            staged: 0,
            expected: Vec::new(),
            written: 0,
            checked: 0,
        })
    }

    pub fn write(&mut self, address: u64, size: u64, stream: RawStream) -> Result<(), Fault> {
        let below = self.live.range(..address + size).next_back();
        if below.is_some_and(|(start, stamp)| start + stamp.size > address) {
            return Err(Fault::Overwritten { address, size });
        }
        self.written += 1;
        // Odd, so that not even a one-byte stamp looks like fresh memory.
        let word = (self.written.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1).to_le_bytes();
        let stamp = Stamp {
            address,
            size,
            word,
            stream,
        };
        self.live.insert(address, stamp);
        for (to, len) in stamp.places() {
            let index = self.stage(word)?;
            let from = self.staging[index].as_ptr().cast();
            // SAFETY: the range is in a live block, on its stream, and the word stays put (M1).
            unsafe { self.copies.upload(stream, to, from, len as u64) }?;
        }
        Ok(())
    }

    pub fn check(&mut self, address: u64, stream: RawStream) -> Result<(), Fault> {
        let stamp = self.live.remove(&address).expect("every block is stamped");
        if stamp.stream != stream {
            // A program that frees on another stream has ordered the two itself.
            self.settle()?;
        }
        for (from, len) in stamp.places() {
            let index = self.stage([0; 8])?;
            self.expected.push((index, len, stamp));
            let to = self.staging[index].as_ptr().cast();
            // SAFETY: the block is live, its stamp was written earlier in this
            // stream's order, and nothing else uses the word (M1).
            unsafe { self.copies.download(stream, to, from, len as u64) }?;
        }
        self.checked += 1;
        Ok(())
    }

    /// Checks the blocks that were never freed, and gives how many were checked in all.
    pub fn check_the_rest(&mut self) -> Result<u64, Fault> {
        while let Some((&address, stamp)) = self.live.first_key_value() {
            self.check(address, stamp.stream)?;
        }
        self.settle()?;
        Ok(self.checked)
    }

    /// Waits for all the copies, and compares what came back.
    pub fn settle(&mut self) -> Result<(), Fault> {
        self.wait()?;
        self.staged = 0;
        for (
            index,
            len,
            Stamp {
                address,
                size,
                word,
                ..
            },
        ) in self.expected.drain(..)
        {
            if self.staging[index].get()[..len] != word[..len] {
                return Err(Fault::Overwritten { address, size });
            }
        }
        Ok(())
    }

    fn stage(&mut self, word: [u8; 8]) -> Result<usize, Fault> {
        if self.staged == STAGING_WORDS {
            self.settle()?;
        }
        self.staging[self.staged].set(word);
        self.staged += 1;
        Ok(self.staged - 1)
    }

    fn wait(&self) -> Result<(), Error> {
        self.backend
            .streams()
            .map_or(Ok(()), |streams| streams.sync_device())
    }
}

impl Drop for Stamps<'_> {
    fn drop(&mut self) {
        // After a failed wait, copies may still be running (M1).
        if self.wait().is_ok() {
            let (host, region) = self.host;
            // SAFETY: the region is from there, and its copies have ended. A refusal only leaks it.
            let _ = unsafe { host.release(region) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use stowmem::sim::Sim;

    const STREAM: RawStream = RawStream::DEFAULT;

    #[test]
    fn a_change_at_either_end_of_a_block_is_caught() {
        for (size, offset) in [(1, 0), (15, 7), (16, 15), (4096, 0), (4096, 4095)] {
            let sim = Sim::new();
            let address = sim.acquire(4096.into()).unwrap().address;
            let mut stamps = Stamps::new(&sim).unwrap();
            stamps.write(address, size, STREAM).unwrap();
            assert_eq!(stamps.check_the_rest().unwrap(), 1);

            stamps.write(address, size, STREAM).unwrap();
            // SAFETY: the byte is in the region, and this is the stamp's stream.
            unsafe { sim.copies().unwrap().fill(STREAM, address + offset, 0, 1) }.unwrap();
            assert!(matches!(
                stamps.check_the_rest(),
                Err(Fault::Overwritten { .. })
            ));
            sim.assert_no_violations();
        }
    }

    #[test]
    fn a_block_inside_another_is_caught() {
        let sim = Sim::new();
        let address = sim.acquire(4096.into()).unwrap().address;
        let mut stamps = Stamps::new(&sim).unwrap();
        stamps.write(address, 2048, STREAM).unwrap();
        stamps.write(address + 2048, 2048, STREAM).unwrap();
        assert!(stamps.write(address + 1024, 16, STREAM).is_err());
    }
}
