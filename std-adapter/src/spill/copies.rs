//! The copies that one buffer has.

use super::borrowing::Borrowed;
use super::file_frees::FileFrees;
use super::file_io::Source;
use super::registry::{Listing, Shelf, TIERS, Tier};
use super::resident::{Place, Resident};
use crate::{Buffer, Reservation, View};
use std::sync::Arc;

pub(super) struct InHost {
    pub _listing: Listing,
    pub buffer: Buffer,
}

pub(super) struct InFile {
    pub _listing: Listing,
    /// `None` only during the drop.
    pub slot: Option<Box<dyn Source>>,
    pub frees: Arc<FileFrees>,
    pub _charge: Reservation,
}

impl InFile {
    pub fn source(&self) -> &dyn Source {
        self.slot.as_deref().expect("it has not been dropped")
    }
}

impl Drop for InFile {
    /// Before the charge is refunded, so that whoever is charged next finds the slot queued.
    fn drop(&mut self) {
        (self.slot.take().into_iter()).for_each(|slot| self.frees.queue(slot));
    }
}

/// A buffer's copies. Only a claim or a read pin clones one, so a write pin is alone with its own.
#[derive(Clone, Default)]
pub(super) struct Copies {
    /// A write pin takes it away for as long as it lives.
    pub device: Option<Arc<Resident>>,
    pub host: Option<Arc<InHost>>,
    pub file: Option<Arc<InFile>>,
    /// Given up as soon as there is another.
    pub borrowed: Option<Arc<Borrowed>>,
    /// Whether the contents may differ from the origin's.
    pub modified: bool,
}

impl Copies {
    pub fn has(&self, tier: Tier) -> bool {
        match tier {
            Tier::Device => self.device.is_some(),
            Tier::Host => self.host.is_some(),
            Tier::File => self.file.is_some(),
        }
    }

    /// Whether the contents would survive the loss of the copy in `tier`.
    pub fn can_spare(&self, tier: Tier) -> bool {
        let elsewhere = |other| other != tier && self.has(other);
        !self.modified
            || (tier == Tier::Device && self.borrowed.is_some())
            || TIERS.into_iter().any(elsewhere)
    }

    pub fn place_in(&self, tier: Tier) -> Option<Place> {
        match tier {
            Tier::Device => self.device.as_ref().map(|it| it.memory.place()),
            Tier::Host => self.host.as_ref().map(|it| Place::of(&it.buffer)),
            Tier::File => self.file.as_ref().map(|_| Place::Apart),
        }
    }

    pub fn in_file(&self) -> Option<(Shelf, &dyn Source)> {
        let borrowed = self
            .borrowed
            .as_ref()
            .map(|it| (Shelf::Borrowed, &it.bytes as _));
        borrowed.or(self.file.as_ref().map(|it| (Shelf::File, it.source())))
    }

    /// The copy in memory that is cheapest to read: the host's needs no staging.
    pub fn in_memory(&self) -> Option<(Shelf, View<'_>)> {
        let host = (self.host.as_ref()).map(|copy| (Shelf::Host, (&copy.buffer).into()));
        host.or((self.device.as_ref()).map(|copy| (Shelf::Device, copy.memory.view())))
    }
}
