//! A device's streams as a whole: listing them, the current one, and waits for all.
//!
//! No handle is made or dropped under the device's lock, since the last one takes it.

use crate::line::Fence;
use crate::stream::StreamInner;
use crate::sync::thread_local;
use crate::{Device, Error, Stream};
use std::cell::RefCell;
use std::sync::{Arc, Weak};

thread_local! {
    /// At most one for each device. They are weak, so that a thread keeps nothing alive.
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no const block")]
    static CURRENT: RefCell<Vec<Current>> = RefCell::new(Vec::new());
}

struct Current {
    /// Only compared. While `stream` is alive, no other device has this address.
    device: *const (),
    stream: Weak<StreamInner>,
}

fn device_key(stream: &Stream) -> *const () {
    Arc::as_ptr(&stream.0.shared).cast()
}

impl Device {
    /// The streams that are alive, oldest first. Borrowed ones are left out, since
    /// their owners may have destroyed them, and so are those that graph pools capture on.
    pub fn streams(&self) -> Vec<Stream> {
        let central = self.shared().central.lock();
        let slots = central.lines.slots.iter();
        let handles: Vec<_> = slots.map(|slot| slot.stream.clone()).collect();
        drop(central);
        let alive = handles.iter().filter_map(Weak::upgrade).map(Stream);
        let mut streams: Vec<_> = alive
            .filter(|stream| !stream.is_borrowed() && !stream.is_for_capture())
            .collect();
        streams.sort_by_key(Stream::id);
        streams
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
        let fences = self.fences_from(1);
        (fences.iter()).try_for_each(|fence| self.shared().wait(fence, None))?;
        self.report_panics(&fences)
    }

    /// Covers the work so far on the timelines from `first` on.
    pub(crate) fn fences_from(&self, first: usize) -> Vec<Fence> {
        let central = self.shared().central.lock();
        let slots = central.lines.slots.iter().skip(first);
        slots.map(|slot| Fence::now(&slot.line)).collect()
    }

    /// Reports, once, that tasks have panicked on these lines, or on streams that are gone.
    pub(crate) fn report_panics(&self, fences: &[Fence]) -> Result<(), Error> {
        let gone = std::mem::take(&mut self.shared().central.lock().lines.panics_of_gone_streams);
        let first = if gone {
            Err(Error::TaskPanicked)
        } else {
            Ok(())
        };
        let reports = fences.iter().map(|fence| fence.line.panics.report());
        reports.fold(first, Result::and)
    }
}

impl Stream {
    /// Makes this the stream that [`Device::current_stream`] gives on this thread.
    /// That doesn't keep it alive.
    pub fn make_current(&self) {
        let (device, stream) = (device_key(self), Arc::downgrade(&self.0));
        // A thread that is ending has no more use for a current stream.
        let _ = CURRENT.try_with(|all| {
            let mut all = all.borrow_mut();
            all.retain(|other| other.device != device && other.stream.strong_count() > 0);
            all.push(Current { device, stream });
        });
    }
}
