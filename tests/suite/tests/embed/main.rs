//! stowmem under other crates' types.

mod collections;
mod own_backend;
mod with_cudarc;
