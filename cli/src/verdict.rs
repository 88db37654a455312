//! Why a recorded allocation failed: too many bytes, or only fragmentation.

use crate::text::bytes;
use serde_json::{Value, json};
use stowmem_trace::{Incident, Trace};

/// What a failure came down to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    DidNotFit,
    Fragmented,
    Unknown,
}

/// A recorded failure, explained.
pub struct Verdict {
    pub failure: Incident,
    /// What the program could have held: from the file, or else from the user.
    pub capacity: Option<u64>,
    /// What stowmem's heap makes of the same run up to the failed request.
    pub retrial: Option<Retrial>,
    cause: Cause,
    place: String,
    peak_live: u64,
}

/// A replay that ends with the request that failed.
#[derive(Clone, Copy)]
pub struct Retrial {
    /// Whether it completes in the capacity, if that is known.
    pub fits: Option<bool>,
    /// The smallest device on which it completes.
    pub needs: Option<u64>,
}

impl Verdict {
    /// The most failures that are explained one by one.
    const SHOWN: usize = 10;

    /// Explains a trace's first failures.
    pub fn of_trace(trace: &Trace, capacity: Option<u64>) -> Vec<Self> {
        let explain = |&failure: &Incident| {
            let capacity = failure.capacity.or(capacity);
            let needed = failure.live.checked_add(failure.size);
            let cause = match (needed, capacity) {
                (None, _) => Cause::DidNotFit,
                (Some(needed), Some(capacity)) if needed > capacity => Cause::DidNotFit,
                (_, Some(_)) => Cause::Fragmented,
                (Some(needed), None) if needed <= trace.peak_live => Cause::Fragmented,
                (_, None) => Cause::Unknown,
            };
            let (place, peak_live) = (trace.place(failure.line), trace.peak_live);
            Self {
                failure,
                capacity,
                retrial: None,
                cause,
                place,
                peak_live,
            }
        };
        trace.failures().take(Self::SHOWN).map(explain).collect()
    }

    pub fn headline(&self) -> String {
        let cause = match self.cause {
            Cause::DidNotFit => "the bytes didn't fit",
            Cause::Fragmented => "memory was only fragmented",
            Cause::Unknown => "the file doesn't give the device's size",
        };
        format!("Out of memory at {}: {cause}.", self.place)
    }

    pub fn explanation(&self) -> String {
        let Incident { size, live, .. } = self.failure;
        let needed = live.saturating_add(size);
        let room = match (self.capacity, self.cause) {
            (Some(capacity), Cause::DidNotFit) => format!(
                ", {} more than the {} it could hold",
                bytes(needed.saturating_sub(capacity)),
                bytes(capacity)
            ),
            (Some(capacity), _) => format!(", of the {} it could hold", bytes(capacity)),
            (None, Cause::Fragmented) => {
                format!(
                    ", and at another time it had {} live",
                    bytes(self.peak_live)
                )
            }
            (None, _) => ". On a smaller device the bytes didn't fit, and on a larger one memory \
                was fragmented; give its size with --capacity"
                .to_owned(),
        };
        let mut text = format!(
            "The program asked for {} with {} live. That makes {}{room}.",
            bytes(size),
            bytes(live),
            bytes(needed)
        );
        if let Some(Retrial { fits, needs }) = self.retrial {
            text += match fits {
                Some(true) => " stowmem would have fitted it.",
                Some(false) => " stowmem would not have fitted it without spilling.",
                None => "",
            };
            if let Some(needs) = needs {
                text += &format!(" To get this far stowmem's heap needs {}.", bytes(needs));
            }
        }
        text
    }

    pub fn to_json(&self) -> Value {
        json!({
            "place": self.place,
            "ops_done": self.failure.at,
            "requested": self.failure.size,
            "live": self.failure.live,
            "capacity": self.capacity,
            "cause": match self.cause {
                Cause::DidNotFit => "did_not_fit",
                Cause::Fragmented => "fragmented",
                Cause::Unknown => "unknown",
            },
            "fits": self.retrial.and_then(|retrial| retrial.fits),
            "min_capacity": self.retrial.and_then(|retrial| retrial.needs),
            "headline": self.headline(),
            "explanation": self.explanation(),
        })
    }
}
