//! A swap file and a swap space, with failing calls and damage, against bytes in memory.

use crate::{Counts, FileFault, Target, overlap, random_script, size, steps};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use stowmem::KIB;
use stowmem::host::{Checksum, Extent, SwapBuffer, SwapError, SwapErrorKind, SwapFile, SwapSpace};

const FILE_BYTES: u64 = 40_000;
const CAPACITY: u64 = 256 * KIB;

/// A swap file's reads, writes and buffers, and a swap space's extents.
pub static SWAP: Target = Target {
    run,
    seed: random_script,
};

struct Stored {
    extent: Extent,
    bytes: Vec<u8>,
    checksum: Checksum,
}

struct World {
    file: SwapFile,
    /// What the file holds.
    image: Vec<u8>,
    /// Each with what it holds, and whether it is mapped.
    buffers: Vec<(SwapBuffer, Vec<u8>, bool)>,
    space: SwapSpace,
    page: u64,
    stored: Vec<Stored>,
    counts: Counts,
}

fn run(script: &[u8]) -> Counts {
    let (dir, fault) = (std::env::temp_dir(), FileFault::default());
    let space = SwapSpace::with_capacity(&dir, CAPACITY).unwrap();
    let mut world = World {
        file: SwapFile::create(&dir, FILE_BYTES).unwrap(),
        image: vec![0; FILE_BYTES as usize],
        buffers: Vec::new(),
        page: space.alloc(1).map(|_held| space.held_bytes()).unwrap(),
        space,
        stored: Vec::new(),
        counts: Counts::new(),
    };
    world.file.intercept(fault.hook());
    world.space.intercept(fault.hook());
    for &[kind, a, b, c] in steps(script).1 {
        if kind >= 224 {
            fault.inject(c % 2, c & 2 == 0);
        }
        let outcome = world.step(kind % 8, a, b, c);
        let struck = fault.clear();
        world.counts.add("faults", struck);
        if let Err(error) = outcome {
            assert!(struck && error.kind() == SwapErrorKind::Io, "{error}");
        }
        world.compare();
    }
    for stored in world.stored.drain(..) {
        assert!(stored.read().unwrap() == stored.bytes);
    }
    drop(world.space.alloc(CAPACITY).unwrap());
    let left = std::fs::metadata(world.space.path()).unwrap();
    assert_eq!((world.space.held_bytes(), left.size()), (0, 0));
    world.counts
}

impl Stored {
    fn read(&self) -> Result<Vec<u8>, SwapError> {
        let mut bytes = vec![0; self.bytes.len()];
        self.extent.read_checked(0, &mut bytes, self.checksum)?;
        Ok(bytes)
    }
}

/// Bytes that never match themselves at a shift of whole pages.
fn pattern(len: u64, seed: u8) -> Vec<u8> {
    let unit: Vec<_> = (0..251).map(|byte| byte ^ seed).collect();
    unit.repeat(len as usize / 251 + 1)[..len as usize].to_vec()
}

