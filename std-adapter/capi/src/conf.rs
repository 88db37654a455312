//! `STOWMEM_CONF`: the settings of the devices behind `stowmem_malloc`.

use crate::args::give_handle;
use crate::device::{
    STOWMEM_BACKEND_CUDA, STOWMEM_BACKEND_CUDA_ASYNC, STOWMEM_BACKEND_CUDA_PLAIN,
    STOWMEM_BACKEND_HOST, STOWMEM_BACKEND_VULKAN, STOWMEM_DEVICE_NO_SLACK, STOWMEM_DEVICE_POISON,
    STOWMEM_DEVICE_TRUST_STREAMS, STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL,
    STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY, stowmem_device, stowmem_device_options,
};
use crate::status::{Failure, guard, stowmem_status};
use std::env::{self, VarError};
use std::ffi::{CStr, CString, c_int};

const VARIABLE: &str = "STOWMEM_CONF";

#[derive(Default)]
pub(crate) struct Conf {
    options: stowmem_device_options,
    peers: Vec<c_int>,
    spill_to_dir: Option<CString>,
}

fn refusal(why: String) -> Failure {
    Failure::invalid(format!("{VARIABLE}: {why}"))
}

fn size_of_text(value: &str) -> Result<u64, &'static str> {
    // `20G` has two readings, and `0.8` is meant as a share of the device.
    let bytes = match value.ends_with(['B', 'b']) {
        true => parse_size::parse_size(value).ok(),
        false => value.parse().ok(),
    };
    (bytes.filter(|&bytes| bytes > 0)).ok_or("a size above 0, such as 20GiB")
}

/// Opens device 0 as if `text` were the variable's value. It is for the fuzz model, which builds
/// this source as a Rust library: the C library doesn't export it.
pub fn open_with_conf(text: &str, out: &mut *mut stowmem_device) -> stowmem_status {
    // SAFETY: a reference is valid.
    guard(|| unsafe { give_handle(out, || Conf::parse(text).map_err(refusal)?.open(0)) })
}

impl Conf {
    pub fn from_environment() -> Result<Self, Failure> {
        match env::var(VARIABLE) {
            Ok(text) => Self::parse(&text).map_err(refusal),
            Err(VarError::NotPresent) => Ok(Self::default()),
            Err(VarError::NotUnicode(_)) => Err(refusal("it is not UTF-8".into())),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (mut conf, mut seen) = (Self::default(), Vec::new());
        for setting in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let (key, value) = (setting.split_once('='))
                .map(|(key, value)| (key.trim(), value.trim()))
                .ok_or_else(|| format!("{setting:?} is not of the form key=value"))?;
            if seen.contains(&key) {
                return Err(format!("{key} is set twice"));
            }
            seen.push(key);
            (conf.set(key, value))
                .map_err(|expected| format!("in {setting:?}, expected {expected}"))?;
        }
        Ok(conf)
    }

    pub fn from_pairs(pairs: &[(String, String)]) -> Result<Self, Failure> {
        let mut conf = Self::default();
        for (key, value) in pairs {
            conf.set(key, value).map_err(|expected| {
                Failure::invalid(format!("in the setting {key}={value}, expected {expected}"))
            })?;
        }
        Ok(conf)
    }

