//! What the core promises its callers, a module for each topic.
#![cfg(feature = "alloc")]

mod bare;
mod bookkeeping;
mod buddy;
mod chunks;
mod classes;
mod fitting;
mod lending;
mod locked;
mod paged;
mod paging;
mod reshaping;
#[path = "../rig/mod.rs"]
mod rig;
mod segments;
mod stack;
mod values;
mod waiting;