impl World {
    fn step(&mut self, kind: u8, a: u8, b: u8, c: u8) -> Result<(), SwapError> {
        let start = match a {
            255 => u64::MAX - 7,
            _ => u64::from(a) * 160,
        };
        let len = size(FILE_BYTES / 2, b);
        match kind {
            0 => {
                let bytes = pattern(len, c);
                let outcome = self.file.write_at(start, &bytes);
                if self.admitted(outcome, start, len, true)?.is_some() {
                    self.image[start as usize..][..bytes.len()].copy_from_slice(&bytes);
                }
            }
            1 => self.get(start, len, c)?,
            2 if !self.buffers.is_empty() => {
                let (buffer, bytes, _) = self.buffers.remove(usize::from(a) % self.buffers.len());
                let (start, len) = (buffer.offset(), bytes.len());
                if b < 192 {
                    let outcome = buffer.put().map_err(|rejected| {
                        assert!(*rejected.value == *bytes, "a failed put lost its bytes");
                        rejected.error
                    });
                    if self.admitted(outcome, start, len as u64, true)?.is_some() {
                        self.image[start as usize..][..len].copy_from_slice(&bytes);
                    }
                }
            }
            3..=5 => self.store(size(CAPACITY / 2, b), c)?,
            6 | 7 if !self.stored.is_empty() => {
                let stored = self.stored.remove(usize::from(a) % self.stored.len());
                assert!(stored.read()? == stored.bytes);
                if b >= 240 {
                    self.damage(&stored, c);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks that a call on the file was refused if, and only if, it had to be.
    fn admitted<T>(
        &mut self,
        outcome: Result<T, SwapError>,
        start: u64,
        len: u64,
        writes: bool,
    ) -> Result<Option<T>, SwapError> {
        let range = start..start.saturating_add(len);
        let is_mapped = |(buffer, bytes, mapped): &(SwapBuffer, Vec<u8>, bool)| {
            *mapped && overlap(&range, &range_of(buffer, bytes))
        };
        let in_use = writes && self.buffers.iter().any(is_mapped);
        match outcome.as_ref().map_err(SwapError::kind) {
            Err(SwapErrorKind::OutOfBounds { .. }) => assert!(range.end > FILE_BYTES),
            Err(SwapErrorKind::InUse) => assert!(in_use),
            _ => {
                assert!(range.end <= FILE_BYTES && !in_use);
                return outcome.map(Some);
            }
        }
        self.counts.add("refused ranges", true);
        Ok(None)
    }

    fn get(&mut self, start: u64, len: u64, how: u8) -> Result<(), SwapError> {
        let getters = [SwapFile::get, SwapFile::map, SwapFile::get_blank];
        let outcome = getters[usize::from(how % 3)](&self.file, start, len);
        let Some(mut buffer) = self.admitted(outcome, start, len, false)? else {
            return Ok(());
        };
        let mut bytes = self.image[start as usize..][..len as usize].to_vec();
        if how % 3 == 2 {
            bytes.fill(0);
        }
        // Only half is changed, so that a mapping still reads the rest from the file.
        let half = bytes.len() / 2;
        bytes[..half].fill(how);
        buffer[..half].fill(how);
        self.buffers.push((buffer, bytes, how % 3 == 1));
        Ok(())
    }

    fn held_bytes(&self) -> u64 {
        let lens = self.stored.iter().map(|stored| stored.bytes.len() as u64);
        lens.map(|len| len.next_multiple_of(self.page)).sum()
    }

    fn store(&mut self, len: u64, seed: u8) -> Result<(), SwapError> {
        let fits = self.held_bytes() + len.next_multiple_of(self.page) <= CAPACITY;
        let extent = match self.space.alloc(len) {
            Err(error) if matches!(error.kind(), SwapErrorKind::Refused(_)) => {
                assert!(!fits, "{error}");
                self.counts.add("exhaustion", true);
                return Ok(());
            }
            outcome => outcome?,
        };
        assert!(fits);
        let bytes = pattern(len, seed);
        let checksum = extent.write_checked(0, &bytes)?;
        self.counts.add("allocations", true);
        self.stored.push(Stored {
            extent,
            bytes,
            checksum,
        });
        Ok(())
    }

    /// Flips a bit of `stored` behind the space's back.
    fn damage(&mut self, stored: &Stored, bit: u8) {
        let path = self.space.path();
        let whole = std::fs::read(&path).unwrap();
        let mut pages = (0..whole.len()).step_by(self.page as usize);
        let at = pages.find(|&at| whole[at..].starts_with(&stored.bytes));
        let at = at.expect("the extent is in the file");
        let file = File::options().write(true).open(path).unwrap();
        (file.write_all_at(&[whole[at] ^ 1 << (bit % 8)], at as u64)).unwrap();
        // The match may have lain inside another extent: one of them must notice.
        let mut reads = self.stored.iter().chain([stored]).map(Stored::read);
        assert!(reads.any(|read| read.is_err()), "damage went unnoticed");
        file.write_all_at(&whole[at..=at], at as u64).unwrap();
        self.counts.add("damage", true);
    }

    fn compare(&self) {
        let mut bytes = vec![0; self.image.len()];
        self.file.read_at(0, &mut bytes).unwrap();
        assert!(bytes == self.image, "the file differs");
        for (buffer, bytes, _) in &self.buffers {
            assert!(**buffer == **bytes, "a buffer changed under its holder");
        }
        assert_eq!(self.space.held_bytes(), self.held_bytes());
    }
}

fn range_of(buffer: &SwapBuffer, bytes: &[u8]) -> Range<u64> {
    buffer.offset()..buffer.offset() + bytes.len() as u64
}
