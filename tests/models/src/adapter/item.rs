//! A buffer of any kind, and what the model knows of it.

use std::ops::Range;
use stowmem::{Buffer, Error, PinRef, SparseBuffer, Spillable, Stream, Tier, View, ViewMut};

/// Contents are followed in this many parts, each all one byte.
pub const PARTS: usize = 4;

pub enum Memory {
    Plain(Buffer),
    /// With the pins that are held, and the address that each gave.
    Spillable(Spillable, Vec<(PinRef, u64)>),
    Sparse(SparseBuffer),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Unbacked,
    Unknown,
    Filled(u8),
}

pub struct Item {
    pub id: u32,
    pub memory: Memory,
    pub len: u64,
    pub align: u64,
    pub charged: bool,
    pub zeroed: bool,
    pub parts: [Part; PARTS],
}

impl Item {
    pub fn range(&self, part: usize) -> Range<u64> {
        let edge = |part: usize| self.len * part as u64 / PARTS as u64;
        edge(part)..edge(part + 1)
    }

    pub fn is_pinned(&self) -> bool {
        matches!(&self.memory, Memory::Spillable(_, pins) if !pins.is_empty())
    }

    /// The address that it will always have.
    pub fn fixed_address(&self) -> Option<u64> {
        match &self.memory {
            Memory::Plain(buffer) => Some(buffer.address()),
            Memory::Spillable(buffer, _) => buffer.kept_address(),
            Memory::Sparse(buffer) => Some(buffer.address()),
        }
    }

    /// Its length, if any of it is on the device.
    pub fn resident_len(&self) -> u64 {
        match &self.memory {
            Memory::Spillable(buffer, _) if buffer.tier() != Some(Tier::Device) => 0,
            _ => self.len,
        }
    }

    /// The bytes of whole pages that it has, if it is backed by the page.
    pub fn page_bytes(&self, page: u64) -> Option<u64> {
        match &self.memory {
            Memory::Plain(_) => None,
            Memory::Spillable(buffer, _) => {
                (buffer.kept_address()).map(|_| self.resident_len().next_multiple_of(page))
            }
            Memory::Sparse(_) => {
                let backed = (0..PARTS).filter(|&part| self.parts[part] != Part::Unbacked);
                let ranges = backed.map(|part| self.range(part));
                let pages = ranges.flat_map(|range| range.start / page..range.end.div_ceil(page));
                let mut pages: Vec<_> = pages.collect();
                pages.dedup();
                Some(pages.len() as u64 * page)
            }
        }
    }

    /// Gives `work` a part to read, if it is backed.
    pub fn read(
        &self,
        stream: &Stream,
        part: usize,
        work: impl FnOnce(View<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let range = self.range(part);
        match &self.memory {
            Memory::Plain(buffer) => work(buffer.view(range)?),
            Memory::Spillable(buffer, _) => work(buffer.pin(stream)?.view(range)?),
            Memory::Sparse(buffer) if self.parts[part] == Part::Unbacked => {
                assert!(matches!(buffer.view(range), Err(Error::NotBacked { .. })));
                Ok(())
            }
            Memory::Sparse(buffer) => work(buffer.view(range)?),
        }
    }

    /// Gives `work` a part to write, if it can be written. It says what the part then holds.
    pub fn write(
        &mut self,
        stream: &Stream,
        part: usize,
        work: impl FnOnce(ViewMut<'_>) -> Result<Part, Error>,
    ) -> Result<(), Error> {
        let range = self.range(part);
        self.parts[part] = match &mut self.memory {
            Memory::Plain(buffer) => work(buffer.view_mut(range)?),
            Memory::Spillable(buffer, pins) if !pins.is_empty() => {
                return match buffer.pin_mut(stream) {
                    Ok(_) => panic!("a write pin is not alone"),
                    Err(Error::Pinned) => Ok(()),
                    Err(error) => Err(error),
                };
            }
            Memory::Spillable(buffer, _) => work(buffer.pin_mut(stream)?.view_mut(range)?),
            Memory::Sparse(_) if self.parts[part] == Part::Unbacked => return Ok(()),
            Memory::Sparse(buffer) => work(buffer.view_mut(range)?),
        }?;
        Ok(())
    }

    /// Reads a part back, and compares every byte.
    pub fn verify(&mut self, stream: &Stream, part: usize) -> Result<(), Error> {
        let Part::Filled(byte) = self.parts[part] else {
            return Ok(());
        };
        self.read(stream, part, |view| {
            let mut bytes = vec![!byte; view.len() as usize];
            stream.download(&mut bytes, view)?;
            let (id, is_whole) = (self.id, bytes == vec![byte; bytes.len()]);
            assert!(is_whole, "part {part} of item {id} is not all {byte}");
            Ok(())
        })
    }
}
