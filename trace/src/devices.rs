//! Which of a file's devices are read, and in what order.

use super::{ReadError, Trace, limits};
use std::cmp::Reverse;

/// Which of a file's devices to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Devices {
    /// One that ran out of memory, or else the busiest accelerator, or else the CPU.
    First,
    /// All of them, in that order.
    All,
    /// The accelerator with this number.
    Numbered(u32),
    /// The host's memory.
    Cpu,
}

/// A device that a file has something on.
pub(super) struct Candidate {
    /// `None` for the CPU.
    pub number: Option<u32>,
    pub failed: bool,
    pub entries: usize,
    pub held: u64,
}

impl Devices {
    /// Reads the chosen `candidates`, which are in the order of their numbers.
    pub(super) fn read(
        self,
        mut candidates: Vec<Candidate>,
        mut read: impl FnMut(Option<u32>) -> Result<Trace, ReadError>,
    ) -> Result<Vec<Trace>, ReadError> {
        let names = candidates.iter().take(64).map(|it| name(it.number));
        let names = names.collect::<Vec<_>>().join(", ");
        let mut read = |number: Option<u32>| {
            let mut trace = read(number)?;
            (trace.device, trace.on_cpu) = (number, number.is_none());
            Ok::<_, ReadError>(trace)
        };
        candidates.sort_by_key(|it| Reverse((it.failed, it.number.is_some(), it.entries, it.held)));
        let Some((first, others)) = candidates.split_first() else {
            return Err(ReadError::new("there are no allocations on any device"));
        };
        let number = match self {
            Self::First | Self::All => first.number,
            Self::Numbered(number) => Some(number),
            Self::Cpu => None,
        };
        if candidates.iter().all(|it| it.number != number) {
            let name = name(number);
            let cause = format!("there is nothing on device {name}; its devices are {names}");
            return Err(ReadError::new(cause));
        }
        let mut traces = vec![read(number)?];
        if self == Self::First && !others.is_empty() {
            let which = if first.failed {
                "which ran out of memory, out"
            } else {
                "the busiest"
            };
            let name = name(number);
            let note =
                format!("using device {name}, {which} of devices {names}; choose with --device");
            traces[0].notes.insert(0, note);
        } else if self == Self::All {
            if others.len() >= limits::DEVICES {
                return Err(ReadError::over_limit(limits::DEVICES, "devices"));
            }
            for other in others {
                match read(other.number) {
                    Ok(trace) => traces.push(trace),
                    Err(error) => (traces[0].notes)
                        .push(format!("left out device {}: {error}", name(other.number))),
                }
            }
        }
        Ok(traces)
    }

    /// Reads a file, described by `what`, that holds one device and doesn't name it.
    pub(super) fn read_the_only(
        self,
        what: &str,
        read: impl FnOnce() -> Result<Trace, ReadError>,
    ) -> Result<Vec<Trace>, ReadError> {
        match self {
            Self::First | Self::All | Self::Numbered(0) => Ok(vec![read()?]),
            _ => Err(ReadError::new(format!(
                "{what} holds one device: leave out --device, and open that device's own file"
            ))),
        }
    }
}

fn name(number: Option<u32>) -> String {
    number.map_or("cpu".to_owned(), |number| number.to_string())
}