    /// The error is what was expected.
    fn set(&mut self, key: &str, value: &str) -> Result<(), &'static str> {
        let options = &mut self.options;
        let switched = |flag: u32| {
            let is_on: bool = value.parse().or(Err("true or false"))?;
            Ok::<_, &str>(if is_on { flag } else { 0 })
        };
        match key {
            "backend" => {
                options.backend = match value {
                    "cuda" => STOWMEM_BACKEND_CUDA,
                    "cuda-plain" => STOWMEM_BACKEND_CUDA_PLAIN,
                    "cuda-async" => STOWMEM_BACKEND_CUDA_ASYNC,
                    "host" => STOWMEM_BACKEND_HOST,
                    "vulkan" => STOWMEM_BACKEND_VULKAN,
                    _ => return Err("cuda, cuda-plain, cuda-async, vulkan or host"),
                }
            }
            "limit" => options.limit_bytes = size_of_text(value)?,
            "headroom" => options.headroom_bytes = size_of_text(value)?,
            "spill_to_host" => options.spill_to_host_bytes = size_of_text(value)?,
            "spill_file_limit" => options.spill_file_limit_bytes = size_of_text(value)?,
            "spill_to_dir" => {
                let dir = CString::new(value).ok().filter(|dir| !dir.is_empty());
                self.spill_to_dir = Some(dir.ok_or("a folder")?);
            }
            "slack" => {
                let percent = value.strip_suffix('%').unwrap_or(value).parse();
                options.slack_percent = percent.or(Err("a whole percentage, such as 5"))?;
                if options.slack_percent == 0 {
                    options.flags |= STOWMEM_DEVICE_NO_SLACK;
                }
            }
            "wait_only_when_full" => {
                options.flags |= match switched(STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL)? {
                    0 => STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY,
                    flag => flag,
                }
            }
            "streams" => {
                options.flags |= match value {
                    "careful" => 0,
                    "trusted" => STOWMEM_DEVICE_TRUST_STREAMS,
                    _ => return Err("careful or trusted"),
                }
            }
            "poison" => options.flags |= switched(STOWMEM_DEVICE_POISON)?,
            "peers" => {
                for peer in value.split('+') {
                    let peer = (peer.trim().parse().ok()).filter(|peer| (0..64).contains(peer));
                    self.peers
                        .push(peer.ok_or("devices from 0 to 63, such as 0+1")?);
                }
            }
            _ => {
                return Err(
                    "backend, limit, headroom, streams, slack, wait_only_when_full, poison, peers, \
                     spill_to_host, spill_to_dir or spill_file_limit as the key",
                );
            }
        }
        Ok(())
    }

    pub fn open(mut self, ordinal: c_int) -> Result<stowmem_device, Failure> {
        self.options.ordinal = ordinal;
        self.options.spill_to_dir =
            (self.spill_to_dir.as_deref()).map_or(std::ptr::null(), CStr::as_ptr);
        // SAFETY: that string outlives the call, and the other pointers are null.
        let device = unsafe { self.options.open() }?;
        (self.peers.iter()).try_for_each(|&peer| device.add_peer(peer))?;
        Ok(device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_is_read_whatever_the_spacing() {
        let text = " backend=host, limit = 1.5 GiB,slack=0%,wait_only_when_full=true,peers=0+3,";
        assert_eq!(
            Conf::parse("poison=true").unwrap().options.flags,
            STOWMEM_DEVICE_POISON
        );
        let Conf { options, .. } =
            Conf::parse("streams=trusted,wait_only_when_full=false,headroom=1GiB").unwrap();
        assert_eq!(
            (options.flags, options.headroom_bytes),
            (
                STOWMEM_DEVICE_TRUST_STREAMS | STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY,
                1 << 30
            )
        );
        let Conf { options, peers, .. } = Conf::parse(text).unwrap();
        assert_eq!(options.backend, STOWMEM_BACKEND_HOST);
        assert_eq!((options.limit_bytes, peers), (3 << 29, vec![0, 3]));
        assert_eq!(
            options.flags,
            STOWMEM_DEVICE_NO_SLACK | STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL
        );
    }

    #[test]
    fn a_bad_setting_is_named_with_what_was_expected() {
        for (text, expected) in [
            ("limit", "\"limit\" is not of the form key=value"),
            ("limit=lots", "in \"limit=lots\", expected a size"),
            ("limit=0", "above 0"),
            ("limit=0.8", "expected a size"),
            ("limit=20G", "such as 20GiB"),
            ("limit=-1", "above 0"),
            ("limit=99EiB", "expected a size"),
            ("limit=1,5GiB", "\"5GiB\" is not of the form"),
            ("limit=1GiB,limit=2GiB", "limit is set twice"),
            ("spill_to_host=8G", "such as 20GiB"),
            ("spill_to_dir=", "expected a folder"),
            ("streams=yes", "careful or trusted"),
            ("slack=1.5", "whole percentage"),
            ("peers=64", "from 0 to 63"),
            ("backend=tpu", "cuda-plain"),
            ("wait_only_when_full=1", "true or false"),
            ("limt=1GiB", "in \"limt=1GiB\", expected backend, limit"),
        ] {
            let why = Conf::parse(text).err().expect(text);
            assert!(why.contains(expected), "{text}: {why}");
        }
    }
}
