//! The model itself: plain lists of what is live and what is busy. It shares no code with any pool.

use super::clock::Clock;
use super::{Subject, Verdict, ensure};
use std::ops::Range;
use stowmem_core::backend::Capabilities;
use stowmem_core::{Block, BlockState, Mark, PoolStats, Request, Timeline};

pub(super) struct Live {
    pub block: Block,
    pub requested_bytes: u64,
    pub tag: Option<&'static str>,
    /// The work that may have been using its memory when it was handed out.
    pub born: Mark,
}

pub(super) fn span(block: &Block) -> Range<u64> {
    block.address()..block.address().saturating_add(block.size())
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

#[derive(Default)]
pub(super) struct Ledger {
    pub clock: Clock,
    /// Oldest first.
    pub live: Vec<Live>,
    /// Freed ranges that unfinished work uses.
    pub busy: Vec<(Range<u64>, Mark)>,
    /// Of requested bytes, bytes handed out and blocks, since peaks were reset.
    pub peaks: [u64; 3],
    /// Groups pass through a size that no block has, so after one the peaks are only lower bounds.
    pub peaks_are_exact: bool,
}

impl Ledger {
    /// Checks that a timeline may start to use `range`.
    pub fn check_vacant(&self, range: &Range<u64>, timeline: Timeline) -> Verdict {
        if let Some(live) = self
            .live
            .iter()
            .find(|live| overlap(&span(&live.block), range))
        {
            return Err(format!(
                "{range:x?} overlaps the live {:x?}",
                span(&live.block)
            ));
        }
        let races = |(busy, mark): &&(Range<u64>, Mark)| {
            overlap(busy, range) && !self.clock.is_after(timeline, *mark)
        };
        match self.busy.iter().find(races) {
            Some((busy, mark)) => Err(format!(
                "{range:x?} went to {timeline:?} while {mark:?} uses {busy:x?}"
            )),
            None => Ok(()),
        }
    }

    pub fn admit(&mut self, block: Block, request: Request<'static>) -> Verdict {
        ensure!(block.size() >= request.size(), "{block:?} is too small");
        ensure!(
            block.address().is_multiple_of(request.alignment()),
            "{block:?} is misaligned"
        );
        ensure!(
            block.address().checked_add(block.size()).is_some(),
            "{block:?} wraps around"
        );
        self.check_vacant(&span(&block), request.timeline())?;
        let born = self.clock.horizon(request.timeline());
        self.live.push(Live {
            block,
            requested_bytes: request.size(),
            tag: request.tag_name(),
            born,
        });
        Ok(())
    }

    /// Takes out the block that is `age` from the newest.
    pub fn pick(&mut self, age: usize) -> Option<Live> {
        let newest = self.live.len().checked_sub(1)?;
        Some(self.live.remove(newest - age % self.live.len()))
    }

    /// Checks everything that the pool says of itself.
    pub fn compare(&mut self, pool: &impl Subject) -> Verdict {
        pool.check().map_err(|corruption| corruption.to_string())?;
        self.busy.retain(|(_, mark)| !self.clock.has_ended(*mark));
        let stats = pool.stats();
        self.compare_accounts(&stats)?;
        self.compare_walk(pool)?;
        if !pool.backend_capabilities().contains(Capabilities::MARKS) {
            let (needed, held) = (self.bytes_in_use(), stats.held_bytes.current);
            ensure!(
                needed <= held,
                "{needed} bytes are live or busy, but only {held} are held"
            );
        }
        Ok(())
    }

    fn compare_accounts(&mut self, stats: &PoolStats) -> Verdict {
        let expected = [
            self.live.iter().map(|live| live.requested_bytes).sum(),
            self.live.iter().map(|live| live.block.size()).sum(),
            self.live.len() as u64,
        ];
        let counters = [stats.requested_bytes, stats.handed_out_bytes, stats.blocks];
        for ((counter, current), peak) in counters.into_iter().zip(expected).zip(&mut self.peaks) {
            *peak = current.max(*peak);
            let peak_fits = if self.peaks_are_exact {
                counter.peak == *peak
            } else {
                counter.peak >= *peak
            };
            ensure!(
                counter.current == current && peak_fits,
                "{counter:?} should be at {current}, peak {peak}"
            );
        }
        let held = stats.held_bytes;
        ensure!(
            held.total - held.current == stats.given_back_bytes,
            "held bytes don't add up in {stats:?}"
        );
        Ok(())
    }

    fn compare_walk(&self, pool: &impl Subject) -> Verdict {
        let mut walked = Vec::new();
        pool.walk(&mut |block| walked.push(block));
        walked.sort_by_key(|block| block.address);
        let clash = walked
            .windows(2)
            .find(|pair| pair[0].address + pair[0].size > pair[1].address);
        ensure!(
            clash.is_none(),
            "the walk has blocks that overlap: {clash:?}"
        );
        let mut expected: Vec<_> = self.live.iter().collect();
        expected.sort_by_key(|live| live.block.address());
        let mut expected = expected.into_iter();
        for block in walked {
            if let BlockState::Live {
                requested_bytes,
                tag,
                ..
            } = block.state
            {
                let walked = (
                    block.address..block.address + block.size,
                    requested_bytes,
                    tag.as_ref().map(|tag| tag.as_str()),
                );
                let live = expected
                    .next()
                    .map(|live| (span(&live.block), live.requested_bytes, live.tag));
                ensure!(
                    Some(&walked) == live.as_ref(),
                    "the walk has {walked:x?} in place of {live:x?}"
                );
            }
        }
        ensure!(expected.next().is_none(), "the walk misses a live block");
        Ok(())
    }

    fn bytes_in_use(&self) -> u64 {
        let live = self.live.iter().map(|live| span(&live.block));
        let mut ranges: Vec<_> = live
            .chain(self.busy.iter().map(|(range, _)| range.clone()))
            .collect();
        ranges.sort_by_key(|range| range.start);
        let add = |(bytes, end): (u64, u64), range: &Range<u64>| {
            (
                bytes + range.end.saturating_sub(range.start.max(end)),
                end.max(range.end),
            )
        };
        ranges.iter().fold((0, 0), add).0
    }
}
