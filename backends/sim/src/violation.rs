//! The rules that the simulator holds its caller to.

use alloc::vec::Vec;
use core::fmt;
use stowmem_core::{BackendError, BackendErrorKind, Error};

/// A kind of mistake by the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// A region, chunk, reservation, stream, event or graph that is not live.
    DeadHandle,
    /// A map, unmap, destroy or unreserve that breaks a rule of `Pages`.
    BadMapping,
    /// Memory was unmapped or released while queued work still used it.
    RemovedUnderWork,
    /// A call that capture bars.
    IllegalInCapture,
    /// Work on addresses with no memory behind them.
    Unbacked,
    /// Work on physical memory that another stream has not finished with, with
    /// no wait between them; or a copy between ranges that overlap.
    Race,
}

/// One mistake by the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Its kind.
    pub rule: Rule,
    /// The method that was called.
    pub call: &'static str,
    /// The address or handle at fault.
    pub subject: u64,
    /// What was wrong, in words.
    pub detail: &'static str,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x}: {}", self.call, self.subject, self.detail)
    }
}

/// The first violations, and the call in progress.
#[derive(Default)]
pub(crate) struct Log {
    pub(crate) call: &'static str,
    pub(crate) violations: Vec<Violation>,
}

impl Log {
    const KEPT: usize = 256;

    /// Records a mistake that a real device would let pass.
    pub(crate) fn note(&mut self, rule: Rule, subject: u64, detail: &'static str) {
        if self.violations.len() < Self::KEPT {
            let call = self.call;
            self.violations.push(Violation {
                rule,
                call,
                subject,
                detail,
            });
        }
    }

    /// Records a mistake, and gives the error that its call fails with.
    pub(crate) fn refuse(&mut self, rule: Rule, subject: u64, detail: &'static str) -> Error {
        self.note(rule, subject, detail);
        self.failure(detail)
    }

    pub(crate) fn failure(&self, cause: &'static str) -> Error {
        BackendError::new(BackendErrorKind::Failed, self.call, 0, cause).into()
    }
}
