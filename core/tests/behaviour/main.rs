//! What the core promises its callers, a module for each topic.
#![cfg(feature = "alloc")]

mod accounts;
mod bare;
mod bookkeeping;
mod buddy;
mod budgets;
mod chunks;
mod classes;
mod composition;
mod every_placement;
mod fitting;
mod heap_shapes;
mod lending;
mod locked;
mod own_regions;
mod paged;
mod paging;
mod placements;
mod planning;
mod reshaping;
mod rig;
mod segments;
mod stack;
mod unwinding;
mod values;
mod waiting;
