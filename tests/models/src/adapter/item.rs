//! A buffer of any kind, and what the model knows of it.

use std::collections::BTreeSet;
use std::ops::Range;
use stowmem::{
    Buffer, Error, PinRef, SparseBuffer, Spillable, SpillableSparse, Stream, Tier, View, ViewMut,
};

/// Contents are followed in this many parts, each all one byte.
pub const PARTS: usize = 4;

pub enum Memory {
    Plain(Buffer),
    /// With the pins that are held, and the address that each gave.
    Spillable(Spillable, Vec<(PinRef, u64)>),
    Sparse(SparseBuffer),
    SpillableSparse(SpillableSparse),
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

/// A read may find the device full of memory that can't leave, but never the tiers below it.
fn assert_not_locked_in(error: &Error) {
    let is_a_tiers =
        matches!(error, Error::OverLimit { budget, .. } if budget.as_str().ends_with("tier"));
    assert!(
        !is_a_tiers && !matches!(error, Error::SpillFull { .. }),
        "{error}"
    );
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
            Memory::SpillableSparse(buffer) => Some(buffer.address()),
        }
    }

    /// Its length, if any of it is on the device.
    pub fn resident_len(&self) -> u64 {
        match &self.memory {
            Memory::Spillable(buffer, _) if buffer.tier() != Some(Tier::Device) => 0,
            Memory::SpillableSparse(buffer) if buffer.tier() != Some(Tier::Device) => 0,
            Memory::Sparse(buffer) if buffer.held_bytes() == 0 => 0,
            _ => self.len,
        }
    }

    /// The addresses that are backed by the page, if it is.
    pub fn paged_ranges(&self) -> Option<impl Iterator<Item = Range<u64>>> {
        let address = self
            .fixed_address()
            .filter(|_| !matches!(self.memory, Memory::Plain(_)))?;
        let is_backed =
            |&part: &usize| self.parts[part] != Part::Unbacked && self.resident_len() > 0;
        let ranges = (0..PARTS).filter(is_backed).map(|part| self.range(part));
        Some(
            ranges
                .filter(|it| !it.is_empty())
                .map(move |it| address + it.start..address + it.end),
        )
    }

    /// The pages that it has, or has a share of, by number.
    pub fn pages(&self, page: u64) -> Option<BTreeSet<u64>> {
        Some(
            (self
                .paged_ranges()?
                .flat_map(|it| it.start / page..it.end.div_ceil(page)))
            .collect(),
        )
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
            Memory::Spillable(buffer, _) => work(
                buffer
                    .pin(stream)
                    .inspect_err(assert_not_locked_in)?
                    .view(range)?,
            ),
            Memory::SpillableSparse(buffer) => {
                let pin = buffer.pin(stream).inspect_err(assert_not_locked_in)?;
                assert_eq!(
                    pin.view(range.clone()).is_err(),
                    self.parts[part] == Part::Unbacked
                );
                pin.view(range).map_or(Ok(()), work)
            }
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
            _ if self.parts[part] == Part::Unbacked => return Ok(()),
            Memory::SpillableSparse(buffer) => work(buffer.pin_mut(stream)?.view_mut(range)?),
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
            (stream.download(&mut bytes, view)).inspect_err(assert_not_locked_in)?;
            let (id, is_whole) = (self.id, bytes == vec![byte; bytes.len()]);
            assert!(is_whole, "part {part} of item {id} is not all {byte}");
            Ok(())
        })
    }
}
