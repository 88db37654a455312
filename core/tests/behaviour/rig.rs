//! What the tests of pools share.

use stowmem_core::{Error, Mark, Progress, Request, Timeline};
use stowmem_sim::Sim;

pub const A: Timeline = Timeline::new(1).unwrap();
pub const B: Timeline = Timeline::new(2).unwrap();

/// A device with plain regions only.
pub fn device(capacity: u64) -> Sim {
    Sim::builder()
        .capacity(capacity)
        .pages(false)
        .build()
        .unwrap()
}

pub fn on(timeline: Timeline, size: u64) -> Request<'static> {
    Request::new(size).on(timeline)
}

/// All work has finished.
pub struct Done;

impl Progress for Done {
    fn is_finished(&mut self, _: Mark) -> bool {
        true
    }
}

/// No work finishes, but timelines can wait for one another.
#[derive(Default)]
pub struct Waits(pub Vec<Mark>);

impl Progress for Waits {
    fn is_finished(&mut self, mark: Mark) -> bool {
        mark.is_idle()
    }

    fn can_order_after(&mut self, _: Mark) -> bool {
        true
    }

    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        self.0.push(mark);
        Ok(())
    }
}
