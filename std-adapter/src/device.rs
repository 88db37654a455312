//! A backend's memory and streams, shared between threads.

use crate::central::CentralLock;
use crate::line::Line;
use crate::raw::Parked;
use crate::record::Recorder;
use crate::shortage::Handler;
use crate::spill::Tiers;
use crate::sync::Mutex;
use crate::workers::Workers;
use crate::{Backend, Budget, DeviceBuilder, Error, Stream};
use std::fmt;
use std::sync::Arc;

pub(crate) type AnyBackend = Arc<dyn Backend + Send + Sync>;

/// One backend's memory, and the streams that use it.
///
/// Clones are handles to the same device, and any thread may use one. The memory
/// goes back to the backend when the last handle, stream and buffer are gone.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Device(pub(crate) Stream);

/// What every stream of a device refers to.
pub(crate) struct Shared {
    pub central: CentralLock,
    pub backend: AnyBackend,
    /// Bounds the bytes held from the backend.
    pub held: Budget,
    /// Is charged for each request that names no budget.
    pub budget: Option<Budget>,
    pub handler: Option<Handler>,
    pub poison: bool,
    pub tiers: Tiers,
    pub workers: Workers,
    pub recorder: Option<Recorder>,
    pub parked: Mutex<Parked>,
    pub lenders: crate::subpool::Lenders,
    pub host: Mutex<Option<Device>>,
}

impl Device {
    /// A device with the default settings.
    ///
    /// # Errors
    /// As [`DeviceBuilder::build`].
    pub fn new(backend: impl Backend + Send + Sync + 'static) -> Result<Self, Error> {
        Self::builder(backend).build()
    }

    /// Starts on a device with other settings. To keep a handle to the backend, pass an `Arc` of it.
    pub fn builder(backend: impl Backend + Send + Sync + 'static) -> DeviceBuilder {
        DeviceBuilder::new(Arc::new(backend))
    }

    /// The backend's default stream.
    pub fn default_stream(&self) -> &Stream {
        &self.0
    }

    /// The size of the backend's whole memory, if it is known. Limits may allow less.
    pub fn capacity(&self) -> Option<u64> {
        self.shared().backend.capacity()
    }

    /// The unit in which a backend with pages gives memory, and so in which limits fill.
    pub fn page_size(&self) -> Option<u64> {
        Some(self.shared().backend.pages()?.page_size())
    }

    /// The budget that bounds the bytes held from the backend. Its limit can be
    /// changed at any time; after lowering it, [`Device::trim`] gives back what is idle.
    pub fn held_budget(&self) -> &Budget {
        &self.shared().held
    }

    /// Blocks until all work queued on the device has ended.
    ///
    /// # Errors
    /// The backend's, or [`Error::TaskPanicked`] once the work has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        let fences = self.fences_from(0);
        self.shared().synchronize()?;
        self.report_panics(&fences)
    }

    /// Gives idle memory back to the backend until at most `target_bytes` are
    /// held, or none is idle. If it must, it waits for work on freed buffers.
    /// Live buffers keep their addresses. Returns the bytes given back.
    ///
    /// It also waits until the space of freed copies in the scratch file is back with the disk.
    ///
    /// # Errors
    /// The backend's. What it refused is still held, and usable.
    pub fn trim(&self, target_bytes: u64) -> Result<u64, Error> {
        let shared = self.shared();
        shared.tiers.trash.empty();
        self.reclaim(true, None)?;
        let trim = || {
            let central = &mut *shared.central.lock();
            central.drain_caches();
            central.reap();
            let released = central
                .pool
                .trim_with(target_bytes, &mut central.lines.progress(None))?;
            let over = central.pool.stats().held_bytes.current > target_bytes;
            Ok::<_, Error>((
                released,
                if over {
                    central.unfinished()
                } else {
                    Vec::new()
                },
            ))
        };
        let (released, fences) = trim()?;
        if fences.is_empty() {
            return Ok(released);
        }
        fences
            .iter()
            .try_for_each(|fence| shared.wait(fence, None))?;
        Ok(released + trim()?.0)
    }

    pub(crate) fn shared(&self) -> &Shared {
        self.0.shared()
    }
}

impl Shared {
    pub fn synchronize(&self) -> Result<(), Error> {
        let Some(streams) = self.backend.streams() else {
            return Ok(());
        };
        crate::task::refuse_in_task()?;
        let close = |line: &Arc<Line>| (line.clone(), line.advance());
        let closed: Vec<_> = self
            .central
            .lock()
            .lines
            .slots
            .iter()
            .map(|slot| close(&slot.line))
            .collect();
        let gate = self.central.lock().lines.gate.clone();
        gate.sync_device(streams)?;
        closed
            .iter()
            .for_each(|(line, epoch)| line.note_finished(*epoch));
        Ok(())
    }

    /// Blocks until `fence` has finished. If that takes a wait for this whole
    /// device, every line learns of it.
    pub fn wait(&self, fence: &crate::line::Fence, caller: Option<&Stream>) -> Result<(), Error> {
        let passed = caller
            .filter(|caller| Arc::ptr_eq(caller.line(), &fence.line))
            .map(Stream::raw);
        if fence.line.wait_by_event(fence.epoch, passed)? {
            return Ok(());
        }
        let ours = self.central.lock().lines.owns(fence);
        if ours {
            self.synchronize()
        } else {
            fence.wait()
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("held_bytes", &self.held_budget().used_bytes())
            .finish_non_exhaustive()
    }
}
