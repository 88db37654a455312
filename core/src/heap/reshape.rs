//! Changing a live block where it stands: growing, shrinking and keeping parts.
//!
//! Each operation checks everything and secures its nodes before it changes any.

use super::Heap;
use super::access::{HeapAccess, Site, SlowPath};
use super::layout::{Layout, Tenant};
use super::search::{Want, is_ready};
use crate::block::TagId;
use crate::placement::Freed;
use crate::{Block, Error, Mark, Progress, Request, Storage};
use core::ops::Range;

impl<S: Storage> Layout<S> {
    /// The addresses that `block` would grow over, if they are vacant and usable.
    pub fn growth(
        &self,
        block: &Block,
        want: &Want,
        progress: &mut dyn Progress,
    ) -> Result<Range<u64>, Error> {
        let node = self.node_of(block)?;
        let requested_bytes = want.tenant.requested_bytes;
        let end = node
            .address
            .checked_add(want.size)
            .ok_or(Error::SizeOverflow { requested_bytes })?;
        let mut reach = node.end();
        for next in self
            .from(node.after)
            .take_while(|next| next.word.is_vacant() && next.address < end)
        {
            let mark = next.word.mark();
            if !is_ready(next.word, want.timeline, progress) && !progress.can_order_after(mark) {
                return Err(Error::WouldBlock { mark });
            }
            reach = next.end();
        }
        if reach < end {
            return Err(Error::NoRoomToGrow {
                requested_bytes,
                room_bytes: reach - node.address,
            });
        }
        Ok(node.end()..end.max(node.end()))
    }

    /// Resizes a block whose [`Layout::growth`] is backed. A cut-off tail gets `mark`.
    pub fn resize(
        &mut self,
        block: &mut Block,
        want: &Want,
        mark: Mark,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        let (slot, node) = (block.ticket.slot, *self.node_of(block)?);
        let end = node.address + want.size;
        if end > node.end() {
            self.isolate_for(slot, node.end(), end, want.timeline, progress)?;
            self.links().absorb_next(slot);
        } else if end < node.end() {
            self.secure_nodes(1)?;
            let mut links = self.links();
            let tail = links.split(slot, end);
            links.vacate(tail, node.word.made_free(mark));
        }
        *block = self.hand_out(
            slot,
            Tenant {
                tag: node.next,
                ..want.tenant
            },
        );
        Ok(())
    }

    /// Frees `block` under `mark` but for `ranges` of it. `kept` gets each as a
    /// block, with its length. Gives what the whole block was.
    pub fn keep(
        &mut self,
        block: &Block,
        ranges: impl Iterator<Item = Range<u64>> + Clone,
        mark: Mark,
        kept: &mut dyn FnMut(Block, u64),
    ) -> Result<Freed, Error> {
        let whole = *self.node_of(block)?;
        let cuts = self.cuts_for(whole.size, ranges.clone())?;
        self.secure_nodes(cuts)?;

        let vacant = whole.word.made_free(mark);
        // What is left of the block. It stays live to the end, so nothing merges with it.
        let mut rest = Some(block.ticket.slot);
        for range in ranges {
            let Some(mut piece) = rest else { break };
            let start = whole.address + range.start;
            let end = whole.address + range.end.next_multiple_of(self.granule());
            let mut links = self.links();
            if links.node(piece).address < start {
                let skipped = piece;
                piece = links.split(skipped, start);
                links.vacate(skipped, vacant);
            }
            rest = (end < whole.end()).then(|| links.split(piece, end));
            let requested_bytes = range.end - range.start;
            kept(
                self.hand_out(
                    piece,
                    Tenant {
                        requested_bytes,
                        tag: whole.next,
                    },
                ),
                requested_bytes,
            );
        }
        if let Some(rest) = rest {
            self.links().vacate(rest, vacant);
        }
        Ok(Freed {
            requested_bytes: whole.requested_bytes(),
            tag: whole.next,
        })
    }

    /// Checks ranges to keep of a block, and counts the cuts that they need.
    fn cuts_for(
        &self,
        size: u64,
        ranges: impl Iterator<Item = Range<u64>>,
    ) -> Result<usize, Error> {
        let (mut cuts, mut done) = (0, 0);
        for range in ranges {
            let problem = if range.is_empty() {
                "a range to keep is empty"
            } else if range.end > size {
                "a range to keep reaches past the end of its block"
            } else if range.start % self.granule() != 0 {
                "a range to keep does not start at a multiple of the granule"
            } else if range.start < done {
                "the ranges to keep overlap, or are out of order"
            } else {
                let end = range.end.next_multiple_of(self.granule());
                cuts += usize::from(range.start > done) + usize::from(end < size);
                done = end;
                continue;
            };
            return Err(Error::InvalidArgument(problem));
        }
        Ok(cuts)
    }
}

impl<S: Storage> Heap<S> {
    /// What the accounts hold for a live block.
    pub(crate) fn tenant_of(&self, block: &Block) -> Result<Freed, Error> {
        let node = self.layout.node_of(block)?;
        Ok(Freed {
            requested_bytes: node.requested_bytes(),
            tag: node.next,
        })
    }

    /// What sizes and addresses are multiples of.
    pub(crate) fn granule_bytes(&self) -> u64 {
        self.layout.granule()
    }

    /// Counts a live block under another tag.
    pub(crate) fn retag(&mut self, block: &Block, tag: TagId) {
        self.layout.retag(block, tag);
    }

    /// See [`Layout::keep`].
    pub(crate) fn keep(
        &mut self,
        block: &Block,
        ranges: impl Iterator<Item = Range<u64>> + Clone,
        mark: Mark,
        kept: &mut dyn FnMut(Block, u64),
    ) -> Result<Freed, Error> {
        self.layout.keep(block, ranges, mark, kept)
    }
}

impl<A: HeapAccess> SlowPath<A> {
    /// Gives `block` a new requested size, for use on `mark`'s timeline. A
    /// cut-off tail is freed under `mark`.
    pub fn resize(&mut self, block: &mut Block, size: u64, mark: Mark) -> Result<(), Error> {
        let request = Request::new(size).on(mark.timeline());
        let rounded = request.rounded_size(self.heap().granule_bytes())?;
        let want = self.heap().want(&request, rounded, 0, self.supply());
        let (layout, progress) = self.layout();
        let span = layout.growth(block, &want, progress)?;
        if !span.is_empty() {
            let size = span.end - span.start;
            let (anchor, want) = (block.ticket.slot, Want { size, ..want });
            if self.refuse_if_doomed(&want).is_err() {
                self.ask_for_room_alone()?;
                self.refuse_if_doomed(&want)?;
            }
            let held_before = self.supply().held_bytes();
            if let Err(error) = self.back(Site { anchor, span, want }, false) {
                let _ = self.trim(held_before);
                if error.is_out_of_memory() {
                    self.refuse_if_waiting()?;
                }
                return Err(error);
            }
        }
        let (layout, progress) = self.layout();
        layout.resize(block, &want, mark, progress)
    }
}
