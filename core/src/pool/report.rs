//! What a pool says about itself.

use super::gauge::Start;
use super::{Budgeting, Counter, Identity, Pool, TagStats};
use crate::{Backend, BlockInfo, BlockState, Corruption, Error, Placement, Progress, Rejected};
use core::fmt;

/// A pool's accounts. Reading them takes constant time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The bytes that callers asked for.
    pub requested_bytes: Counter,
    /// The bytes that they got: those asked for, rounded up.
    pub handed_out_bytes: Counter,
    /// The blocks that they got.
    pub blocks: Counter,
    /// The bytes held from the backend.
    pub held_bytes: Counter,
    /// The regions and chunks held from the backend.
    pub regions: Counter,
    /// All the bytes that the pool ever gave back to the backend.
    pub given_back_bytes: u64,
}

impl PoolStats {
    /// The bytes held and not handed out, those waiting on streams included.
    pub const fn idle_bytes(&self) -> u64 {
        (self.held_bytes.current).saturating_sub(self.handed_out_bytes.current)
    }

    #[inline]
    fn of(counters: [Counter; 5], given_back_bytes: u64) -> Self {
        let [
            requested_bytes,
            handed_out_bytes,
            blocks,
            held_bytes,
            regions,
        ] = counters;
        Self {
            requested_bytes,
            handed_out_bytes,
            blocks,
            held_bytes,
            regions,
            given_back_bytes,
        }
    }
}

/// The figures that take a walk of every block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// How many blocks are free.
    pub free_blocks: u64,
    /// The size of the largest.
    pub largest_free_bytes: u64,
    /// The free bytes that unfinished work may still use.
    pub waiting_bytes: u64,
}

/// A span of time with its own peaks and totals: see [`Pool::begin_scope`].
#[derive(Debug)]
#[must_use = "the scopes around this one can't end until it does"]
pub struct StatsScope {
    pool: Identity,
    depth: u64,
    starts: [Start; 5],
}

/// Prints the blocks that are still handed out, by tag: see [`Pool::leaks`].
struct Leaks<'p, P: Placement, B: Backend, C: Budgeting>(&'p Pool<P, B, C>);

impl<P: Placement, B: Backend, C: Budgeting> Pool<P, B, C> {
    /// The accounts.
    #[inline(always)]
    pub fn stats(&self) -> PoolStats {
        let a = &self.source.accounts;
        PoolStats::of(
            [
                a.requested.read(),
                a.handed_out.read(),
                a.blocks.read(),
                a.held.read(),
                a.regions.read(),
            ],
            a.held.fallen(),
        )
    }

    /// Lowers every peak, those of tags too, to the current value. Open scopes keep theirs.
    pub fn reset_peaks(&mut self) {
        for gauge in self.source.accounts.gauges() {
            gauge.reset_peak();
        }
        self.tags.reset_peaks();
    }

    /// Starts to measure peaks and totals afresh, without disturbing [`Pool::stats`]. Scopes nest.
    pub fn begin_scope(&mut self) -> StatsScope {
        self.open_scopes += 1;
        StatsScope {
            pool: self.claim_identity(),
            depth: self.open_scopes,
            starts: self
                .source
                .accounts
                .gauges()
                .map(|gauge| gauge.begin_scope()),
        }
    }

