//! What errors say. Some can be built only inside this crate.

extern crate std;

use super::{BackendError, BackendErrorKind, Error, Rejected};
use crate::name;
use std::string::ToString;

#[test]
fn an_error_says_its_cause_and_whether_freeing_could_help() {
    let (requested_bytes, budget) = (30, name!("tenant"));
    let over = |limit_bytes, idle_bytes| Error::OverLimit {
        budget,
        requested_bytes,
        used_bytes: 20,
        idle_bytes,
        limit_bytes,
    };
    let pinned = Error::AllPinned {
        budget,
        requested_bytes,
        pinned_bytes: 20,
    };
    let no_disk = Error::SpillFull {
        what: "disk space",
        requested_bytes,
    };
    assert!(over(30, 0).to_string().ends_with("in use"));
    for (error, text, shortage) in [
        (
            over(30, 0),
            "\"tenant\": 30 bytes requested with 20 of 30 in use",
            true,
        ),
        (over(29, 5), "20 of 29 in use, 5 of them idle", false),
        (pinned, "30 bytes requested of \"tenant\"", true),
        (no_disk, "out of disk space", true),
        (
            Error::BadAlignment { align: 3 },
            "alignment 3 is not a power",
            false,
        ),
        (
            Error::BadAlignment { align: 4096 },
            "4096 is more than",
            false,
        ),
    ] {
        assert!(error.to_string().contains(text), "{error}");
        assert_eq!((error.is_shortage(), error.is_ruin()), (shortage, false));
        assert_eq!(Rejected::new((), error).to_string(), error.to_string());
    }
}

#[test]
fn a_backend_error_gives_its_code_and_says_if_the_context_is_ruined() {
    let error = |kind, code| Error::from(BackendError::new(kind, "map", code, "no luck"));
    let failed = error(BackendErrorKind::Failed, 0);
    assert_eq!(failed.to_string(), "map failed: no luck");
    let ruined = error(BackendErrorKind::Ruined, 700);
    assert_eq!(
        ruined.to_string(),
        "map failed: no luck (code 700); the device's context is ruined for good"
    );
    assert!(ruined.is_ruin() && !failed.is_ruin());
}
