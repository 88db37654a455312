//! What the library keeps for a whole process, and what becomes of that at `fork`.
//!
//! P1. A child has the parent's memory but one of its threads, so any inherited lock may be
//!     held for good, and any inherited file is the parent's too. The child therefore never
//!     locks, uses or drops what it inherits. It starts afresh, with globals of its own.
//! P2. Every handle has a [`Birth`], which is checked before anything behind it is touched.

use crate::callback;
use crate::handle::Table;
use crate::status::{Failure, STOWMEM_FORKED};
use std::collections::BTreeSet;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use stowmem::Stream;

pub(crate) struct Process {
    pub handles: Table,
    /// One entry for each open handle that adopts. Adoption begins and ends under this lock.
    pub adopted: Mutex<Vec<Stream>>,
    /// Held while a device of `stowmem_malloc` is opened.
    pub opening: Mutex<()>,
    /// How many sealed callbacks are running, which keep those devices off the fast path.
    pub detours: Mutex<usize>,
    /// Held while an address is out of its table for a look, where another call would miss it.
    pub inspecting: Mutex<()>,
    /// Whether it has opened a GPU's driver.
    has_driver: AtomicBool,
    /// The files that its devices were told to record in.
    recordings: RwLock<BTreeSet<PathBuf>>,
    parent: Option<&'static Process>,
    /// Handles that were born earlier are an ancestor's.
    first_birth: Birth,
}

static FIRST: Process = Process::after(None, Birth(1));
/// Replaced only in a child that has yet to start a thread.
static CURRENT: AtomicPtr<Process> = AtomicPtr::new((&raw const FIRST).cast_mut());
static NEXT_BIRTH: AtomicU64 = AtomicU64::new(1);
/// Until a fork, a backend's function or a sealed callback, no handle can be refused, and calls skip the checks.
/// Each thread that needs to see it set has set it, or was started afterwards.
static IS_WATCHFUL: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn pthread_atfork(
        prepare: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
    ) -> c_int;
}

/// Runs as the library is loaded. A static link keeps it with the statics beside it.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        pthread_atfork(None, None, Some(start_afresh));
        stowmem::internal::claim_log_name();
    }
    on_load
};

extern "C" fn start_afresh() {
    let child = Process::after(Some(process()), Birth(NEXT_BIRTH.load(Ordering::Relaxed)));
    CURRENT.store(Box::leak(Box::new(child)), Ordering::Relaxed);
    watch();
    crate::plugin::forget_inherited();
}

pub(crate) fn process() -> &'static Process {
    // SAFETY: it points to the static, or to a box that is never freed.
    unsafe { &*CURRENT.load(Ordering::Relaxed) }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns on the checks of [`Birth::admit`].
pub(crate) fn watch() {
    if !IS_WATCHFUL.load(Ordering::Relaxed) {
        IS_WATCHFUL.store(true, Ordering::Relaxed);
    }
}

impl Process {
    const fn after(parent: Option<&'static Self>, first_birth: Birth) -> Self {
        Self {
            handles: Table::new(),
            adopted: Mutex::new(Vec::new()),
            opening: Mutex::new(()),
            detours: Mutex::new(0),
            inspecting: Mutex::new(()),
            has_driver: AtomicBool::new(false),
            recordings: RwLock::new(BTreeSet::new()),
            parent,
            first_birth,
        }
    }

    fn ancestors(&self) -> impl Iterator<Item = &'static Self> {
        std::iter::successors(self.parent, |process| process.parent)
    }

    /// Whether an ancestor had made any handle, and so may have had memory.
    pub fn has_inherited(&self) -> bool {
        self.first_birth > FIRST.first_birth
    }

    /// To be called before a device starts to record in the file at `path`.
    pub fn claim_recording(&self, path: &Path) -> Result<(), Failure> {
        self.refuse_inherited_recording(path)?;
        let mut recordings = self
            .recordings
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        recordings.insert(resolved(path));
        Ok(())
    }

    /// To be called before the file at `path` is replaced.
    pub fn refuse_inherited_recording(&self, path: &Path) -> Result<(), Failure> {
        let path = resolved(path);
        let is_first_log =
            std::env::var_os("STOWMEM_LOG").is_some_and(|log| resolved(log.as_ref()) == path);
        // A list that was being changed at the fork can't be read, and may have had it.
        let has_it = |process: &Self| {
            is_first_log || (process.recordings.try_read()).map_or(true, |it| it.contains(&path))
        };
        if self.ancestors().any(has_it) {
            let why = format!(
                "{} is the parent's recording: after a fork, name another",
                path.display()
            );
            return Err(Failure::new(STOWMEM_FORKED, why));
        }
        Ok(())
    }

    /// To be called before a GPU's driver is opened. None survives a fork.
    pub fn claim_driver(&self) -> Result<(), Failure> {
        if self
            .ancestors()
            .any(|process| process.has_driver.load(Ordering::Relaxed))
        {
            return Err(Failure::new(
                STOWMEM_FORKED,
                "the GPU's driver was opened before a fork, and a child can't use it: \
                 fork before the first use, or exec",
            ));
        }
        self.has_driver.store(true, Ordering::Relaxed);
        Ok(())
    }
}

/// One name for a file that need not exist yet, however the way to it is spelled.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let in_its_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    (path.canonicalize().ok().or_else(in_its_folder)).unwrap_or(path)
}

/// When a handle was made: a number that no other handle of the process or its ancestors has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Birth(pub u64);

impl Birth {
    pub fn now() -> Self {
        Self(NEXT_BIRTH.fetch_add(1, Ordering::Relaxed))
    }

    /// Fails unless this thread may use the handle now.
    #[inline(always)]
    pub fn admit(self) -> Result<(), Failure> {
        match IS_WATCHFUL.load(Ordering::Relaxed) {
            false => Ok(()),
            true => self.admit_watchfully(),
        }
    }

    #[cold]
    #[inline(never)]
    fn admit_watchfully(self) -> Result<(), Failure> {
        if self < process().first_birth {
            return Err(Failure::new(
                STOWMEM_FORKED,
                "the handle was made before a fork, and is the parent's: open one in the child",
            ));
        }
        callback::refuse_in_backend()?;
        callback::refuse_if_sealed()
    }
}
