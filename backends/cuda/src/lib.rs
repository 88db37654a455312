//! The CUDA backend of stowmem.
//!
//! It builds with no CUDA toolkit, and loads the driver (12.0 or later) when a
//! device is opened. It works in the device's primary context, the one that the
//! CUDA runtime and cudarc use. Any thread may call it, and finds its own current
//! context and capture mode as they were.
//!
//! With the `cudarc` feature it calls the driver library that cudarc loads, and
//! `Cuda::from_cudarc` opens the device of a `CudaContext`.
//!
//! ```
//! use stowmem_core::Backend;
//! use stowmem_cuda::Cuda;
//!
//! match Cuda::open(0) {
//!     Ok(cuda) => println!("{}: {:?} bytes", cuda.name(), cuda.capacity()),
//!     Err(why) => println!("no GPU: {why}"),
//! }
//! ```

mod context;
mod copies;
mod device;
mod driver;
mod leftovers;
mod memory;
mod pages;
mod peers;
mod pinned;
mod streams;

pub use device::{Cuda, CudaBuilder, Source};
