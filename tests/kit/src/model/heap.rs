//! The actions and promises that only a heap has.

use super::ledger::{Live, span};
use super::run::Run;
use super::script::{Action, Ask};
use super::{Verdict, ensure};
use stowmem_core::{Backend, BlockState, Budgeting, Error, Heap, Pool, Rejected, Request, Storage};

impl<S: Storage, B: Backend, C: Budgeting> Run<'_, Pool<Heap<S>, B, C>> {
    pub fn heap_step(&mut self, action: Action) -> Verdict {
        match action {
            Action::Alloc(ask) => self.check_refusal(self.request(ask)),
            Action::Resize { block, size } => self
                .ledger
                .pick(block)
                .map_or(Ok(()), |live| self.resize(live, size)),
            Action::Keep { block, eighths } => self
                .ledger
                .pick(block)
                .map_or(Ok(()), |live| self.keep(live, eighths)),
            Action::Group { ask, count } => self.group(ask, count),
            _ => Ok(()),
        }
    }

    /// A heap never says that it is full while one free block would do.
    fn check_refusal(&self, request: Request<'_>) -> Verdict {
        let (Some(Error::DeviceFull { .. } | Error::Fragmented { .. }), Ok(size)) =
            (self.refusal, self.pool.size_for(&request))
        else {
            return Ok(());
        };
        let mut hole = None;
        self.pool.walk(|block| {
            let fits = block.address.next_multiple_of(request.alignment()) + size
                <= block.address + block.size;
            hole =
                hole.or((fits && matches!(block.state, BlockState::Free { .. })).then_some(block));
        });
        ensure!(hole.is_none(), "refused although {hole:?} fits");
        Ok(())
    }

    fn resize(&mut self, mut live: Live, size: u64) -> Verdict {
        let (old, timeline) = (span(&live.block), live.born.timeline());
        let mark = self.ledger.clock.horizon(timeline);
        let resized = self.attempt(Some(timeline), |pool, ledger| {
            pool.resize(&mut live.block, size, mark, &mut ledger.clock)
        })?;
        let new = span(&live.block);
        if resized.is_some() {
            ensure!(
                new.start == old.start && live.block.size() >= size,
                "{old:x?} became {new:x?}"
            );
            if new.end > old.end {
                self.ledger.check_vacant(&(old.end..new.end), timeline)?;
            } else if new.end < old.end {
                self.ledger.busy.push((new.end..old.end, mark));
            }
            (live.requested_bytes, live.born) = (size, self.ledger.clock.horizon(timeline));
            self.summary.reshapes += 1;
        } else {
            ensure!(new == old, "a failed resize made {old:x?} into {new:x?}");
        }
        self.ledger.live.push(live);
        Ok(())
    }

    fn keep(
        &mut self,
        Live {
            block,
            requested_bytes,
            tag,
            born,
        }: Live,
        eighths: u8,
    ) -> Verdict {
        let granule = self
            .pool
            .size_for(&Request::new(1))
            .map_err(|error| error.to_string())?;
        let (whole, step) = (span(&block), block.size() / 8 / granule * granule);
        let chosen = (0..8).filter(|eighth| step > 0 && eighths >> eighth & 1 == 1);
        let ranges: Vec<_> = chosen
            .map(|eighth| eighth * step..(eighth + 1) * step)
            .collect();
        let mut kept = Vec::new();
        if let Err(Rejected {
            value: block,
            error,
            ..
        }) = self
            .pool
            .keep(block, &ranges, born, |piece| kept.push(piece))
        {
            let excused = matches!(error, Error::BookkeepingFull { .. }) && kept.is_empty();
            ensure!(excused, "keeping {ranges:?} failed: {error}");
            self.ledger.live.push(Live {
                block,
                requested_bytes,
                tag,
                born,
            });
            return Ok(());
        }
        let offsets: Vec<_> = kept
            .iter()
            .map(span)
            .map(|kept| kept.start - whole.start..kept.end - whole.start)
            .collect();
        ensure!(offsets == ranges, "kept {offsets:?} in place of {ranges:?}");
        self.ledger.busy.push((whole, born));
        self.ledger.live.extend(kept.into_iter().map(|block| Live {
            block,
            requested_bytes: step,
            tag,
            born,
        }));
        self.summary.reshapes += 1;
        Ok(())
    }

    fn group(&mut self, ask: Ask, count: u64) -> Verdict {
        let request = self.request(ask);
        let sizes: Vec<_> = (1..=count)
            .map(|part| ask.size.div_ceil(part * count))
            .collect();
        let mark = self.ledger.clock.horizon(request.timeline());
        let mut blocks = Vec::new();
        self.ledger.peaks_are_exact = false;
        let grouped = self.attempt(None, |pool, ledger| {
            pool.alloc_group(&sizes, request, mark, &mut ledger.clock, |block| {
                blocks.push(block)
            })
        })?;
        ensure!(
            blocks.len() == grouped.map_or(0, |()| sizes.len()),
            "a group is neither all nor none"
        );
        let adjoin = blocks
            .windows(2)
            .all(|pair| span(&pair[0]).end.next_multiple_of(ask.align) == pair[1].address());
        ensure!(adjoin, "{blocks:?} are not adjacent");
        self.summary.reshapes += u64::from(grouped.is_some());
        (blocks.into_iter().zip(sizes))
            .try_for_each(|(block, size)| self.ledger.admit(block, request.with_size(size)))
    }
}
