//! Tests that span crates. They are in `tests/`; this library is empty.
