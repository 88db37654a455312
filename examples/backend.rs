//! The examples' one option.

use stowmem::{Backend, cuda::Cuda, host::Host};

/// The host, or with `--cuda` the first GPU.
pub fn from_arguments() -> Result<Box<dyn Backend + Send + Sync>, Box<dyn std::error::Error>> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok(Box::new(Host::new())),
        [flag] if flag == "--cuda" => Ok(Box::new(Cuda::open(0)?)),
        _ => Err("the only option is --cuda".into()),
    }
}
