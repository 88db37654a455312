//! A pool's memory leaves with its tag, and comes back before it is next used.

use super::{PoolInner, State};
use crate::spill::{Sleeper, Tiers};
use crate::sys::{WakerDelay, thread};
use crate::{Error, SpillableSparse, Tier};
use std::sync::Arc;

impl PoolInner {
    /// As [`Self::with_state`], once the pool is awake. That may spill and call the handler, so it holds no lock meanwhile.
    pub(super) fn awake<T>(
        &self,
        section: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let (delay, mut state) = (WakerDelay::new(), self.state.lock());
            let Some(sleeper) = state.fasten() else {
                return section(&mut state);
            };
            drop((state, delay));
            sleeper.move_to(Tier::Device)?;
            // A wake of its whole tag may have it pinned.
            thread::yield_now();
        }
    }
}

impl Sleeper for PoolInner {
    fn loosen(&self) -> Result<(), Error> {
        self.with_state(|state| match state.open {
            Some(_) => Err(Error::Capturing),
            None => state.arena.loosen(),
        })
    }

    fn fasten(&self) -> bool {
        self.with_state(State::fasten).is_none()
    }
}

impl Drop for PoolInner {
    fn drop(&mut self) {
        if let Ok(tiers) = Tiers::of(self.stream.device_state()) {
            tiers.remove_sleeper(self.tag, self);
        }
    }
}

impl State {
    /// As `Arena::fasten`. Graphs may have been dropped while it slept.
    fn fasten(&mut self) -> Option<Arc<SpillableSparse>> {
        let was_asleep = self.arena.is_asleep();
        let sleeper = self.arena.fasten();
        if was_asleep {
            self.shrink();
        }
        sleeper
    }
}
