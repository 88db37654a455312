//! Every number that steers the heap, each with its reason.
//!
//! The constants were tuned on the reference traces: see docs/performance.md.

use crate::{GIB, MIB};

/// The settings that a heap's user can change.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// Whether every block has a region to itself.
    pub own_regions: bool,
    /// Blocks under this size are kept apart, since one of them would keep a large chunk from moving.
    pub small_below: u64,
    /// The size of the segments that smaller blocks share, on a backend with no pages.
    pub segment_bytes: u64,
    /// How far the memory held may pass the peak of live bytes before idle memory is moved.
    pub slack_percent: u32,
    /// Whether to grow past the slack rather than make one timeline wait for another.
    pub wait_only_when_full: bool,
}

impl Policy {
    pub const DEFAULT: Self = Self {
        own_regions: false,
        small_below: MIB / 2,
        segment_bytes: 2 * MIB,
        slack_percent: 8,
        wait_only_when_full: false,
    };

    /// How many nodes of each group of free lists a brief search starts from: of those large
    /// enough alone, and of the largest of the rest. They bound its time.
    pub const LARGE_SEEDS: usize = 8;
    pub const SMALL_SEEDS: usize = 24;
    /// How many idle regions of each timeline are looked at for a block that needs its own.
    pub const OWN_REGION_SEEDS: usize = 32;
    /// Such a region may be larger than the block by this share of it, as a divisor.
    pub const OWN_REGION_WASTE_SHARE: u64 = 4;
    /// How many nodes are made at a time, so that a growing heap seldom leaves the fast path for one.
    pub const NODES_PER_RESTOCK: usize = 16;

    /// Placement spreads over a few times the live bytes, and addresses cost no memory.
    pub const ADDRESS_SPREAD: u64 = 4;
    /// The largest device that a reservation is sized for. A larger heap reserves again.
    pub const LARGEST_PLANNED_HEAP: u64 = 256 * GIB;

    /// A shared segment is this share of the heap, as a divisor, so that their count stays small.
    pub const SEGMENTS_PER_HEAP: u64 = 64;

    /// About how many chunks a full heap has, and the largest that this rule makes.
    pub const CHUNKS_PER_HEAP: u64 = 1024;
    pub const LARGEST_USUAL_CHUNK: u64 = 64 * MIB;
    /// A block larger than this has a fixed number, which bounds the time that one request takes.
    pub const VAST_BLOCK: u64 = Self::CHUNKS_PER_HEAP * Self::LARGEST_USUAL_CHUNK;
    pub const CHUNKS_PER_VAST_BLOCK: u64 = 128;
    /// A huge block that is made of moved memory may have larger chunks, as long as it
    /// has this many, and the room above the live peak would hold this many.
    pub const FEWEST_PER_BLOCK: u64 = 8;
    pub const FEWEST_IN_ROOM: u64 = 128;
    /// How much a heap is guessed to have yet to grow, if the device would let it.
    pub const GROWTH_GUESS: u64 = 16;
    /// The share of the heap, as a divisor, that holes may strand before chunks shrink.
    pub const STRANDED_SHARE: u64 = 64;
    /// How many holes are looked at to judge that.
    pub const HOLES_SAMPLED: usize = 512;

    /// Memory is tight once the room above the live peak is under this share of the ceiling, as a
    /// divisor: stranded memory could then fail a request.
    pub const TIGHT_SHARE: u64 = 25;
    /// How many chunks a heap could come to while memory is tight. The bound keeps their table quick.
    pub const MOST_PER_HEAP: u64 = 16384;
}
