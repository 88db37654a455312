//! What every layer needs of the machine: locks, threads, and care with the user's code.

mod address_map;
mod pending;
mod sync;
mod user_code;
mod wakers;
mod workers;

pub(crate) use workers::*;
pub(crate) use {address_map::*, pending::StallClock, sync::*, user_code::*, wakers::*};
pub use {pending::Pending, sync::StdLock};

pub(crate) type AnyBackend = std::sync::Arc<dyn crate::Backend + Send + Sync>;

/// Implements `Debug` as one formatted line.
macro_rules! debug_as {
    ($type:ty, |$it:ident| $($format:tt)*) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $it = self;
                write!(f, $($format)*)
            }
        }
    };
}
