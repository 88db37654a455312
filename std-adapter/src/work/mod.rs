//! What is queued on buffers: copies, and host code. Typed buffers are built on the copies.

mod array;
mod copy;
mod reallocate;
mod task;
mod transfer;

pub use array::Array;
