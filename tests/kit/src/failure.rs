//! What every check gives when it finds a fault.

use std::fmt;

/// A promise that a backend or a pool broke.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The name of the [contract](crate::contract)'s clause, or `None` if the
    /// [model](crate::model) found it.
    pub clause: Option<&'static str>,
    /// What happened.
    pub detail: String,
}

impl Failure {
    pub(crate) fn of_model(detail: String) -> Self {
        Self {
            clause: None,
            detail,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(clause) = self.clause {
            write!(f, "the backend breaks {clause}: ")?;
        }
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Failure {}
