//! The device, as the backend of a pool above it.
//!
//! A request to the device may wait, spill and call the user's handler, and so can't be
//! made under the pool's lock. This backend only notes what it was asked for. The
//! caller gets that with the lock released, offers it, and asks the pool again.

use crate::pool::GRANULE;
use crate::{Backend, Buffer, Error};
use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use stowmem_core::backend::{Capabilities, Region};
use stowmem_core::{Mark, Request};

/// A size and an alignment.
pub(super) type Shape = (u64, u64);

/// What the device said to the shapes that one call has needed so far.
pub(super) type Answers = Vec<(Shape, Result<Buffer, Error>)>;

/// A buffer that pieces were cut from. Its own uses say nothing of their work, so a panic
/// that passes it must leak it.
pub(super) type Cut = ManuallyDrop<Buffer>;

#[derive(Default)]
pub(super) struct Ledger {
    pub answers: Answers,
    /// What was asked for, and has no answer.
    pub wanted: Option<Shape>,
    pub held: HashMap<u64, Cut>,
    /// To be freed after these marks, once the lock is released.
    pub released: Vec<(Cut, Mark)>,
}

#[derive(Default)]
pub(super) struct Parent(pub RefCell<Ledger>);

// SAFETY: a region is a buffer of the size and alignment asked for, which is kept until
// it is released. It is given out under its stream's mark, and freed after the one it comes back with.
unsafe impl Backend for Parent {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let ledger = &mut *self.0.borrow_mut();
        let shape = (request.rounded_size(GRANULE)?, request.alignment());
        let Some(at) = ledger.answers.iter().position(|answer| answer.0 == shape) else {
            ledger.wanted.get_or_insert(shape);
            return Err(Error::Unsupported("growth under the pool's lock"));
        };
        // A refusal stays, and answers the same request again.
        ledger.answers[at].1.as_ref().map_err(|&refusal| refusal)?;
        let buffer = ledger.answers.swap_remove(at).1?;
        let mut region = Region::new(buffer.address(), buffer.len());
        region.mark = buffer.tracker.home.timeline().mark();
        ledger.held.insert(region.address, Cut::new(buffer));
        Ok(region)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        let ledger = &mut *self.0.borrow_mut();
        let buffer = ledger.held.remove(&region.address);
        (ledger.released).extend(buffer.map(|buffer| (buffer, region.mark)));
        Ok(())
    }

    fn granule(&self) -> u64 {
        GRANULE
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::MARKS
    }
}
