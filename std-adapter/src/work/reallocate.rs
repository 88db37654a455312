//! A resize that moves the buffer when it must.

use crate::device::Flags;
use crate::{Buffer, Error, Name, Request, Stream, View};
use stowmem_core::Mark;
use stowmem_core::internal::{Neighbours, TagOf};

impl Stream {
    /// Gives a buffer the request's length, and keeps as much of its contents as fits. It stays
    /// where it is if it can, as with [`Stream::resize`]. Otherwise a copy to new memory is queued, and
    /// for a moment both count against limits and budgets. New bytes may hold old data, unless the
    /// request is [zeroed](Request::zeroed).
    ///
    /// New memory is as the request says, and otherwise as the buffer's was: its tag, budget, alignment, note and
    /// `long_lived` carry over. An empty buffer has no memory, and so keeps only its budget. A request
    /// for another tag or budget, for zeros, for a region of its own or never to block always gets new
    /// memory. The last is refused while another stream is using a buffer that the host can touch.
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
            || !buffer.address().is_multiple_of(request.block.alignment())
            || self.counts_elsewhere(buffer, &request)?;
        if !needs_new_memory && !buffer.is_empty() && request.len() > 0 {
            match self.resize(buffer, request.len()) {
                Err(Error::NoRoomToGrow { .. }) => {}
                outcome => return outcome,
            }
        }
        if request.flags.contains(Flags::NEVER_BLOCK) && self.has_coherent_memory() {
            // The host would wait for that work, behind the copy, though it found this stream idle.
            let fences = buffer.tracker.fences();
            if !(fences.iter()).all(|it| it.is_on(self.timeline()) || it.is_finished()) {
                return Err(Error::WouldBlock { mark: Mark::IDLE });
            }
        }
        *buffer = self.moved(buffer, (&*buffer).into(), request)?;
        Ok(())
    }

    /// Whether new memory would count under another budget or tag than `buffer` does.
    fn counts_elsewhere(&self, buffer: &Buffer, request: &Request<'_>) -> Result<bool, Error> {
        self.require_same_device(&buffer.tracker.home)?;
        let own = buffer.charge.as_ref().map(|it| it.budget());
        let attached = (self.attached_for(request)).filter(|_| request.len() > buffer.len());
        let is_new = |tag| self.tag_of(buffer).is_none_or(|it| it.as_str() != tag);
        Ok(request.budget.or(own).or(attached.as_ref()) != own
            || request.block.tag_name().is_some_and(is_new))
    }

    fn tag_of(&self, buffer: &Buffer) -> Option<Name> {
        let memory = buffer.memory.as_ref()?;
        self.pool().with_pool(|pool| pool.tag_of(&memory.block))
    }

    /// New memory, like that of `like` wherever the request is silent, that starts with as much of `contents` as fits.
    pub(super) fn moved(
        &self,
        like: &Buffer,
        contents: View<'_>,
        request: Request<'_>,
    ) -> Result<Buffer, Error> {
        self.require_same_device(&like.tracker.home)?;
        self.enter_uncaptured()?;
        let tag = self.tag_of(like);
        let tag = request.block.tag_name().or(tag.as_ref().map(Name::as_str));
        let mut request = request.or_budget(like.charge.as_ref().map(|it| it.budget()));
        if let Some(memory) = &like.memory {
            let old = (self.pool()).with_pool(|it| it.placement().request_like(&memory.block));
            request = request.align(request.block.alignment().max(1 << memory.align_log2));
            if old.is_long_lived() {
                request = request.long_lived();
            }
            let note = request.block.noted().or(old.noted());
            request = note.map_or(request, |note| request.note(note));
        }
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
