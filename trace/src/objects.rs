//! Plain Python data, as a pickle or a JSON file holds it.
//!
//! O1. Containers are indices into one table, so sharing costs nothing, and
//!     neither cycles nor depth can cause recursion.
//! O2. Memory is charged before it is taken.

use super::{ReadError, limits};

/// A Python value. Tuples and sets count as lists, and booleans as 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Small(u32),
    Wide(u32),
    Text(u32),
    List(u32),
    /// Keys and values, in turn.
    Dict(u32),
    /// What no snapshot's figures need: `None`, floats, negative numbers.
    Other,
}

/// The tables that values point into.
#[derive(Default)]
pub(super) struct Objects {
    wide: Vec<u64>,
    text: Vec<u8>,
    text_ends: Vec<usize>,
    containers: Vec<Vec<Value>>,
    /// About how much memory the objects take, each counted once.
    pub bytes: u64,
}

/// A whole file's data.
pub(super) struct Document {
    pub objects: Objects,
    pub root: Value,
}

impl Objects {
    pub fn number(&self, value: Value) -> Option<u64> {
        match value {
            Value::Small(number) => Some(number.into()),
            Value::Wide(index) => Some(self.wide[index as usize]),
            _ => None,
        }
    }

    pub fn text(&self, value: Value) -> Option<&[u8]> {
        let Value::Text(index) = value else {
            return None;
        };
        let before = (index as usize).checked_sub(1);
        let start = before.map_or(0, |before| self.text_ends[before]);
        Some(&self.text[start..self.text_ends[index as usize]])
    }

    /// A list's items, or a dict's keys and values in turn.
    pub fn items(&self, value: Value) -> &[Value] {
        match value {
            Value::List(index) | Value::Dict(index) => &self.containers[index as usize],
            _ => &[],
        }
    }

    pub fn add_number(&mut self, number: u64) -> Result<Value, ReadError> {
        if let Ok(small) = u32::try_from(number) {
            return Ok(Value::Small(small));
        }
        self.charge(size_of::<u64>())?;
        self.wide.push(number);
        Ok(Value::Wide(self.wide.len() as u32 - 1))
    }

    pub fn add_text(&mut self, text: &[u8]) -> Result<Value, ReadError> {
        self.charge(text.len() + size_of::<usize>())?;
        self.text.extend_from_slice(text);
        self.text_ends.push(self.text.len());
        Ok(Value::Text(self.text_ends.len() as u32 - 1))
    }

    /// The index of a new list or dict.
    pub fn add_container(&mut self, items: &[Value]) -> Result<u32, ReadError> {
        self.charge(size_of::<Vec<Value>>() + size_of_val(items))?;
        self.containers.push(items.to_vec());
        Ok(self.containers.len() as u32 - 1)
    }

    pub fn extend(&mut self, container: u32, items: &[Value]) -> Result<(), ReadError> {
        self.charge(size_of_val(items))?;
        self.containers[container as usize].extend_from_slice(items);
        Ok(())
    }

    /// O2. The limit also keeps every table's length within a `u32`.
    pub fn charge(&mut self, bytes: usize) -> Result<(), ReadError> {
        self.bytes += bytes as u64;
        match self.bytes > limits::OBJECT_BYTES {
            true => Err(ReadError::over_limit(
                limits::OBJECT_BYTES >> 30,
                "GiB of objects",
            )),
            false => Ok(()),
        }
    }
}
