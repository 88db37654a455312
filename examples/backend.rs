//! The examples' one option.

use stowmem::{Device, DeviceBuilder, cuda::Cuda, host::Host};

/// Starts on a device on the host, or with `--cuda` on the first GPU.
pub fn from_arguments() -> Result<DeviceBuilder, Box<dyn std::error::Error>> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok(Device::builder(Host::new())),
        [flag] if flag == "--cuda" => Ok(Device::builder(Cuda::open(0)?)),
        _ => Err("the only option is --cuda".into()),
    }
}
