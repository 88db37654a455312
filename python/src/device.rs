//! Devices, their settings and their recordings.

use crate::arguments::{Size, choose, limit_of};
use crate::budget::Budget;
use crate::error::{Failure, Result};
use crate::lock;
use crate::process::{Local, Maker, PerProcess};
use crate::stats::{self, Figures};
use crate::stream::{Event, Stream};
use crate::tagged::Slabs;
use crate::wait::aside;
use pyo3::prelude::*;
use std::sync::{Arc, Mutex};
use std::{collections::BTreeMap, fs::File, io::BufWriter, io::Write, path::PathBuf};
use stowmem::{Contents, EventKind, RawStream, cuda::Cuda, host::Host};

/// What kind of memory a device has.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    /// Host memory that a GPU's work may be using.
    Pinned,
    Cuda(u8),
}

impl Place {
    fn parse(backend: &str) -> Result<Self> {
        let place = match backend.split_once(':') {
            None if backend == "host" => Some(Self::Host),
            None if backend == "cuda" => Some(Self::Cuda(0)),
            Some(("cuda", ordinal)) => ordinal.parse().ok().map(Self::Cuda),
            _ => None,
        };
        place.ok_or_else(|| {
            Failure::Invalid(format!(
                "the backend is 'host', 'cuda' or such as 'cuda:1', not {backend:?}"
            ))
        })
    }
}

/// The memory of one backend, `"host"`, `"cuda"` or such as `"cuda:1"`, and the streams that use it.
///
/// `limit` bounds the bytes held from the backend, as `held_within` does for several devices, and
/// `budget` those handed out. Spillable buffers may move to `spill_to_host` bytes of host memory, and
/// then to a scratch file in `spill_to_dir`. With no `record`, `STOWMEM_LOG` says what is recorded.
#[pyclass(frozen, from_py_object, module = "stowmem")]
#[derive(Clone)]
pub struct Device {
    opened: Arc<PerProcess<(stowmem::Device, Slabs)>>,
    /// The address of the first handle's `opened`, and whether this is its `host_memory`.
    identity: (usize, bool),
    /// The tags that may be asleep, each by the process that put it to sleep. It is locked only
    /// under the GIL, and so never during a fork.
    sleepers: Arc<Mutex<BTreeMap<String, Local<()>>>>,
    pub place: Place,
    /// Whether it fills new memory, which it can't for a request that may never block.
    pub poisons: bool,
}

impl Device {
    pub fn of(
        place: Place,
        poisons: bool,
        open: impl Fn(Maker) -> Result<stowmem::Device> + Send + Sync + 'static,
    ) -> Result<Self> {
        let open = move |maker| match maker {
            // No GPU's driver survives a fork.
            Maker::Child if place != Place::Host => Err(Failure::Forked),
            _ => open(maker).map(|device| (device.clone(), Slabs::new(&device))),
        };
        let opened = Arc::new(PerProcess::new(open)?);
        Ok(Self {
            identity: (Arc::as_ptr(&opened).addr(), false),
            sleepers: Arc::default(),
            opened,
            place,
            poisons,
        })
    }

    pub fn get(&self) -> Result<&stowmem::Device> {
        Ok(&self.opened.get()?.0)
    }

    pub fn slabs(&self) -> Result<&Slabs> {
        Ok(&self.opened.get()?.1)
    }

    /// What a parent put to sleep is in its tiers, which a child can't read.
    fn refuse_parents_sleeper(&self, tag: &str) -> Result<()> {
        (lock(&self.sleepers).get(tag)).map_or(Ok(()), |sleeper| sleeper.get().copied())
    }

