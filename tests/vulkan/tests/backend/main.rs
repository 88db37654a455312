//! The Vulkan backend on a real driver, under the validation layers.

mod contract;
mod handles;
mod limits;
mod pretend;
mod resources;
