//! The insides of the `stowmem` command, for its benchmarks and fuzz targets.
//! Nothing here is a stable interface.

#![doc(hidden)]

pub mod command;
mod compare;
mod progress;
pub mod replay;
mod report;
mod text;
pub mod trace;
mod verdict;
