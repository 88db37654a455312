//! The simulated device's settings.

use crate::Sim;
use stowmem_core::{Error, MIB};

/// Settings for a [`Sim`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SimBuilder {
    pub(crate) capacity: Option<u64>,
    pub(crate) host_capacity: Option<u64>,
    pub(crate) page_size: u64,
    pub(crate) granule: u64,
    pub(crate) lag: Option<u64>,
    pub(crate) pages: bool,
    pub(crate) streams: bool,
    pub(crate) graphs: bool,
    pub(crate) contents: bool,
}

impl SimBuilder {
    pub(crate) const DEFAULT: Self = Self {
        capacity: None,
        host_capacity: None,
        page_size: 2 * MIB,
        granule: 256,
        lag: None,
        pages: true,
        streams: true,
        graphs: true,
        contents: true,
    };

    /// The size of the device. By default it has no limit.
    pub const fn capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// The most that its `host_memory` gives out. By default it has no limit.
    pub const fn host_capacity(mut self, bytes: u64) -> Self {
        self.host_capacity = Some(bytes);
        self
    }

    /// The smallest chunk: a power of two, 2 MiB by default.
    pub const fn page_size(mut self, bytes: u64) -> Self {
        self.page_size = bytes;
        self
    }

    /// What `acquire` rounds up to: a power of two, 256 by default.
    pub const fn granule(mut self, bytes: u64) -> Self {
        self.granule = bytes;
        self
    }

    /// Lets work finish by itself, `steps` steps after it was queued. A step is
    /// a piece of work queued on any stream, or a query that finds unfinished work.
    ///
    /// By default work finishes only on a host wait, or by [`Sim::finish`] and
    /// its like. That is the strictest test.
    pub const fn lag(mut self, steps: u64) -> Self {
        self.lag = Some(steps);
        self
    }

    /// Whether it offers `Pages`. It does by default.
    pub const fn pages(mut self, offered: bool) -> Self {
        self.pages = offered;
        self
    }

    /// Whether it offers `Streams`. It does by default. Without them it has no
    /// graphs, and all work ends before its call returns.
    pub const fn streams(mut self, offered: bool) -> Self {
        self.streams = offered;
        self
    }

    /// Whether it offers `Graphs`. It does by default.
    pub const fn graphs(mut self, offered: bool) -> Self {
        self.graphs = offered;
        self
    }

    /// Whether it keeps what is written to it. It does by default, at the cost
    /// of the bytes uploaded; otherwise every byte reads as [`Sim::JUNK`].
    pub const fn contents(mut self, kept: bool) -> Self {
        self.contents = kept;
        self
    }

    /// Makes the device.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the page size or granule is not a power of two.
    pub fn build(mut self) -> Result<Sim, Error> {
        if !self.page_size.is_power_of_two() {
            return Err(Error::InvalidArgument(
                "the page size is not a power of two",
            ));
        }
        if !self.granule.is_power_of_two() {
            return Err(Error::InvalidArgument("the granule is not a power of two"));
        }
        self.graphs &= self.streams;
        if !self.streams {
            self.lag = Some(0);
        }
        Ok(Sim::with(self))
    }
}
