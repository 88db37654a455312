//! stowmem under other crates' types.

mod collections;
mod with_cudarc;
