//! Freed blocks that one mark can't cover. Each stays live in its pool until one can.

use crate::Stream;
use crate::line::Fence;
use crate::lines::Lines;
use stowmem_core::{Block, Mark, Progress};

pub(crate) struct Deferred {
    pub block: Block,
    /// What the pool counts as requested for it.
    pub requested_bytes: u64,
    pub fences: Vec<Fence>,
}

#[derive(Default)]
pub(crate) struct DeferredBlocks(Vec<Deferred>);

impl DeferredBlocks {
    /// Says whether the list is due a reap. Slow allocations reap too: this bounds it when there are none.
    #[must_use]
    pub fn push(&mut self, deferred: Deferred) -> bool {
        self.0.push(deferred);
        self.0.len().is_power_of_two()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Deferred> {
        self.0.iter()
    }

    pub fn fences(&self) -> impl Iterator<Item = &Fence> {
        self.0.iter().flat_map(|deferred| &deferred.fences)
    }

    /// Takes out the blocks that one mark now covers.
    pub fn reap(&mut self, lines: &mut Lines) -> Vec<(Block, Mark)> {
        let mut round = lines.progress(None);
        for deferred in &mut self.0 {
            deferred
                .fences
                .retain(|fence| !round.fence_is_finished(fence));
        }
        self.take_if(|fences| match fences {
            [] => Some(Mark::IDLE),
            [only] if lines.owns(only) => Some(only.mark()),
            _ => None,
        })
    }

    /// Takes out the blocks whose work `caller` can be made to wait for, each with its mark.
    pub fn take_over(&mut self, lines: &mut Lines, caller: &Stream) -> Vec<(Block, Mark)> {
        self.take_if(|fences| {
            let all_ours = fences.iter().all(|fence| lines.owns(fence));
            let mut round = lines.progress(Some(caller));
            let follow = |fence: &Fence| round.order_after(fence.mark()).is_ok();
            (all_ours && fences.iter().all(follow)).then(|| caller.line().mark())
        })
    }

    fn take_if(
        &mut self,
        mut mark_for: impl FnMut(&[Fence]) -> Option<Mark>,
    ) -> Vec<(Block, Mark)> {
        let len = self.0.len();
        let take = |index: usize| {
            let mark = mark_for(&self.0[index].fences)?;
            Some((self.0.swap_remove(index).block, mark))
        };
        (0..len).rev().filter_map(take).collect()
    }
}
