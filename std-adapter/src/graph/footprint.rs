//! The memory outside its pool that a graph's work touches.

use crate::device::Access;
use crate::sparse::Ranges;
use crate::{Device, Error, View};
use stowmem_core::internal::not_given;

/// Addresses, by device, since two devices may use the same ones.
#[derive(Clone, Default)]
pub(super) struct Footprint(Vec<(Device, Access, Ranges)>);

impl Footprint {
    pub fn add(&mut self, view: View<'_>, access: Access) {
        let key = (view.tracker.home.device(), access);
        let known =
            (self.0.iter()).position(|(device, access, _)| (device, *access) == (&key.0, key.1));
        let index = known.unwrap_or_else(|| {
            self.0.push((key.0, key.1, Ranges::default()));
            self.0.len() - 1
        });
        self.0[index]
            .2
            .insert(view.address()..view.address() + view.len());
    }

    /// Strikes out what `view` covers. A view to write covers reads too.
    pub fn cover(&mut self, view: View<'_>, given: Access) {
        for (device, needed, ranges) in &mut self.0 {
            if device.0.is_on_device_of(&view.tracker.home)
                && (given == Access::Write || given == *needed)
            {
                ranges.remove(&(view.address()..view.address() + view.len()));
            }
        }
    }

    /// Names a range that is not struck out, if there is one.
    pub fn require_covered(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(|(_, access, ranges)| {
            ranges.set.iter().next().map_or(Ok(()), |range| {
                let len = range.end - range.start;
                Err(not_given(range.start, len, *access == Access::Write))
            })
        })
    }
}
