//! The Vulkan backend of stowmem.
//!
//! It builds with no SDK, and loads Vulkan (1.2 or later) when a device is opened. It can
//! also [join](VulkanBuilder::join) a device that you made. Any thread may call it.
//!
//! Vulkan names memory by a handle and an offset, so this backend's addresses are numbers
//! of its own. [`Vulkan::locate`] turns one into handles.
//!
//! ```
//! use stowmem_core::Backend;
//! use stowmem_vulkan::Vulkan;
//!
//! match Vulkan::open(0) {
//!     Ok(vulkan) => println!("{}: {:?} bytes", vulkan.name(), vulkan.capacity()),
//!     Err(why) => println!("no Vulkan: {why}"),
//! }
//! ```

mod addresses;
mod allocation;
mod backend;
mod context;
mod copies;
mod memory;
mod memory_types;
mod open;
mod pages;
mod resources;
mod stream;
mod streams;
mod timeline;

pub use addresses::Place;
/// The bindings that the handles are of.
pub use ash;
pub use backend::Vulkan;
pub use context::Handles;
pub use memory_types::Use;
pub use open::VulkanBuilder;
pub use resources::Needs;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The user's code runs under a lock only where its panic leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
