//! The insides of the `stowmem` command, for its benchmarks and fuzz targets.
//! Nothing here is a stable interface.

#![doc(hidden)]

pub mod trace;
