// Written by `stowmem plan`: do not edit.

/// The bytes needed in each bank.
pub const BANK_BYTES: [u64; 1] = [14336];
/// Each buffer's bank, offset, size and alignment.
pub static SLOTS: [Slot; 7] = [
    Slot::new(0, 0, 3072, 16),
    Slot::new(0, 6144, 4096, 16),
    Slot::new(0, 0, 6144, 16),
    Slot::new(0, 10240, 4096, 16),
    Slot::new(0, 0, 4096, 16),
    Slot::new(0, 4096, 1000, 16),
    Slot::new(0, 0, 40, 16),
];
/// Each buffer's id in the problem.
pub static IDS: [&str; 7] = [
    "input",
    "stem",
    "expand",
    "project",
    "residual",
    "pooled",
    "logits",
];
