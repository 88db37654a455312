//! stowmem from C.

mod plugin;
