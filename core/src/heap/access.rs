//! How the slow path reaches its heap, which other threads may use while it is in the backend.
//!
//! A real driver takes from 30 µs to milliseconds to get, map or give back memory. So the slow
//! path of a shared heap decides under the lock, calls the backend outside it, and then commits
//! or rolls back under it again.
//!
//! A1. While the lock is let go, the addresses that the request has chosen are set aside: in no
//!     list, and merged with no neighbour. They are put back before anything else is done.
//! A2. No other node's id is relied on across a backend call.
//! A3. A request is refused for want of memory only in a turn alone, when nobody has any set aside.

use super::Heap;
use super::layout::Layout;
use super::node::{Id, Word};
use super::search::Want;
use crate::supply::{BackendCalls, Supply};
use crate::{Backend, Error, Mark, Progress, Storage};
use core::ops::Range;

/// The right to call the backend, which lasts until the request ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Beside other threads.
    Shared,
    /// While no other thread has memory set aside.
    Alone,
}

/// A heap with what it needs to get and return memory.
pub(crate) trait HeapAccess {
    type Storage: Storage;
    /// Whether others can use the heap during [`HeapAccess::call_backend`].
    const IS_SHARED: bool;

    fn view(&self) -> (&Heap<Self::Storage>, &dyn Supply);

    fn parts(&mut self) -> (&mut Heap<Self::Storage>, &mut dyn Supply, &mut dyn Progress);

    /// Fails with an idle [`Error::WouldBlock`] if that would take a wait.
    fn take_turn(&mut self, turn: Turn) -> Result<(), Error>;

    /// Whether no other thread is in the backend.
    fn is_quiet(&self) -> bool;

    fn call_backend<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error>;
}

/// The access of a caller who has the heap to itself.
pub(super) struct Exclusive<'a, S: Storage> {
    pub heap: &'a mut Heap<S>,
    pub supply: &'a mut dyn Supply,
    pub progress: &'a mut dyn Progress,
}

impl<S: Storage> HeapAccess for Exclusive<'_, S> {
    type Storage = S;
    const IS_SHARED: bool = false;

    fn view(&self) -> (&Heap<S>, &dyn Supply) {
        (self.heap, self.supply)
    }

    fn parts(&mut self) -> (&mut Heap<S>, &mut dyn Supply, &mut dyn Progress) {
        (self.heap, self.supply, self.progress)
    }

    fn take_turn(&mut self, _: Turn) -> Result<(), Error> {
        Ok(())
    }

    fn is_quiet(&self) -> bool {
        true
    }

    fn call_backend<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        call(self.supply.backend(), self.progress)
    }
}

/// One request's, or one trim's, work on a heap.
pub(crate) struct SlowPath<A> {
    pub(super) access: A,
    /// The vacant addresses that the request has chosen, if it has.
    pub(super) site: Option<Site>,
    given_back_bytes: u64,
    /// Whether what the backend last said of its free memory is fresh enough for this call.
    pub(super) has_asked: bool,
    /// Whether it has taken idle memory from elsewhere in place of growing.
    pub(super) has_moved: bool,
    /// Whether it gives up sooner than search all of the heap's holes.
    pub(super) is_hasty: bool,
}

/// A row of vacant addresses that a request is about to back and take.
#[derive(Clone)]
pub(super) struct Site {
    /// The node before the row's first vacant one. It outlasts any change to vacant nodes.
    pub anchor: Id,
    pub span: Range<u64>,
    pub want: Want,
}

impl<A: HeapAccess> SlowPath<A> {
    pub fn new(access: A) -> Self {
        Self {
            access,
            site: None,
            given_back_bytes: 0,
            has_asked: false,
            has_moved: false,
            is_hasty: false,
        }
    }

    pub(super) fn heap(&self) -> &Heap<A::Storage> {
        self.access.view().0
    }

    pub(super) fn heap_mut(&mut self) -> &mut Heap<A::Storage> {
        self.access.parts().0
    }

    pub(super) fn supply(&self) -> &dyn Supply {
        self.access.view().1
    }

    pub(super) fn layout(&mut self) -> (&mut Layout<A::Storage>, &mut dyn Progress) {
        let (heap, _, progress) = self.access.parts();
        (&mut heap.layout, progress)
    }

    /// The bytes that this call, and no other thread, has given back.
    pub fn given_back_bytes(&self) -> u64 {
        self.given_back_bytes
    }

    pub(super) fn note_given_back(&mut self, bytes: u64) {
        self.given_back_bytes += bytes;
    }

    /// Runs `work`, which calls the backend, with the site set aside (A1).
    pub(super) fn guarding_site<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.access.take_turn(Turn::Shared)?;
        let Some(site) = self.site.take_if(|_| A::IS_SHARED) else {
            return work(self);
        };
        let (layout, progress) = self.layout();
        layout.stock_nodes();
        let first = layout.set_aside(&site, progress);
        layout.stock_nodes();
        let outcome = work(self);
        let anchor = self.layout().0.put_back(first, site.span.end);
        self.site = Some(Site { anchor, ..site });
        outcome
    }
}

impl<A: HeapAccess> BackendCalls for SlowPath<A> {
    fn supply_mut(&mut self) -> &mut dyn Supply {
        self.access.parts().1
    }

    fn call_backend<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.guarding_site(|this| {
            let outcome = this.access.call_backend(call);
            // Others may have used up the nodes that were secured to commit or roll back with.
            if A::IS_SHARED {
                this.layout().0.stock_nodes();
            }
            outcome
        })
    }
}

impl<S: Storage> Layout<S> {
    /// Sets a site's nodes aside, with whole pages of its gaps, and gives the first.
    /// Takes up to two unused nodes.
    fn set_aside(&mut self, site: &Site, progress: &mut dyn Progress) -> Id {
        let (Range { start, end }, timeline) = (site.span.clone(), site.want.timeline);
        let mut links = self.links();
        let (mut id, mut first) = (links.node(site.anchor).after, None);
        loop {
            let node = *links.node(id);
            if node.end() > start {
                let unit = if node.word.is_gap() {
                    site.want.page_size
                } else {
                    1
                };
                let low = node.address.max(start & !(unit - 1));
                id = links.isolate(id, low, node.end().min(end.next_multiple_of(unit)));
                // What is ready now must not merge, when it comes back, with what another timeline frees.
                let mark = node.word.mark();
                let is_finished =
                    node.word.is_free() && mark.timeline() != timeline && mark.is_over(progress);
                links.node(id).set_aside(if is_finished {
                    node.word.made_free(Mark::new(timeline, 0))
                } else {
                    node.word
                });
                let first = *first.get_or_insert(id);
                if node.end() >= end {
                    return first;
                }
            }
            id = links.node(id).after;
        }
    }

    /// Undoes [`Layout::set_aside`], and gives the row's anchor.
    fn put_back(&mut self, first: Id, end: u64) -> Id {
        let anchor = self.anchor(self.node(first).before);
        let (mut links, mut id) = (self.links(), first);
        loop {
            let node = *links.node(id);
            debug_assert!(node.word == Word::SET_ASIDE);
            links.vacate(id, node.usual_word());
            if node.end() >= end {
                return anchor;
            }
            id = node.after;
        }
    }
}
