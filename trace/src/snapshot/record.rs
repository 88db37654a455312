//! Typed, metered access to a snapshot's dicts.
//!
//! A small pickle can name one large object many times, so every look is
//! charged against a multiple of the pickle's own size.

use crate::{
    ReadError, limits,
    objects::{Objects, Value},
};
use std::{cell::Cell, sync::Arc};

pub(super) struct Walk<'a> {
    objects: &'a Objects,
    bytes_left: Cell<u64>,
}

impl<'a> Walk<'a> {
    pub fn new(objects: &'a Objects) -> Self {
        const FLOOR: u64 = 64 << 20;
        Self {
            objects,
            bytes_left: Cell::new(FLOOR + objects.bytes * limits::PICKLE_SHARING),
        }
    }

    fn charge(&self, bytes: usize) -> Result<(), ReadError> {
        let left = self.bytes_left.get().checked_sub(bytes as u64);
        self.bytes_left.set(left.ok_or_else(|| {
            ReadError::new(format!(
                "the pickle's shared objects expand past the limit of {} times its size",
                limits::PICKLE_SHARING
            ))
        })?);
        Ok(())
    }

    /// A list's items; `what` names it in an error.
    pub fn list(&self, value: Value, what: &str) -> Result<&'a [Value], ReadError> {
        match value {
            Value::List(_) => self.items(value),
            _ => Err(ReadError::new(format!("{what} is not a list"))),
        }
    }

    /// A dict; `what` names it in an error.
    pub fn record(&self, value: Value, what: &str) -> Result<Record<'a>, ReadError> {
        match value {
            Value::Dict(_) => Ok(Record {
                objects: self.objects,
                pairs: self.items(value)?,
            }),
            _ => Err(ReadError::new(format!("{what} is not a dict"))),
        }
    }

    /// A list of two numbers.
    pub fn pair(&self, value: Value) -> Option<[u64; 2]> {
        let &[first, second] = self.objects.items(value) else {
            return None;
        };
        Some([self.objects.number(first)?, self.objects.number(second)?])
    }

    fn items(&self, value: Value) -> Result<&'a [Value], ReadError> {
        let items = self.objects.items(value);
        self.charge(size_of_val(items))?;
        Ok(items)
    }
}

/// A dict with string keys.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    objects: &'a Objects,
    pairs: &'a [Value],
}

impl<'a> Record<'a> {
    pub fn get(&self, key: &str) -> Option<Value> {
        let mut pairs = self.pairs.chunks_exact(2);
        let pair = pairs.rfind(|pair| self.objects.text(pair[0]) == Some(key.as_bytes()))?;
        Some(pair[1])
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.objects.number(self.get(key)?)
    }

    pub fn text(&self, key: &str) -> Option<&'a [u8]> {
        self.objects.text(self.get(key)?)
    }

    /// The start of a string, to name something by.
    pub fn short_text(&self, key: &str) -> Option<Arc<str>> {
        let text = self.text(key)?;
        Some(String::from_utf8_lossy(&text[..text.len().min(limits::NAME_BYTES)]).into())
    }

    pub fn need(&self, key: &str) -> Result<Value, ReadError> {
        self.get(key).ok_or_else(|| missing(key, "there"))
    }

    pub fn need_number(&self, key: &str) -> Result<u64, ReadError> {
        let kind = "a whole number from 0 to 2^64 - 1";
        self.number(key).ok_or_else(|| missing(key, kind))
    }

    pub fn need_text(&self, key: &str) -> Result<&'a [u8], ReadError> {
        self.text(key).ok_or_else(|| missing(key, "a string"))
    }
}

fn missing(key: &str, kind: &str) -> ReadError {
    ReadError::new(format!("{key:?} must be {kind}"))
}
