//! Guards that keep a spillable buffer on the device.

use super::entry::{Entry, State};
use super::resident::Resident;
use crate::device::{Flags, readable, writable};
use crate::{Error, Stream, View, ViewMut};
use std::sync::Arc;

/// One count among a buffer's pins. The buffer may not be on the device yet.
pub(super) struct Hold {
    pub entry: Arc<Entry>,
    pub writes: bool,
    /// Set once it is, and given up before the count is.
    resident: Option<Arc<Resident>>,
}

impl Hold {
    /// Counts a pin, and takes the memory too if it is ready.
    #[inline]
    pub fn new(entry: &Arc<Entry>, writes: bool) -> Result<Self, Error> {
        let mut state = entry.state.lock();
        state.admit(writes)?;
        let mut hold = Self {
            entry: entry.clone(),
            writes,
            resident: None,
        };
        if state.is_ready() {
            hold.grasp(&mut state);
        }
        Ok(hold)
    }

    #[inline]
    fn grasp(&mut self, state: &mut State) {
        let (entry, now) = (&self.entry, self.entry.tiers.tick());
        state.usage.history.note_pin(now, entry.tiers.burst());
        entry.card.stamp(now);
        if state.usage.note_use() {
            entry.refile(state);
        }
        state.lent = self.writes;
        self.resident = if self.writes {
            state.copies.device.take()
        } else {
            state.copies.device.clone()
        };
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.resident.is_some()
    }

    /// Gets the memory, and says whether the buffer had to be brought in.
    pub fn fetch(&mut self, stream: &Stream) -> Result<bool, Error> {
        let entry = self.entry.clone();
        // A first write is of new contents, which there may be no room for.
        let is_new = self.writes && !entry.state.lock().copies.modified;
        let flags = if is_new {
            Flags::empty()
        } else {
            Flags::MAY_BORROW
        };
        let was_away = !self.is_ready() && entry.bring_in(stream, flags, false)?;
        if !self.is_ready() {
            self.grasp(&mut entry.still());
        }
        Ok(was_away)
    }

    #[inline]
    pub fn resident(&self) -> &Resident {
        self.resident.as_ref().expect("a pin is ready")
    }

    #[inline]
    pub fn resident_mut(&mut self) -> &mut Resident {
        (self.resident.as_mut().and_then(Arc::get_mut)).expect("a write pin is alone")
    }

    #[inline]
    fn view(&self) -> View<'_> {
        self.resident().memory.view()
    }

    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.resident_mut().memory.view_mut()
    }

    /// Makes the later work of `stream` come after all that conflicts with it.
    #[inline]
    pub fn order(&mut self, stream: &Stream) -> Result<(), Error> {
        if self.writes {
            self.view_mut().tracker.write_on(stream)
        } else {
            self.view().tracker.read_on(stream)
        }
    }

    /// Whether [`Hold::order`] would have to wait on the host.
    pub fn would_block(&self, stream: &Stream) -> bool {
        self.view().tracker.would_block(stream)
    }

    /// Lets the contents change, so that the copies below are stale.
    pub fn into_writer(self) -> Self {
        let mut state = self.entry.state.lock();
        state.copies.modified = true;
        let stale = (state.copies.host.take(), state.copies.file.take());
        drop(state);
        drop(stale);
        self
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.entry.state.lock();
        if self.writes {
            state.writer = false;
            if std::mem::take(&mut state.lent) {
                state.copies.device = self.resident.take();
            }
        } else {
            // The state has another handle, so this frees nothing.
            self.resident = None;
            state.readers -= 1;
        }
        drop(state);
        self.entry.note_loosened();
    }
}

/// Keeps a [`Spillable`](crate::Spillable) on the device, for reading.
///
/// It can be dropped as soon as the work is queued: the memory outlives the work
/// on the stream that it was pinned for, and on any that its views are used on.
pub struct PinRef(pub(super) Hold);

/// As a [`PinRef`], for writing. No other pin of the buffer exists meanwhile.
pub struct PinMut(pub(super) Hold);

macro_rules! pin_methods {
    ($pin:ident) => {
        impl $pin {
            /// The device address of the first byte. It may differ from pin to pin,
            /// unless the buffer [keeps its address](crate::Request::keep_address).
            #[inline]
            pub fn address(&self) -> u64 {
                self.0.view().address()
            }

            /// The length in bytes.
            pub fn len(&self) -> u64 {
                self.0.entry.len
            }

            /// Whether it has no bytes.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Keeps the memory in place for work on `stream` too. It orders nothing.
            pub fn record_use(&self, stream: &Stream) {
                self.0.view().tracker.record(stream);
            }
        }

        impl<'a> From<&'a $pin> for View<'a> {
            fn from(pin: &'a $pin) -> Self {
                pin.0.view()
            }
        }

        debug_as!($pin, |it| "{}({:?})", stringify!($pin), it.0.view());
    };
}

pin_methods!(PinRef);
pin_methods!(PinMut);
readable!(PinRef);
writable!(PinMut);

impl<'a> From<&'a mut PinMut> for ViewMut<'a> {
    fn from(pin: &'a mut PinMut) -> Self {
        pin.0.view_mut()
    }
}
