//! Why a call on a file failed.

use crate::os;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};
use stowmem_core::{BackendError, BackendErrorKind, Error};

/// The cause of a [`SwapError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SwapErrorKind {
    /// The disk, the user's quota or the process's limit on file size has no room.
    DiskFull,
    /// The request is unsound, or over a [`SwapSpace`](super::SwapSpace)'s capacity.
    Refused(Error),
    /// The range does not lie in the file or extent.
    #[non_exhaustive]
    OutOfBounds {
        /// Where the range starts.
        offset: u64,
        /// The range's length.
        len: u64,
        /// The length of the file or extent.
        available: u64,
    },
    /// The file has become shorter since it was opened.
    Truncated,
    /// The bytes that were read are not those that were written.
    Damaged,
    /// The range would be mapped and written at the same time.
    InUse,
    /// The path names a directory, a pipe or a device.
    NotAFile,
    /// Another error from the system: see [`SwapError::io_error`].
    Io,
}

impl SwapErrorKind {
    fn cause(self) -> &'static str {
        match self {
            Self::DiskFull => "the disk is full, or the file may grow no further",
            Self::Refused(_) => "the request was refused",
            Self::OutOfBounds { .. } => "the range is out of bounds",
            Self::Truncated => "the file was truncated while it was open",
            Self::Damaged => "the data is damaged: its checksum does not match",
            Self::InUse => "the range would be mapped and written at the same time",
            Self::NotAFile => "not a regular file",
            Self::Io => "the system refused",
        }
    }
}

/// A failed call on a file. It converts to the core's [`Error`], less the path.
#[derive(Clone, Debug)]
pub struct SwapError {
    kind: Box<SwapErrorKind>,
    call: &'static str,
    path: Arc<Path>,
    io: Option<Arc<io::Error>>,
}

impl SwapError {
    pub(super) fn new(kind: SwapErrorKind, call: &'static str, path: &Arc<Path>) -> Self {
        Self {
            kind: Box::new(kind),
            call,
            path: path.clone(),
            io: None,
        }
    }

    pub(super) fn from_io(error: io::Error, call: &'static str, path: &Arc<Path>) -> Self {
        use io::ErrorKind::{
            FileTooLarge, IsADirectory, QuotaExceeded, StorageFull, UnexpectedEof,
        };
        let kind = match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => SwapErrorKind::DiskFull,
            UnexpectedEof => return Self::new(SwapErrorKind::Truncated, call, path),
            IsADirectory => return Self::new(SwapErrorKind::NotAFile, call, path),
            _ => SwapErrorKind::Io,
        };
        Self {
            io: Some(Arc::new(error)),
            ..Self::new(kind, call, path)
        }
    }

    /// The cause.
    pub fn kind(&self) -> SwapErrorKind {
        *self.kind
    }

    /// The weight file, or the directory of the scratch file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The system's own error, if there was one.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.io.as_deref()
    }
}

impl fmt::Display for SwapError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} failed: ", self.path, self.call)?;
        match (self.kind(), &self.io) {
            (SwapErrorKind::Refused(error), _) => error.fmt(f),
            (
                SwapErrorKind::OutOfBounds {
                    offset,
                    len,
                    available,
                },
                _,
            ) => {
                write!(
                    f,
                    "{len} bytes at offset {offset} pass the end, at {available}"
                )
            }
            (SwapErrorKind::Io, Some(error)) => error.fmt(f),
            (kind, Some(error)) => write!(f, "{}: {error}", kind.cause()),
            (kind, None) => f.write_str(kind.cause()),
        }
    }
}

impl std::error::Error for SwapError {}

impl From<SwapError> for Error {
    fn from(error: SwapError) -> Self {
        match (error.kind(), error.io_error()) {
            (SwapErrorKind::Refused(refusal), _) => refusal,
            (SwapErrorKind::Io, Some(io)) => os::failure(error.call, io),
            (kind, io) => {
                let code = io.and_then(io::Error::raw_os_error).unwrap_or(0);
                BackendError::new(BackendErrorKind::Failed, error.call, code, kind.cause()).into()
            }
        }
    }
}
