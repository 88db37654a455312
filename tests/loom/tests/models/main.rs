//! loom models of the shipped code. `docs/loom.md` says how to run them.
#![cfg(loom)]

mod growing;
mod pools;
mod spilling;
mod streams;
mod waiting;
mod your_runtime;
