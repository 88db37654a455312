//! What is queued on buffers: copies, and host code.

mod copy;
mod task;
