//! What to record and where, from code or from the environment.

use super::{HEADER, Latest, Recorder, Sink, State};
use crate::Error;
use crate::sys::Mutex;
use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use stowmem_core::{BackendError, BackendErrorKind};

/// What a [`Device`](crate::Device) records. The `stowmem` command replays and draws the log.
///
/// A device that is given none follows the environment: `STOWMEM_LOG=FILE` is
/// [`Recording::to_file`], and with `STOWMEM_LOG_LATEST=N` too it is
/// [`Recording::dump_on_failure`].
///
/// ```
/// use stowmem::{Device, Recording, Request, host::Host};
///
/// let device = Device::builder(Host::new()).record(Recording::latest(1000)).build()?;
/// drop(device.default_stream().alloc(Request::new(4096).tag("weights"))?);
///
/// let mut log = Vec::new();
/// device.write_recording(&mut log)?;
/// assert!(String::from_utf8(log)?.contains(",4096,0x0,weights,"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Recording {
    path: Option<PathBuf>,
    latest: Option<usize>,
    from_environment: bool,
}

impl Recording {
    /// Nothing, whatever the environment says.
    pub const fn off() -> Self {
        Self {
            path: None,
            latest: None,
            from_environment: false,
        }
    }

    /// Every event, written to `path` as it happens. Building the device replaces the file.
    pub fn to_file(path: impl Into<PathBuf>) -> Self {
        Self {
            path: Some(path.into()),
            ..Self::off()
        }
    }

    /// The latest `events` events and the allocations that were live before them, kept
    /// in memory for [`Device::write_recording`](crate::Device::write_recording).
    pub fn latest(events: usize) -> Self {
        Self {
            latest: Some(events),
            ..Self::off()
        }
    }

    /// As [`Recording::latest`], and each failed request replaces the file at `path` with them.
    pub fn dump_on_failure(events: usize, path: impl Into<PathBuf>) -> Self {
        Self {
            latest: Some(events),
            ..Self::to_file(path)
        }
    }

    pub(crate) fn from_environment() -> Result<Self, Error> {
        // Only uniqueness matters, so this orders nothing and loom need not see it.
        static DEVICES: AtomicU32 = AtomicU32::new(0);
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let latest = variable("STOWMEM_LOG_LATEST").map(|value| {
            let events = value.to_str().and_then(|text| text.trim().parse().ok());
            events.ok_or(Error::InvalidArgument(
                "STOWMEM_LOG_LATEST is not a whole number of events",
            ))
        });
        let path = variable("STOWMEM_LOG").map(|path| {
            let process = std::process::id();
            let path = match path.to_str().filter(|text| text.contains("%p")) {
                Some(text) => text.replace("%p", &process.to_string()).into(),
                None if process != first_process() => {
                    marked(path.as_ref(), &format!("pid{process}"))
                }
                None => path.into(),
            };
            match DEVICES.fetch_add(1, Ordering::Relaxed) {
                0 => path,
                device => marked(&path, &device.to_string()),
            }
        });
        Ok(Self {
            path,
            latest: latest.transpose()?,
            from_environment: true,
        })
    }

    pub(crate) fn start(self) -> Result<Option<Recorder>, Error> {
        let sink = match (self.latest, self.path) {
            (None, None) => return Ok(None),
            (None, Some(path)) => Sink::File(begin_log(&path).map_err(unwritable)?),
            (Some(0), _) => {
                let why = "a recording must keep at least one event";
                return Err(Error::InvalidArgument(why));
            }
            (Some(events), path) => {
                let path = path.as_deref().map(dump_path).transpose();
                Sink::Latest(Latest::new(events), path.map_err(unwritable)?)
            }
        };
        let state = State {
            sink,
            process: std::process::id(),
            trouble: None,
            prints_trouble: self.from_environment,
        };
        Ok(Some(Recorder(Mutex::new(state))))
    }
}

/// The process that first asked. To any other, forked from it, the name in `STOWMEM_LOG` is taken.
pub(crate) fn first_process() -> u32 {
    // It orders nothing, so loom need not see it.
    static FIRST: AtomicU32 = AtomicU32::new(0);
    let this = std::process::id();
    let known = FIRST.compare_exchange(0, this, Ordering::Relaxed, Ordering::Relaxed);
    known.err().unwrap_or(this)
}

/// Makes `run.MARK.csv` of `run.csv`.
fn marked(path: &Path, mark: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{mark}"));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}

fn begin_log(path: &Path) -> io::Result<File> {
    let mut file = File::create(path)?;
    file.write_all(HEADER.as_bytes())?;
    Ok(file)
}

/// Finds a mistyped folder now rather than at the failure, and outlasts a change of directory.
fn dump_path(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    path.parent().unwrap_or(&path).metadata()?;
    Ok(path)
}

fn unwritable(error: io::Error) -> Error {
    let cause = match error.kind() {
        io::ErrorKind::NotFound => "its folder does not exist",
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "writing there is not allowed"
        }
        io::ErrorKind::IsADirectory => "its path is a folder",
        io::ErrorKind::StorageFull => "the disk is full",
        _ => "the operating system refused",
    };
    let code = error.raw_os_error().unwrap_or(0);
    let call = "creating the recording's file";
    BackendError::new(BackendErrorKind::Failed, call, code, cause).into()
}
