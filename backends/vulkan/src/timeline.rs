//! A timeline semaphore, and the points on it.
//!
//! T1. `finished <= issued <= queued`, but for a moment while they are being raised. Work up to
//!     `issued` is with the driver or done; the rest is still held back on the host.

use crate::context::Context;
use ash::vk;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use stowmem_core::Error;

/// How often a wait looks up to see whether the device was ruined meanwhile.
const PATIENCE_NS: u64 = 100_000_000;

/// Its counters are stored with release and loaded with acquire, so that whoever sees a
/// value also sees the call that it stands for.
pub(crate) struct Timeline {
    pub context: Arc<Context>,
    pub semaphore: vk::Semaphore,
    queued: AtomicU64,
    issued: AtomicU64,
    finished: AtomicU64,
}

impl Timeline {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        context.refuse_if_ruined()?;
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device has timeline semaphores.
        let semaphore = unsafe { context.device().create_semaphore(&info, None) };
        Ok(Arc::new(Self {
            semaphore: context.check("vkCreateSemaphore", semaphore)?,
            context: context.clone(),
            queued: AtomicU64::new(0),
            issued: AtomicU64::new(0),
            finished: AtomicU64::new(0),
        }))
    }

    /// The end of all work so far.
    pub fn tail(self: &Arc<Self>) -> Point {
        Point {
            timeline: self.clone(),
            value: self.queued.load(Ordering::Acquire),
        }
    }

    pub fn note_queued(&self, value: u64) {
        self.queued.store(value, Ordering::Release);
    }

    pub fn note_issued(&self, value: u64) {
        self.issued.store(value, Ordering::Release);
    }

    /// Asks the driver how far the work has come.
    pub fn poll(&self) -> Result<u64, Error> {
        self.context.refuse_if_ruined()?;
        // SAFETY: the semaphore is live.
        let value = unsafe { (self.context.device()).get_semaphore_counter_value(self.semaphore) };
        let value = self.context.check("vkGetSemaphoreCounterValue", value)?;
        self.finished.fetch_max(value, Ordering::AcqRel);
        Ok(value)
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: all work that signals or waits for it held it until that work had ended.
        unsafe { (self.context.device()).destroy_semaphore(self.semaphore, None) };
    }
}

#[derive(Clone)]
pub(crate) struct Point {
    pub timeline: Arc<Timeline>,
    pub value: u64,
}

impl Point {
    pub fn is_issued(&self) -> bool {
        self.value <= self.timeline.issued.load(Ordering::Acquire)
    }

    pub fn is_known_finished(&self) -> bool {
        self.value <= self.timeline.finished.load(Ordering::Acquire)
    }

    pub fn is_finished(&self) -> Result<bool, Error> {
        self.timeline.context.refuse_if_ruined()?;
        Ok(self.is_known_finished() || self.value <= self.timeline.poll()?)
    }

    /// Returns once a queue may be given a wait for it (S1).
    pub fn wait_if_held_back(&self) -> Result<(), Error> {
        if self.is_issued() {
            Ok(())
        } else {
            self.wait()
        }
    }

    pub fn wait(&self) -> Result<(), Error> {
        let Timeline { context, .. } = &*self.timeline;
        let (semaphores, values) = ([self.timeline.semaphore], [self.value]);
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(&semaphores)
            .values(&values);
        loop {
            context.refuse_if_ruined()?;
            if self.is_known_finished() {
                return Ok(());
            }
            // SAFETY: the semaphore is live.
            match unsafe { context.device().wait_semaphores(&info, PATIENCE_NS) } {
                Err(vk::Result::TIMEOUT) => continue,
                result => context.check("vkWaitSemaphores", result)?,
            }
            (self.timeline.finished).fetch_max(self.value, Ordering::AcqRel);
        }
    }
}
