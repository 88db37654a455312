//! A device's streams as a whole: listing them, the current one, and waits for all.

use super::StreamInner;
use crate::sys::thread_local;
use crate::timeline::Fence;
use crate::{Device, Error, Stream};
use std::cell::RefCell;
use std::sync::{Arc, Weak};

thread_local! {
    /// At most one for each device. They are weak, so that a thread keeps nothing alive.
    static CURRENT: RefCell<Vec<Current>> = RefCell::new(Vec::new());
}

struct Current {
    /// Only compared. While `stream` is alive, no other device has this address.
    device: *const (),
    stream: Weak<StreamInner>,
}

fn device_key(stream: &Stream) -> *const () {
    Arc::as_ptr(&stream.0.device_state).cast()
}

impl Device {
    /// The streams that are alive, oldest first. Borrowed ones are left out, since
    /// their owners may have destroyed them, and so are those that graph pools capture on.
    pub fn streams(&self) -> Vec<Stream> {
        let mut streams = self.live_streams();
        streams.retain(|stream| !stream.is_borrowed() && !stream.is_a_pools_own());
        streams.sort_by_key(Stream::id);
        streams
    }

    pub(super) fn live_streams(&self) -> Vec<Stream> {
        self.pool().with_timelines(|all| {
            let handles = all.slots.iter().filter_map(|slot| slot.stream());
            handles.map(Stream).collect()
        })
    }

    /// The one of [`Device::streams`] with this [`Stream::id`].
    pub fn stream(&self, id: u64) -> Option<Stream> {
        self.streams().into_iter().find(|stream| stream.id() == id)
    }

    /// The stream that this thread last [made current](Stream::make_current), if that
    /// is still alive, or else the default stream.
    pub fn current_stream(&self) -> Stream {
        let ours = |current: &&Current| current.device == device_key(&self.0);
        let chosen = CURRENT.try_with(|all| all.borrow().iter().find(ours)?.stream.upgrade());
        chosen.ok().flatten().map_or_else(|| self.0.clone(), Stream)
    }

    /// Blocks until the work queued on every stream but the default has ended, on
    /// dropped streams too. If one is borrowed, the whole device may be waited for.
    ///
    /// # Errors
    /// As [`Device::synchronize`].
    pub fn synchronize_non_default(&self) -> Result<(), Error> {
        let fences = self.pool().with_timelines(|all| all.fences_from(1));
        self.pool().wait_for_all(&fences)?;
        self.report_panics(&fences)
    }

    /// Reports, once, that tasks have panicked on these timelines, or on streams that are gone.
    pub(crate) fn report_panics(&self, fences: &[Fence]) -> Result<(), Error> {
        let gone =
            (self.pool()).with_timelines(|all| std::mem::take(&mut all.panics_of_gone_streams));
        let first = if gone {
            Err(Error::TaskPanicked)
        } else {
            Ok(())
        };
        let reports = fences.iter().map(|fence| fence.timeline.panics.report());
        reports.fold(first, Result::and)
    }
}

pub(super) fn make_current(stream: &Stream) {
    let (device, stream) = (device_key(stream), Arc::downgrade(&stream.0));
    // A thread that is ending has no more use for a current stream.
    let _ = CURRENT.try_with(|all| {
        let mut all = all.borrow_mut();
        all.retain(|other| other.device != device && other.stream.strong_count() > 0);
        all.push(Current { device, stream });
    });
}
