//! Why a file could not be read.

use std::{fmt, io};

/// Why a file could not be read. The caller knows the file's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadError {
    /// The line of a log, from 1.
    pub line: Option<u64>,
    /// The cause, in words.
    pub cause: String,
}

impl ReadError {
    pub(super) fn new(cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self { line: None, cause }
    }

    pub(super) fn over_limit(limit: impl fmt::Display, what: &str) -> Self {
        Self::new(format!("the file is over the limit of {limit} {what}"))
    }

    pub(super) fn on_line(self, line: u64) -> Self {
        let line = Some(line);
        Self { line, ..self }
    }

    pub(super) fn within(self, place: impl fmt::Display) -> Self {
        let cause = format!("{place}: {}", self.cause);
        Self { cause, ..self }
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.cause)
    }
}

impl std::error::Error for ReadError {}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// Quotes the start of a file's text for a message, with control characters escaped.
pub(super) fn quote(text: &[u8]) -> String {
    const SHOWN: usize = 60;
    let start = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    let more = if text.len() > SHOWN { "…" } else { "" };
    format!("{start:?}{more}")
}
