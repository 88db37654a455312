//! Every number that steers the heap, each with its reason.
//!
//! The constants were tuned on the reference traces: see docs/performance.md.

use super::node::Zone;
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
    /// With `None` it is one of the two constants for that. Setting it also asks for frugal chunks.
    pub slack_percent: Option<u32>,
    /// Whether to grow past the slack rather than make one timeline wait for another.
    pub wait_only_when_full: bool,
}

impl Policy {
    pub const DEFAULT: Self = Self {
        own_regions: false,
        small_below: MIB / 2,
        segment_bytes: 2 * MIB,
        slack_percent: None,
        wait_only_when_full: true,
    };

    /// The slack while the peak is rising: a move then is paid for once, as growth is.
    pub const SLACK_PERCENT: u32 = 8;
    /// The slack once memory has been moved at the present peak. One move costs as much as
    /// thousands of warm allocations, so one that recurs is worse than holding the memory.
    pub const SETTLED_SLACK_PERCENT: u32 = 100;

    /// Each zone keeps a page or segment partly empty, so a heap has them only if it could hold this many.
    pub const FEWEST_PIECES_FOR_ZONES: u64 = 8;

    /// How many nodes of each group of free lists a brief search starts from: of those large
    /// enough alone, and of the largest of the rest. They bound its time.
    pub const LARGE_SEEDS: usize = 8;
    pub const SMALL_SEEDS: usize = 24;
    /// The same for a search for an idle chunk, from each end of the lists, while the heap could grow instead.
    pub const IDLE_SEEDS: usize = 32;
    /// A search of more holes than this takes longer than an eviction, so a caller who can evict may
    /// skip it, unless this share of the heap is idle, as a divisor.
    pub const MOST_HOLES_WORTH_SEARCHING: usize = 256;
    pub const IDLE_SHARE_WORTH_SEARCHING: u64 = 8;
    /// After such a search has failed, it may skip one for each so many holes, whatever is idle.
    pub const HOLES_PER_HASTY_CALL: usize = 32;
    /// It still looks for idle chunks in this many holes of each size: those that were made last.
    pub const NEWEST_SEEDS: usize = 4;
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
    /// The least that is reserved at a time once the backend has refused, since the rest of the program needs addresses too.
    pub const MODEST_RESERVATION: u64 = 64 * MIB;

    /// A shared segment is this share of the heap, as a divisor, so that their count stays small.
    pub const SEGMENTS_PER_HEAP: u64 = 64;

    /// How many lanes of addresses timelines grow in: a power of two.
    pub const LANES: u64 = 16;
    /// How many gaps are looked at to find the end of a lane. It bounds the time.
    pub const LANE_SEEDS: usize = 64;

    /// What a new chunk is made up to, by running on past its block. Each chunk costs the same
    /// driver calls, and half of the last one goes unused, so it is a small share of the heap.
    pub fn run_on(held_bytes: u64, zone: Zone) -> u64 {
        match zone {
            Zone::Small => held_bytes / 1024,
            _ => (held_bytes / 160).max((held_bytes / 16).min(8 * MIB)),
        }
    }

    /// The largest new chunk. One live byte keeps all of it, which matters more and more
    /// as the device fills: so from an 80th of the ceiling it falls with the cube of the room.
    pub fn largest_chunk(live_peak_bytes: u64, ceiling_bytes: u64) -> u64 {
        let room_in_1024ths =
            ceiling_bytes.saturating_sub(live_peak_bytes) / (ceiling_bytes / 1024).max(1);
        let share = u128::from(room_in_1024ths.min(1024).pow(3));
        let falling = ((u128::from(ceiling_bytes / 80) * share) >> 30) as u64;
        let floor = (ceiling_bytes / 1024).max((ceiling_bytes / 512).min(16 * MIB));
        falling.max(floor).min(GIB)
    }

    /// The largest new chunk where memory counts for more than driver calls: a full heap has
    /// about a thousand. A young heap is guessed to grow sixteenfold, if the device lets it.
    pub fn frugal_chunk(heap_bytes: u64, ceiling_bytes: u64) -> u64 {
        let bytes = ceiling_bytes.min(heap_bytes.saturating_mul(16)) / 1024;
        1 << bytes.clamp(1, 64 * MIB).ilog2()
    }

    /// The share of the ceiling, as a divisor, that holes may strand before chunks shrink.
    pub const STRANDED_SHARE: u64 = 64;
    /// How many holes are counted towards that. It bounds the time.
    pub const CRUMB_SEEDS: usize = 512;
    /// A block larger than this has a fixed number of chunks, which bounds the time that one request takes.
    pub const VAST_BLOCK: u64 = 128 * GIB;
    pub const CHUNKS_PER_VAST_BLOCK: u64 = 128;
    /// How many chunks a trim picks from the smallest holes. Each takes a search, so it
    /// takes the rest in order of address.
    pub const PICKED_PER_TRIM: usize = 64;
    /// How many chunks are mapped side by side in one call.
    pub const CHUNKS_PER_ROW: usize = 32;

    /// Memory is tight once the room above the live peak is under this share of the ceiling, as a
    /// divisor: stranded memory could then fail a request.
    pub const TIGHT_SHARE: u64 = 25;
    /// How many chunks a heap could come to while memory is tight. The bound keeps their table quick.
    pub const MOST_PER_HEAP: u64 = 16384;
}
