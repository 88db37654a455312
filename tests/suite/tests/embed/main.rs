//! stowmem under other crates' types.

mod collections;
mod own_backend;
mod planned;
mod scarce_addresses;
mod with_cudarc;
