//! Where bookkeeping lives: in fixed arrays, or on the global allocator.

use crate::Error;
use core::ops::DerefMut;

/// Where an allocator keeps its bookkeeping: [`Fixed`] or [`Growing`].
///
/// It is sealed. What it inherits is for this crate alone, and may change in any release.
pub trait Storage: Tables {}

/// The tables of a [`Storage`]. Not nameable outside the crate, which seals that trait.
pub trait Tables {
    /// Holds an entry for each block, live or free.
    type Blocks<T>: Table<T>;
    /// Holds an entry for each piece of memory from a backend, or each tag.
    type Regions<T>: Table<T>;
    /// Holds an entry for each timeline.
    type Timelines<T>: Table<T>;
}

/// A vector whose growth can fail.
pub trait Table<T>: DerefMut<Target = [T]> {
    const EMPTY: Self;

    /// Makes sure that `extra` more entries fit; `what` names them in the error.
    fn ensure_room(&mut self, extra: usize, what: &'static str) -> Result<(), Error>;

    /// Inserts into room that [`Table::ensure_room`] secured.
    fn insert_at(&mut self, index: usize, entry: T);

    fn remove_at(&mut self, index: usize) -> T;

    fn truncate_to(&mut self, len: usize);

    /// The bytes that the table occupies, used or not.
    fn bytes(&self) -> usize;

    /// Appends an entry, and gives its index.
    fn try_push(&mut self, entry: T, what: &'static str) -> Result<usize, Error> {
        self.ensure_room(1, what)?;
        let index = self.len();
        self.insert_at(index, entry);
        Ok(index)
    }
}

/// Bookkeeping inside the allocator itself, for programs with no global allocator.
///
/// There is room for `BLOCKS` blocks, live and free together; `REGIONS` pieces
/// of memory from a backend, and as many tags; and `TIMELINES` timelines.
#[derive(Debug)]
pub struct Fixed<const BLOCKS: usize, const REGIONS: usize = 16, const TIMELINES: usize = 1>;

impl<const B: usize, const R: usize, const L: usize> Storage for Fixed<B, R, L> {}

impl<const B: usize, const R: usize, const L: usize> Tables for Fixed<B, R, L> {
    type Blocks<T> = heapless::Vec<T, B>;
    type Regions<T> = heapless::Vec<T, R>;
    type Timelines<T> = heapless::Vec<T, L>;
}

impl<T, const N: usize> Table<T> for heapless::Vec<T, N> {
    const EMPTY: Self = Self::new();

    fn ensure_room(&mut self, extra: usize, what: &'static str) -> Result<(), Error> {
        if extra <= N - self.len() {
            Ok(())
        } else {
            Err(Error::BookkeepingFull { what })
        }
    }

    fn insert_at(&mut self, index: usize, entry: T) {
        assert!(self.insert(index, entry).is_ok(), "room was secured");
    }

    fn remove_at(&mut self, index: usize) -> T {
        self.remove(index)
    }

    fn truncate_to(&mut self, len: usize) {
        self.truncate(len);
    }

    fn bytes(&self) -> usize {
        N * size_of::<T>()
    }
}

/// `S`, with room for only as many blocks as it has for regions.
pub(crate) struct Few<S>(core::marker::PhantomData<S>);

impl<S: Storage> Storage for Few<S> {}

impl<S: Storage> Tables for Few<S> {
    type Blocks<T> = S::Regions<T>;
    type Regions<T> = S::Regions<T>;
    type Timelines<T> = S::Timelines<T>;
}

/// Bookkeeping that grows on the global allocator.
#[cfg(feature = "alloc")]
#[derive(Debug)]
pub struct Growing;

#[cfg(feature = "alloc")]
mod growing {
    use super::{Error, Growing, Storage, Table, Tables};
    use alloc::vec::Vec;

    impl Storage for Growing {}

    impl Tables for Growing {
        type Blocks<T> = Vec<T>;
        type Regions<T> = Vec<T>;
        type Timelines<T> = Vec<T>;
    }

    impl<T> Table<T> for Vec<T> {
        const EMPTY: Self = Self::new();

        fn ensure_room(&mut self, extra: usize, what: &'static str) -> Result<(), Error> {
            if extra <= self.capacity() - self.len() {
                return Ok(());
            }
            // Entries are found by 32-bit indices, whose top bit is a flag.
            let indexable = self.len().saturating_add(extra) < 1 << 31;
            // Growing by an eighth bounds the unused room, and is still linear overall.
            if indexable && self.try_reserve_exact(extra.max(self.len() / 8)).is_ok() {
                return Ok(());
            }
            Err(Error::BookkeepingFull { what })
        }

        fn insert_at(&mut self, index: usize, entry: T) {
            self.insert(index, entry);
        }

        fn remove_at(&mut self, index: usize) -> T {
            self.remove(index)
        }

        fn truncate_to(&mut self, len: usize) {
            self.truncate(len);
        }

        fn bytes(&self) -> usize {
            self.capacity() * size_of::<T>()
        }
    }
}
