//! Why a recorded allocation failed: too many bytes, or only fragmentation.

use crate::{owners::Owner, text::bytes};
use serde_json::{Value, json};
use stowmem_trace::{Incident, Trace};

/// What a failure came down to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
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
    pub cause: Cause,
    /// The line of code, or the tag.
    pub requested_by: Option<String>,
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
        let explain = |&failure| Self::new(trace, failure, capacity);
        trace.failures().take(Self::SHOWN).map(explain).collect()
    }

    /// `capacity` is the user's word for what the file may not say.
    pub fn new(trace: &Trace, failure: Incident, capacity: Option<u64>) -> Self {
        let needed = failure.live.checked_add(failure.size);
        // Others may hold some of a device, so its size shows only what could not fit.
        let too_small = |&size: &u64| needed.is_none_or(|needed| needed > size);
        let capacity = (failure.capacity.or(capacity)).or(trace.device_bytes.filter(too_small));
        let had = trace.peak_live.max(failure.held.unwrap_or(0));
        let cause = match (needed, capacity) {
            (None, _) => Cause::DidNotFit,
            (Some(needed), Some(capacity)) if needed > capacity => Cause::DidNotFit,
            (_, Some(_)) => Cause::Fragmented,
            (Some(needed), None) if needed <= had => Cause::Fragmented,
            (_, None) => Cause::Unknown,
        };
        Self {
            failure,
            capacity,
            retrial: None,
            cause,
            requested_by: Owner::named(&trace.labels[failure.label]).map(|it| it.to_string()),
            place: trace.place(failure.line),
            peak_live: trace.peak_live,
        }
    }

    pub fn headline(&self) -> String {
        let cause = match self.cause {
            Cause::DidNotFit => "the bytes didn't fit",
            Cause::Fragmented => "memory was only fragmented",
            Cause::Unknown => "the file doesn't say how much room there was",
        };
        format!("Out of memory at {}: {cause}.", self.place)
    }

    /// The request and the live bytes, against the room that there was.
    pub fn figures(&self) -> String {
        let Incident { size, live, .. } = self.failure;
        let needed = live.saturating_add(size);
        let room = match (self.capacity, self.cause, self.failure.held) {
            (Some(capacity), Cause::DidNotFit, _) => format!(
                ", {} more than the {} it could hold",
                bytes(needed.saturating_sub(capacity)),
                bytes(capacity)
            ),
            (Some(capacity), ..) => format!(", of the {} it could hold", bytes(capacity)),
            (None, Cause::Fragmented, Some(held)) if held >= needed => {
                format!(", of the {} that it held", bytes(held))
            }
            (None, Cause::Fragmented, _) => {
                format!(
                    ", and at another time it had {} live",
                    bytes(self.peak_live)
                )
            }
            (None, ..) => ". If the device is smaller than that, the bytes didn't fit; if not, \
                memory was fragmented. Give its size with --capacity"
                .to_owned(),
        };
        format!(
            "The program asked for {} with {} live. That makes {}{room}.",
            bytes(size),
            bytes(live),
            bytes(needed)
        )
    }

    /// What came of the retrial; empty if there was none.
    pub fn with_stowmem(&self) -> String {
        let fits = self.retrial.and_then(|it| it.fits).zip(self.capacity);
        let fits = fits.map(|(fits, room)| match (fits, bytes(room)) {
            (true, room) => format!("stowmem would have fitted this request in {room}."),
            (false, room) => {
                format!("stowmem would not have fitted it in {room} without spilling.")
            }
        });
        let needs = self.retrial.and_then(|it| it.needs).map(|needs| {
            let needs = bytes(needs);
            format!(
                "To get this far stowmem's heap needs {needs}; the file can't say what comes after."
            )
        });
        let parts: Vec<_> = fits.into_iter().chain(needs).collect();
        parts.join(" ")
    }

    pub fn explanation(&self) -> String {
        let by = (self.requested_by.as_ref()).map(|by| format!("It was asked for by {by}."));
        let parts = [Some(self.figures()), by, Some(self.with_stowmem())];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        parts.join(" ").trim_end().to_owned()
    }

    pub fn to_json(&self) -> Value {
        json!({
            "place": self.place,
            "ops_done": self.failure.at,
            "requested": self.failure.size,
            "requested_by": self.requested_by,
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
