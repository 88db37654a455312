//! Buffers that leave the device when it is short, and come back when they are pinned.

mod buffer;
mod moves;
mod pin;
mod tiers;