    /// Gives the accounts, with the peaks and totals of the scope alone. Its
    /// peaks include what was already there when it began.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless it is this pool's innermost scope.
    #[allow(
        clippy::result_large_err,
        reason = "there may be no allocator to box it on"
    )]
    pub fn end_scope(&mut self, scope: StatsScope) -> Result<PoolStats, Rejected<StatsScope>> {
        if (scope.pool, scope.depth) != (self.identity, self.open_scopes) {
            let error = Error::InvalidArgument("the scope is not this pool's innermost");
            return Err(Rejected::new(scope, error));
        }
        self.open_scopes -= 1;
        let gauges = self.source.accounts.gauges();
        let counters = core::array::from_fn(|at| gauges[at].end_scope(scope.starts[at]));
        Ok(PoolStats::of(counters, self.source.accounts.held.fallen()))
    }

    /// The accounts of each tag, in order of name. Beyond 1,024 tags, those with no blocks may be forgotten.
    pub fn tags(&self) -> impl Iterator<Item = TagStats> {
        self.tags.iter()
    }

    /// What is still handed out, to print. It prints nothing if there is none.
    pub fn leaks(&self) -> impl fmt::Display {
        Leaks(self)
    }

    /// Visits every block, live or free.
    pub fn walk(&self, mut visit: impl FnMut(BlockInfo)) {
        self.placement.walk_blocks(&mut |mut block, id| {
            if let BlockState::Live { tag, .. } = &mut block.state {
                *tag = self.tags.get(id).map(|entry| entry.tag);
            }
            visit(block);
        });
    }

    /// Walks the free blocks, asking `progress` about their marks.
    pub fn survey(&self, progress: &mut dyn Progress) -> Survey {
        let mut survey = Survey::default();
        self.placement.walk_blocks(&mut |block, _| {
            if let BlockState::Free { mark } = block.state {
                survey.free_blocks += 1;
                survey.largest_free_bytes = survey.largest_free_bytes.max(block.size);
                if !mark.is_over(progress) {
                    survey.waiting_bytes += block.size;
                }
            }
        });
        survey
    }

    /// The host bytes that the tables of blocks, regions and tags occupy.
    pub fn bookkeeping_bytes(&self) -> usize {
        self.placement.bookkeeping_bytes() + self.tags.bytes()
    }

    /// Checks every invariant, in time that grows with the number of blocks.
    ///
    /// # Errors
    /// The first one that is broken.
    pub fn check(&self) -> Result<(), Corruption> {
        let stats = self.stats();
        let lent: u64 = self.source.accounts.lent.iter().sum();
        let held = self.placement.check_held()? + lent;
        // What a thread has taken to the backend is counted, and listed nowhere.
        let is_away = self.source.accounts.callers_away > 0 && held < stats.held_bytes.current;
        Corruption::unless(
            held == stats.held_bytes.current || is_away,
            "P1: held bytes",
        )?;
        let (mut live, mut tagged) = ([lent, lent, 0], self.source.accounts.lent[1]);
        self.placement.walk_blocks(&mut |block, tag| {
            if let BlockState::Live {
                requested_bytes, ..
            } = block.state
            {
                live = [live[0] + requested_bytes, live[1] + block.size, live[2] + 1];
                tagged += if tag == 0 { 0 } else { block.size };
            }
        });
        let counted = [stats.requested_bytes, stats.handed_out_bytes, stats.blocks];
        Corruption::unless(live == counted.map(|c| c.current), "P1: live blocks")?;
        let by_tag: u64 = self.tags().map(|tag| tag.handed_out_bytes.current).sum();
        Corruption::unless(tagged == by_tag, "P1: tagged bytes")?;
        let budgets = [
            (self.source.budgets.on_held(), held),
            (self.source.budgets.on_handed_out(), live[1]),
        ];
        let covered = (budgets.iter())
            .all(|(budget, bytes)| budget.is_none_or(|budget| budget.used_bytes() >= *bytes));
        Corruption::unless(covered, "P2: budgets")
    }
}

impl fmt::Display for PoolStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:16} {:>14} {:>14} {:>16}",
            "", "current", "peak", "total"
        )?;
        for (
            label,
            Counter {
                current,
                peak,
                total,
            },
        ) in [
            ("requested bytes", self.requested_bytes),
            ("handed out bytes", self.handed_out_bytes),
            ("blocks", self.blocks),
            ("held bytes", self.held_bytes),
            ("regions held", self.regions),
        ] {
            writeln!(f, "{label:16} {current:14} {peak:14} {total:16}")?;
        }
        writeln!(f, "{:16} {:14}", "idle bytes", self.idle_bytes())?;
        write!(f, "{:16} {:46}", "given back bytes", self.given_back_bytes)
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} free blocks, the largest of {} bytes; {} bytes waiting on streams",
            self.free_blocks, self.largest_free_bytes, self.waiting_bytes
        )
    }
}

impl fmt::Display for TagStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counter {
            current,
            peak,
            total,
        } = self.handed_out_bytes;
        write!(
            f,
            "{:?}: {current} bytes in {} blocks (peak {peak}, total {total})",
            self.tag, self.blocks.current
        )
    }
}

impl<P: Placement, B: Backend, C: Budgeting> fmt::Display for Leaks<'_, P, B, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = self.0.stats();
        let (mut bytes, mut blocks) = (stats.handed_out_bytes.current, stats.blocks.current);
        for tag in self.0.tags().filter(|tag| tag.handed_out_bytes.current > 0) {
            writeln!(f, "{tag}")?;
            bytes -= tag.handed_out_bytes.current;
            blocks -= tag.blocks.current;
        }
        if bytes > 0 {
            writeln!(f, "untagged: {bytes} bytes in {blocks} blocks")?;
        }
        Ok(())
    }
}

/// Prints the accounts and what is handed out. `{:#}` adds a line for each block.
impl<P: Placement, B: Backend, C: Budgeting> fmt::Display for Pool<P, B, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", self.stats(), self.survey(&mut ()))?;
        for budget in [
            self.source.budgets.on_held(),
            self.source.budgets.on_handed_out(),
        ]
        .iter()
        .flatten()
        {
            writeln!(f, "{budget}")?;
        }
        let mut outcome = write!(f, "{}", self.leaks());
        if f.alternate() {
            self.walk(|block| outcome = outcome.and_then(|()| writeln!(f, "{block}")));
        }
        outcome
    }
}

impl<P: Placement, B: Backend, C: Budgeting> fmt::Debug for Pool<P, B, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
