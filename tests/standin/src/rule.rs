//! The driver's rules. A real driver reports only some breaches; the rest corrupt memory.

use std::fmt;

/// A rule that a caller broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The call needs a context, and the thread has none that is alive.
    NoContext,
    /// A stream, event, graph, allocation or physical handle is dead, or never existed.
    DeadHandle,
    /// An event was recorded on another device's stream.
    WrongDevice,
    /// A size, flag or device number is one that the driver refuses.
    BadArgument,
    /// A mapping is partial, misplaced or overlapping, or outlives its reservation.
    BadMapping,
    /// Work touches addresses that aren't mapped, or aren't open to its device.
    Inaccessible,
    /// Memory was freed or unmapped before its work was known to have ended.
    FreedInUse,
    /// Two streams touch the same bytes, at least one writing, in no set order.
    Race,
    /// A thread that isn't in relaxed mode allocated, freed or waited during a capture.
    BarredInCapture,
    /// A capturing stream, its context or a captured event was queried or waited for.
    WaitedForCapture,
    /// A dependency crosses the edge of a capture.
    CrossedCapture,
    /// A capture was begun or ended on the wrong stream or thread.
    BadCapture,
    /// A host function called the driver.
    CalledFromHostFunction,
    /// The host waited a minute for work that never ran, as on a stalled stream.
    Hang,
}

impl Rule {
    /// What the offending call returns, if it is refused.
    pub(crate) fn code(self) -> u32 {
        match self {
            Self::NoContext => 201,
            Self::DeadHandle | Self::WrongDevice => 400,
            Self::BadCapture => 401,
            Self::CalledFromHostFunction => 800,
            Self::BarredInCapture | Self::WaitedForCapture => 900,
            Self::CrossedCapture => 905,
            Self::Hang => 909,
            _ => 1,
        }
    }
}

/// One breach of a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The driver call that broke it.
    pub call: &'static str,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} broke the rule {:?}", self.call, self.rule)
    }
}