    /// Makes a call that may block, on another thread.
    fn aside<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let device = self.clone();
        aside(py, move || call(&device))
    }
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (
        backend="host", *, limit=None, held_within=None, budget=None, slack_percent=None,
        wait_only_when_full=None, spill_to_host=None, spill_to_dir=None, spill_file_limit=None,
        poison=false, record=None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        backend: &str,
        limit: Option<Size>,
        held_within: Option<Budget>,
        budget: Option<Budget>,
        slack_percent: Option<u32>,
        wait_only_when_full: Option<bool>,
        spill_to_host: Option<Size>,
        spill_to_dir: Option<PathBuf>,
        spill_file_limit: Option<Size>,
        poison: bool,
        record: Option<Recording>,
    ) -> Result<Self> {
        if spill_file_limit.is_some() && spill_to_dir.is_none() {
            return Err(Failure::invalid("spill_file_limit needs spill_to_dir"));
        }
        let place = Place::parse(backend)?;
        let open = move |maker| {
            let mut builder = match place {
                Place::Cuda(ordinal) => stowmem::Device::builder(Cuda::open(ordinal.into())?),
                _ => stowmem::Device::builder(Host::new()),
            };
            macro_rules! set {
                ($($setting:ident => $value:expr),*) => {$(
                    if let Some($setting) = &$setting {
                        builder = builder.$setting($value);
                    }
                )*};
            }
            set! {
                held_within => held_within.get()?,
                budget => budget.get()?,
                slack_percent => *slack_percent,
                wait_only_when_full => *wait_only_when_full,
                spill_to_host => spill_to_host.0,
                spill_to_dir => spill_to_dir,
                spill_file_limit => spill_file_limit.0,
                record => match maker {
                    Maker::First => record.0.clone(),
                    // The file is the parent's.
                    Maker::Child => stowmem::Recording::off(),
                }
            }
            Ok(builder.limit(limit_of(limit)).poison(poison).build()?)
        };
        py.detach(|| Self::of(place, poison, open))
    }

    /// `"host"`, such as `"cuda:0"`, or `"pinned"` for a GPU's `host_memory`.
    #[getter]
    pub fn backend(&self) -> String {
        match self.place {
            Place::Cuda(ordinal) => format!("cuda:{ordinal}"),
            Place::Pinned => "pinned".into(),
            Place::Host => "host".into(),
        }
    }

    /// The size of the backend's whole memory, if it is known.
    #[getter]
    fn capacity(&self) -> Result<Option<u64>> {
        Ok(self.get()?.capacity())
    }

    /// The unit in which memory is taken, and so in which limits fill.
    #[getter]
    fn page_size(&self) -> Result<Option<u64>> {
        Ok(self.get()?.page_size())
    }

    /// The budget of the bytes held from the backend. Lowering its limit gives memory back, as `trim` does.
    #[getter]
    fn held_budget(&self) -> Result<Budget> {
        let device = self.clone();
        Budget::of(move || Ok(device.get()?.held_budget().clone()))
    }

    /// The backend's default stream.
    #[getter]
    pub fn default_stream(&self) -> Result<Stream> {
        Ok(Stream::own(self, self.get()?.default_stream().clone()))
    }

    /// Makes a stream. A lower `priority` is more urgent.
    #[pyo3(signature = (priority=0))]
    fn new_stream(&self, priority: i32) -> Result<Stream> {
        let stream = self.get()?.new_stream_with_priority(priority)?;
        Ok(Stream::own(self, stream))
    }

    /// A handle to your own `CUstream`, which must be alive whenever the handle is used.
    pub fn borrow_stream(&self, raw: u64) -> Result<Stream> {
        if self.place == Place::Host {
            return Err(Failure::Unsupported("only CUDA's streams can be borrowed"));
        }
        // SAFETY: the caller's promise, as with any raw handle in Python.
        let stream = unsafe { self.get()?.borrow_stream(RawStream(raw)) }?;
        Ok(Stream::borrowed(self, stream))
    }

    /// Makes an event: for `"ordering"`, for `"timing"` too, or a `"blocking"` one, on which threads sleep.
    #[pyo3(signature = (kind="ordering"))]
    fn new_event(&self, kind: &str) -> Result<Event> {
        let kinds = [
            ("ordering", EventKind::Ordering),
            ("timing", EventKind::Timing),
            ("blocking", EventKind::Blocking),
        ];
        Ok(Event::new(self.get()?.new_event(choose(kind, &kinds)?)?))
    }

    /// The host memory that this device copies to and from without blocking: pinned, on CUDA.
    fn host_memory(&self) -> Result<Self> {
        let device = self.clone();
        let place = match self.place {
            Place::Host => Place::Host,
            _ => Place::Pinned,
        };
        Ok(Self {
            identity: (self.identity.0, true),
            ..Self::of(place, false, move |_| Ok(device.get()?.host_memory()?))?
        })
    }

    /// Waits until all work queued on the device has ended.
    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        self.aside(py, |it| Ok(it.get()?.synchronize()?))
    }

    /// Gives back idle memory, and then evicts, until at most `target` bytes are held. Returns the bytes given back.
    #[pyo3(signature = (target=Size(0)))]
    fn trim(&self, py: Python<'_>, target: Size) -> Result<u64> {
        self.aside(py, move |it| Ok(it.get()?.trim(target.0)?))
    }

    /// Takes what has `tag` and keeps its address off the device, and returns its bytes. The
    /// contents are kept in a lower tier, or with `"discard"` become zeros.
    #[pyo3(signature = (tag, contents="keep"))]
    fn sleep(&self, py: Python<'_>, tag: String, contents: &str) -> Result<u64> {
        let choices = [("keep", Contents::Keep), ("discard", Contents::Discard)];
        let contents = choose(contents, &choices)?;
        self.refuse_parents_sleeper(&tag)?;
        lock(&self.sleepers).insert(tag.clone(), Local::new(()));
        self.aside(py, move |it| it.slabs()?.sleep(&tag, contents))
    }

    /// Brings what has `tag` back to its addresses, all or none.
    fn wake(&self, py: Python<'_>, tag: &str) -> Result<()> {
        self.refuse_parents_sleeper(tag)?;
        let owned = tag.to_owned();
        self.aside(py, move |it| it.slabs()?.wake(&owned))?;
        lock(&self.sleepers).remove(tag);
        Ok(())
    }

    /// The device's figures. This walks every block: `held_budget` gives the bytes held in constant time.
    fn stats<'py>(&self, py: Python<'py>) -> Figures<'py> {
        let device = self.get()?;
        stats::of_device(py, py.detach(|| device.stats()))
    }

    /// The figures of each tag, in order of name.
    fn tags<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let tags = self.get()?.tags().into_iter();
        tags.map(|tag| stats::of_tag(py, tag)).collect()
    }

    /// What the spillable buffers have in each tier.
    fn spill_stats<'py>(&self, py: Python<'py>) -> Figures<'py> {
        stats::of_spilling(py, self.get()?.spill_stats())
    }

    /// Lowers every peak to the current value.
    fn reset_peaks(&self) -> Result<()> {
        self.get().map(stowmem::Device::reset_peaks)
    }

    /// Replaces the file at `path` with the events that `Recording.latest` has kept.
    fn write_recording(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        let device = self.get()?;
        let write = || {
            // A device that keeps no events must leave the file alone.
            device.write_recording(std::io::sink())?;
            let mut file = BufWriter::new(File::create(&path)?);
            device.write_recording(&mut file)?;
            file.flush()
        };
        (py.detach(write)).map_err(|why| Failure::System(format!("{path:?}: {why}")))
    }

    /// Raises `SystemFailure` unless everything recorded so far reached its file.
    fn check_recording(&self) -> Result<()> {
        self.get()?.check_recording().map_err(Failure::system)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.identity == other.identity
    }

    fn __hash__(&self) -> usize {
        self.identity.0
    }

    fn __repr__(&self) -> String {
        format!("<stowmem.Device {}>", self.backend())
    }
}

/// What a device records, for the `stowmem` command to replay and draw.
#[pyclass(frozen, from_py_object, module = "stowmem")]
#[derive(Clone)]
pub struct Recording(stowmem::Recording);

#[pymethods]
impl Recording {
    /// Nothing, whatever the environment says.
    #[staticmethod]
    fn off() -> Self {
        Self(stowmem::Recording::off())
    }

    /// Every event, written to `path` as it happens.
    #[staticmethod]
    fn to_file(path: PathBuf) -> Self {
        Self(stowmem::Recording::to_file(path))
    }

    /// The latest events, kept in memory for `Device.write_recording`.
    #[staticmethod]
    fn latest(events: usize) -> Self {
        Self(stowmem::Recording::latest(events))
    }

    /// As `latest`, and each failed request replaces the file at `path` with them.
    #[staticmethod]
    fn dump_on_failure(events: usize, path: PathBuf) -> Self {
        Self(stowmem::Recording::dump_on_failure(events, path))
    }
}
