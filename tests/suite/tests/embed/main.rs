//! stowmem under other crates' types.

mod collections;
mod own_backend;
mod planned;
mod with_cudarc;
