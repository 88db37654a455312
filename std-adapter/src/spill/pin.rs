//! Guards that keep a spillable buffer on the device.

use super::entry::{Entry, State};
use super::resident::Resident;
use crate::device::{readable, writable};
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
        state.usage.note_pin(self.entry.tiers.tick());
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
        let was_away = !self.is_ready() && entry.bring_in(stream)?;
        if !self.is_ready() {
            self.grasp(&mut entry.still());
        }
        Ok(was_away)
    }

    #[inline]
    fn view(&self) -> View<'_> {
        let resident = self.resident.as_ref();
        resident.expect("a pin is ready").memory.view()
    }

    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        let resident = self.resident.as_mut().and_then(Arc::get_mut);
        resident.expect("a write pin is alone").memory.view_mut()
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
    pub fn into_writer(self) -> PinMut {
        let mut state = self.entry.state.lock();
        state.copies.modified = true;
        let stale = (state.copies.host.take(), state.copies.file.take());
        drop(state);
        drop(stale);
        PinMut(self)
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
    }
}

/// Keeps a [`Spillable`](crate::Spillable) on the device, for reading.
///
/// It can be dropped as soon as the work is queued: the memory outlives the work
/// on the stream that it was pinned for, and on any that its views are used on.
pub struct PinRef(pub(super) Hold);

/// As a [`PinRef`], for writing. No other pin of the buffer exists meanwhile.
pub struct PinMut(Hold);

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
