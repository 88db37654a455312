//! The bounds past which a file is refused. Each is far above real files.

/// Operations in a trace, and rows in a log.
pub const EVENTS: usize = 100_000_000;
/// Streams in a trace.
pub const STREAMS: usize = 1 << 16;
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
/// Bytes that a log may expand to at any ratio.
pub const LOG_ALLOWANCE: u64 = 1 << 30;
/// Bytes that a pickle may expand to at any ratio.
pub const PICKLE_ALLOWANCE: u64 = 32 << 20;
/// The window of a zstd frame: what `zstd -d` itself accepts.
pub const ZSTD_WINDOW_BYTES: u64 = 128 << 20;
/// Memory for a pickle's objects.
pub const PICKLE_MEMORY_BYTES: u64 = 4 << 30;
/// Bytes in one string of a pickle.
pub const PICKLE_STRING_BYTES: u64 = 16 << 20;
/// A pickle's containers that are open at once.
pub const PICKLE_NESTING: usize = 256;
/// A pickle's values that are not yet in a container.
pub const PICKLE_STACK: usize = 16 << 20;
/// How many times over a snapshot's shared objects may be read.
pub const PICKLE_SHARING: u64 = 64;
