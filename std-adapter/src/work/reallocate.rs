//! A resize that moves the buffer when it must.

use crate::device::Flags;
use crate::{Buffer, Error, Name, Request, Stream, View};

impl Stream {
    /// Gives a buffer the request's length, and keeps as much of its contents as fits. It stays
    /// where it is if it can, as with [`Stream::resize`]. Otherwise a copy to new memory is queued, and
    /// for a moment both count against limits and budgets. New bytes may hold old data, unless the
    /// request is [zeroed](Request::zeroed).
    ///
    /// New memory is as the request says, with the buffer's tag and budget if it names none. A request
    /// for zeros, for a region of its own or never to block always gets new memory.
    ///
    /// # Errors
    /// As [`Stream::alloc`]. The buffer is unchanged.
    pub fn reallocate<'r>(
        &self,
        buffer: &mut Buffer,
        request: impl Into<Request<'r>>,
    ) -> Result<(), Error> {
        let request = request.into();
        request.block.with_size(1).rounded_size(1)?;
        let needs_new_memory = request.flags.intersects(Flags::ZEROED | Flags::NEVER_BLOCK)
            || request.block.has_own_region()
            || !buffer.address().is_multiple_of(request.block.alignment());
        if !needs_new_memory && !buffer.is_empty() && request.len() > 0 {
            match self.resize(buffer, request.len()) {
                Err(Error::NoRoomToGrow { .. }) => {}
                outcome => return outcome,
            }
        }
        *buffer = self.moved(buffer, (&*buffer).into(), request)?;
        Ok(())
    }

    /// New memory, with the tag and budget of `like`, that starts with as much of `contents` as fits.
    pub(super) fn moved(
        &self,
        like: &Buffer,
        contents: View<'_>,
        request: Request<'_>,
    ) -> Result<Buffer, Error> {
        self.require_same_device(&like.tracker.home)?;
        self.enter_uncaptured()?;
        let tag = (like.memory.as_ref())
            .and_then(|it| self.pool().with_pool(|pool| pool.tag_of(&it.block)));
        let tag = request.block.tag_name().or(tag.as_ref().map(Name::as_str));
        let request = request.or_budget(like.charge.as_ref().map(|it| it.budget()));
        let mut new = self.alloc(tag.map_or(request, |tag| request.tag(tag)))?;
        if new.is_empty() {
            // It keeps its budget, for when it grows again.
            new.charge = request.budget.map(|budget| budget.reserve(0)).transpose()?;
        }
        let kept = ..contents.len().min(new.len());
        self.refuse_blocking_fill(request.flags, contents.tracker)?;
        self.copy(new.view_mut(kept)?, contents.view(kept)?)?;
        Ok(new)
    }
}
