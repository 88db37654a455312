//! The bounds past which a file is refused. Each is far above real files.

/// Operations in a trace, and rows or events in a file.
pub const EVENTS: usize = 100_000_000;
/// The ids of a longer planning problem don't become tags, which would double a plan's cost.
pub const TAGGED_PROBLEM_ROWS: usize = 100_000;
/// Lines in a planning problem.
pub const PROBLEM_LINES: u64 = 20_000_000;
/// Gaps in all the rows of a planning problem.
pub const GAPS: usize = 1_000_000;
/// Streams in a trace.
pub const STREAMS: usize = 1 << 16;
/// Devices that are read from one file.
pub const DEVICES: usize = 256;
/// Private pools on a device.
pub const POOLS: u16 = u16::MAX;
/// Threads in a profiler trace.
pub const THREADS: usize = 1 << 20;
/// Bytes in one row of a log, with the blank lines before it.
pub const ROW_BYTES: usize = 1 << 20;
/// Columns in a log.
pub const COLUMNS: usize = 1024;
/// Lines above a log's header.
pub const TITLE_LINES: usize = 100;
/// Bytes in a file, once decompressed.
pub const FILE_BYTES: u64 = 16 << 30;
/// Decompressed bytes per compressed byte, once past the format's allowance.
pub const EXPANSION: u64 = 1000;
/// Bytes that text may expand to at any ratio.
pub const TEXT_ALLOWANCE: u64 = 1 << 30;
/// Bytes that a pickle may expand to at any ratio.
pub const PICKLE_ALLOWANCE: u64 = 32 << 20;
/// The window of a zstd frame: what `zstd -d` itself accepts.
pub const ZSTD_WINDOW_BYTES: u64 = 128 << 20;
/// Memory for a snapshot's objects.
pub const OBJECT_BYTES: u64 = 4 << 30;
/// Bytes in one string, or in one event of a JSON file.
pub const STRING_BYTES: u64 = 16 << 20;
/// Bytes in a zip archive or a page, which are read into memory.
pub const WRAPPER_BYTES: u64 = 1 << 30;
/// A pickle's containers that are open at once.
pub const PICKLE_NESTING: usize = 256;
/// A pickle's values that are not yet in a container.
pub const PICKLE_STACK: usize = 16 << 20;
/// How many times over a snapshot's shared objects may be read.
pub const PICKLE_SHARING: u64 = 64;

// Past these, names and stacks are cut short, and the file is still read.

/// Bytes in a snapshot's tag, an annotation, or the name of a profiler's call.
pub const NAME_BYTES: usize = 512;
/// Different names among a profiler's calls.
pub const SPAN_NAMES: usize = 100_000;
/// A thread's calls that are open at once.
pub const SPAN_DEPTH: usize = 1024;
/// Frames in all of a device's different stacks, in a profiler trace.
pub const SPAN_FRAMES: usize = 8 << 20;
