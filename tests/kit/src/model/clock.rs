//! Imaginary queued work, as vector clocks.

use stowmem_core::{Error, Mark, Progress, Timeline};

pub(super) const MAX_TIMELINES: usize = 4;

/// An epoch of each timeline.
type Vector = [u64; MAX_TIMELINES];

fn raise(vector: &mut Vector, other: Vector) {
    *vector = std::array::from_fn(|at| vector[at].max(other[at]));
}

#[derive(Default)]
pub(super) struct Clock {
    /// What each timeline's next work will come after.
    after: [Vector; MAX_TIMELINES],
    /// What each piece of queued work came after, itself included.
    history: [Vec<Vector>; MAX_TIMELINES],
    finished: Vector,
    /// The timeline that is asking, if it can be made to wait.
    pub asking: Option<Timeline>,
    pub waits: u64,
}

impl Clock {
    pub fn queue(&mut self, timeline: Timeline) -> Mark {
        let at = timeline.index();
        self.after[at][at] += 1;
        self.history[at].push(self.after[at]);
        Mark::new(timeline, self.after[at][at])
    }

    /// A mark for everything that the timeline's next work would come after.
    pub fn horizon(&mut self, timeline: Timeline) -> Mark {
        let mut pending = self.after[timeline.index()].iter().zip(self.finished);
        if pending.any(|(&epoch, finished)| epoch > finished) {
            self.queue(timeline)
        } else {
            Mark::new(timeline, 0)
        }
    }

    fn vector(&self, mark: Mark) -> Option<Vector> {
        let history = self.history.get(mark.timeline().index())?;
        history.get(mark.epoch().checked_sub(1)? as usize).copied()
    }

    /// Ends the work, and says whether it had been queued and was unfinished.
    pub fn finish(&mut self, mark: Mark) -> bool {
        let vector = self.vector(mark).filter(|_| !self.has_ended(mark));
        vector
            .map(|vector| raise(&mut self.finished, vector))
            .is_some()
    }

    pub fn advance(&mut self, timeline: Timeline, steps: u64) {
        let at = timeline.index();
        self.finish(Mark::new(
            timeline,
            self.finished[at]
                .saturating_add(steps)
                .min(self.after[at][at]),
        ));
    }

    pub fn has_ended(&self, mark: Mark) -> bool {
        mark.is_idle()
            || self
                .finished
                .get(mark.timeline().index())
                .is_some_and(|&epoch| epoch >= mark.epoch())
    }

    /// Whether the timeline's next work can't overlap `mark`'s.
    pub fn is_after(&self, timeline: Timeline, mark: Mark) -> bool {
        self.has_ended(mark)
            || self.after[timeline.index()][mark.timeline().index()] >= mark.epoch()
    }
}

impl Progress for Clock {
    fn is_finished(&mut self, mark: Mark) -> bool {
        self.has_ended(mark)
    }

    fn can_order_after(&mut self, _: Mark) -> bool {
        self.asking.is_some()
    }

    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        let (timeline, vector) = self
            .asking
            .zip(self.vector(mark))
            .ok_or(Error::WouldBlock { mark })?;
        raise(&mut self.after[timeline.index()], vector);
        self.waits += 1;
        Ok(())
    }
}
