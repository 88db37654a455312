//! Errors. Building one allocates nothing, and none leaves an allocator changed for its caller.

use crate::{Mark, Name};
use core::fmt;

/// Why a call failed.
///
/// The variants that a backend or a [`Progress`](crate::Progress) gives will gain no fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they hold")]
pub enum Error {
    /// A request for no bytes.
    ZeroSize,
    /// The size, once rounded or added to an address, passes 2⁶⁴.
    SizeOverflow { requested_bytes: u64 },
    /// An alignment that is not a power of two, or is more than the backend can give.
    BadAlignment { align: u64 },
    /// A name longer than [`Name::MAX_LEN`].
    NameTooLong { len: usize },
    /// Another argument or setting that makes no sense; the text says which.
    InvalidArgument(&'static str),
    /// The request is larger than the whole device: freeing won't help.
    NeverFits {
        requested_bytes: u64,
        capacity_bytes: u64,
    },
    /// The named budget refused. Free something under it, or raise its limit.
    #[non_exhaustive]
    OverLimit {
        budget: Name,
        requested_bytes: u64,
        used_bytes: u64,
        limit_bytes: u64,
        /// Of the bytes in use, those that the pool holds idle. They were too few,
        /// or too scattered, to serve the request.
        idle_bytes: u64,
    },
    /// The device has too few bytes left.
    DeviceFull {
        requested_bytes: u64,
        free_bytes: u64,
    },
    /// Enough bytes are free, but not in one usable piece.
    Fragmented {
        requested_bytes: u64,
        free_bytes: u64,
        largest_free_bytes: u64,
    },
    /// The backend may make no more of `what`, however many bytes are left.
    OutOfHandles { what: &'static str },
    /// Evicting would make room under `budget`, but what would have to go is pinned.
    #[non_exhaustive]
    AllPinned {
        budget: Name,
        requested_bytes: u64,
        pinned_bytes: u64,
    },
    /// A buffer can't be spilled, for want of `what`: host memory or disk space.
    #[non_exhaustive]
    SpillFull {
        what: &'static str,
        requested_bytes: u64,
    },
    /// The buffer has a pin that forbids the call.
    Pinned,
    /// A block can't grow in place: it and the vacant addresses after it make `room_bytes`.
    #[non_exhaustive]
    NoRoomToGrow {
        requested_bytes: u64,
        room_bytes: u64,
    },
    /// There is no room to keep track of another of `what`.
    BookkeepingFull { what: &'static str },
    /// Only memory that queued work still uses could serve the request. Wait
    /// for `mark`, and ask again.
    WouldBlock { mark: Mark },
    /// A wait for memory passed its timeout, and was cancelled.
    TimedOut,
    /// The block was given back already, or the stream destroyed.
    StaleHandle,
    /// The block, buffer, stream or event belongs to another allocator or device.
    ForeignHandle,
    /// No live block starts at this address.
    UnknownAddress { address: u64 },
    /// A range that is reversed, or reaches past the `len` bytes that there are.
    OutOfBounds { start: u64, end: u64, len: u64 },
    /// These offsets of a sparse buffer have no backing.
    NotBacked { start: u64, end: u64 },
    /// The two sides of a copy differ in length.
    LengthMismatch { to_bytes: u64, from_bytes: u64 },
    /// The call can't be made on a stream, or for a whole device, during a capture.
    Capturing,
    /// Host code that a stream ran panicked. The stream went on with its later work.
    TaskPanicked,
    /// A graph uses this memory, and its launch was not given it.
    #[non_exhaustive]
    NotGiven {
        address: u64,
        len: u64,
        written: bool,
    },
    /// The backend lacks the named capability.
    Unsupported(&'static str),
    /// The backend failed, for a reason other than being full.
    Backend(BackendError),
}

impl Error {
    /// Whether the same request might succeed once memory has been freed, or queued work
    /// has ended. Ask this to decide on a retry, and [`Error::is_out_of_memory`] to report.
    pub const fn is_shortage(&self) -> bool {
        match *self {
            Self::OverLimit {
                requested_bytes,
                limit_bytes,
                ..
            } => requested_bytes <= limit_bytes,
            Self::DeviceFull { .. } | Self::Fragmented { .. } | Self::WouldBlock { .. } => true,
            Self::AllPinned { .. } | Self::SpillFull { .. } | Self::OutOfHandles { .. } => true,
            _ => false,
        }
    }

    /// Whether the device's context is ruined, so that every later call will fail.
    pub const fn is_ruin(&self) -> bool {
        matches!(
            self,
            Self::Backend(BackendError {
                kind: BackendErrorKind::Ruined,
                ..
            })
        )
    }

    /// Whether the request was sound, and failed for want of memory.
    pub const fn is_out_of_memory(&self) -> bool {
        matches!(
            self,
            Self::NeverFits { .. }
                | Self::OverLimit { .. }
                | Self::DeviceFull { .. }
                | Self::Fragmented { .. }
                | Self::OutOfHandles { .. }
                | Self::AllPinned { .. }
                | Self::SpillFull { .. }
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ZeroSize => f.write_str("the request is for zero bytes"),
            Self::SizeOverflow { requested_bytes } => {
                write!(
                    f,
                    "{requested_bytes} bytes overflow the 64-bit address space"
                )
            }
            Self::BadAlignment { align } if align.is_power_of_two() => {
                write!(f, "alignment {align} is more than the backend can give")
            }
            Self::BadAlignment { align } => write!(f, "alignment {align} is not a power of two"),
            Self::NameTooLong { len } => {
                write!(
                    f,
                    "a name of {len} bytes is longer than the {} allowed",
                    Name::MAX_LEN
                )
            }
            Self::InvalidArgument(why) => f.write_str(why),
            Self::NeverFits {
                requested_bytes,
                capacity_bytes,
            } => {
                write!(
                    f,
                    "never fits: {requested_bytes} bytes requested of a capacity of {capacity_bytes}"
                )
            }
            Self::OverLimit {
                budget,
                requested_bytes,
                used_bytes,
                limit_bytes,
                idle_bytes,
            } => {
                write!(
                    f,
                    "over the limit of budget {budget:?}: {requested_bytes} bytes requested with {used_bytes} of {limit_bytes} in use"
                )?;
                match idle_bytes {
                    0 => Ok(()),
                    _ => write!(f, ", {idle_bytes} of them idle"),
                }
            }
            Self::DeviceFull {
                requested_bytes,
                free_bytes,
            } => {
                write!(
                    f,
                    "device full: {requested_bytes} bytes requested with {free_bytes} free"
                )
            }
            Self::Fragmented {
                requested_bytes,
                free_bytes,
                largest_free_bytes,
            } => write!(
                f,
                "fragmented: {requested_bytes} bytes requested with {free_bytes} free, but at most {largest_free_bytes} in one piece"
            ),
            Self::AllPinned {
                budget,
                requested_bytes,
                pinned_bytes,
            } => write!(
                f,
                "all pinned: {requested_bytes} bytes requested of {budget:?}, where pins keep {pinned_bytes} from being evicted"
            ),
            Self::SpillFull {
                what,
                requested_bytes,
            } => write!(
                f,
                "out of {what} for spilling: {requested_bytes} bytes requested"
            ),
            Self::OutOfHandles { what } => {
                write!(f, "the limit on the number of {what} is reached")
            }
            Self::Pinned => f.write_str("the buffer is pinned"),
            Self::NoRoomToGrow {
                requested_bytes,
                room_bytes,
            } => write!(
                f,
                "no room to grow in place: {requested_bytes} bytes requested where {room_bytes} fit"
            ),
            Self::BookkeepingFull { what } => {
                write!(f, "bookkeeping full: no room for more {what}")
            }
            Self::WouldBlock { .. } => {
                f.write_str("would block: queued work still uses the memory")
            }
            Self::TimedOut => f.write_str("timed out while waiting"),
            Self::StaleHandle => f.write_str("stale handle: what it named is gone"),
            Self::ForeignHandle => {
                f.write_str("foreign handle: it belongs to another allocator or device")
            }
            Self::UnknownAddress { address } => write!(
                f,
                "no live block starts at {address:#x}: it was never allocated here, or is already free"
            ),
            Self::OutOfBounds { start, end, len } => {
                write!(f, "the range {start}..{end} is not within {len} bytes")
            }
            Self::NotBacked { start, end } => write!(f, "the range {start}..{end} is not backed"),
            Self::LengthMismatch {
                to_bytes,
                from_bytes,
            } => write!(
                f,
                "the lengths differ: the source has {from_bytes} bytes, and the destination {to_bytes}"
            ),
            Self::Capturing => {
                f.write_str("the call is not allowed while a stream is being captured into a graph")
            }
            Self::TaskPanicked => f.write_str("a task that was queued on a stream panicked"),
            Self::NotGiven {
                address,
                len,
                written,
            } => write!(
                f,
                "the graph {} {len} bytes at {address:#x}, which its launch was not given for that; a buffer may have been dropped or moved since the capture",
                if written { "writes" } else { "reads" }
            ),
            Self::Unsupported(what) => write!(f, "the backend does not support {what}"),
            Self::Backend(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for Error {}

/// How bad a [`BackendError`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendErrorKind {
    /// This call failed; others may work.
    Failed,
    /// There is no driver, or no such device.
    Unavailable,
    /// The device's context is ruined, and every later call will fail.
    Ruined,
}

/// A failed call into a driver or the operating system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendError {
    /// How bad it is.
    pub kind: BackendErrorKind,
    /// The call that failed, such as `cuMemMap`.
    pub call: &'static str,
    /// The driver's own code, or `errno`; 0 if there is none.
    pub code: i32,
    /// The cause in words.
    pub cause: &'static str,
}

impl BackendError {
    /// Describes a failed call.
    pub const fn new(
        kind: BackendErrorKind,
        call: &'static str,
        code: i32,
        cause: &'static str,
    ) -> Self {
        Self {
            kind,
            call,
            code,
            cause,
        }
    }
}

impl fmt::Display for BackendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed: {}", self.call, self.cause)?;
        if self.code != 0 {
            write!(f, " (code {})", self.code)?;
        }
        if self.kind == BackendErrorKind::Ruined {
            f.write_str("; the device's context is ruined for good")?;
        }
        Ok(())
    }
}

impl core::error::Error for BackendError {}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        Self::Backend(error)
    }
}

/// A failed call's error, with the value that it was to consume.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rejected<T, E = Error> {
    /// The value, unchanged.
    pub value: T,
    /// Why the call failed.
    pub error: E,
}

impl<T, E> Rejected<T, E> {
    /// Hands `value` back with `error`.
    pub const fn new(value: T, error: E) -> Self {
        Self { value, error }
    }
}

/// Drops the value, so that `?` works.
impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

impl<T, E: fmt::Display> fmt::Display for Rejected<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T: fmt::Debug, E: core::error::Error> core::error::Error for Rejected<T, E> {}

/// A broken invariant, found by a `check` method. It is always a bug in stowmem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corruption(&'static str);

impl Corruption {
    /// Fails with `rule` unless it `holds`.
    pub(crate) fn unless(holds: bool, rule: &'static str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self(rule)) }
    }
}

impl fmt::Display for Corruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "broken invariant: {}", self.0)
    }
}

impl core::error::Error for Corruption {}

#[cfg(test)]
mod tests;
