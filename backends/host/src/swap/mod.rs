//! Files that hold what doesn't fit in memory.

mod bytes;
mod disk;
mod error;
mod file;
mod space;
mod weights;

pub use bytes::FileBytes;
pub use disk::{Checksum, IoCall};
pub use error::{SwapError, SwapErrorKind};
pub use file::{SwapBuffer, SwapFile};
pub use space::{Extent, SwapSpace};
pub use weights::WeightFile;
