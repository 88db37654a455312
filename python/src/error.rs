//! stowmem's errors, as the classes of `stowmem.errors`.

use pyo3::prelude::*;
use stowmem::Error;

mod class {
    use pyo3::import_exception;

    import_exception!(stowmem.errors, Error);
    import_exception!(stowmem.errors, Forked);
    import_exception!(stowmem.errors, InvalidArgument);
    import_exception!(stowmem.errors, OutOfMemory);
    import_exception!(stowmem.errors, Pinned);
    import_exception!(stowmem.errors, SystemFailure);
    import_exception!(stowmem.errors, TimedOut);
    import_exception!(stowmem.errors, Unsupported);
    import_exception!(stowmem.errors, WouldBlock);
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why a call failed. Making one needs no GIL.
pub enum Failure {
    Ours(Error),
    Invalid(String),
    System(String),
    Unsupported(&'static str),
    Exported(&'static str),
    Forked,
    Python(PyErr),
}

impl Failure {
    pub fn invalid(why: impl ToString) -> Self {
        Self::Invalid(why.to_string())
    }

    pub fn system(why: impl ToString) -> Self {
        Self::System(why.to_string())
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ours(error) => error.fmt(f),
            Self::Invalid(why) | Self::System(why) => f.write_str(why),
            Self::Unsupported(why) | Self::Exported(why) => f.write_str(why),
            Self::Forked => f.write_str(
                "this was made before a fork, and is the parent's: make another in the child, \
                 or for a GPU, start the child with spawn",
            ),
            Self::Python(error) => error.fmt(f),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let raise = match failure {
            Failure::Python(error) => return error,
            Failure::Forked => class::Forked::new_err,
            Failure::Ours(error) if error.is_out_of_memory() => class::OutOfMemory::new_err,
            Failure::Ours(Error::SizeOverflow { .. } | Error::BookkeepingFull { .. }) => {
                class::OutOfMemory::new_err
            }
            Failure::Ours(Error::Pinned) | Failure::Exported(_) => class::Pinned::new_err,
            Failure::Ours(Error::TimedOut) => class::TimedOut::new_err,
            Failure::Ours(Error::WouldBlock { .. }) => class::WouldBlock::new_err,
            Failure::Ours(Error::Unsupported(_)) | Failure::Unsupported(_) => {
                class::Unsupported::new_err
            }
            Failure::Ours(Error::Backend(_)) | Failure::System(_) => class::SystemFailure::new_err,
            Failure::Ours(Error::Capturing) => class::Error::new_err,
            Failure::Ours(_) | Failure::Invalid(_) => class::InvalidArgument::new_err,
        };
        raise(failure.to_string())
    }
}
