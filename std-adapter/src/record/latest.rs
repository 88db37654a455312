//! The latest events, kept in memory.
//!
//! An allocation that ages out is kept aside until its free ages out too, so
//! what is written is a whole log, with the right bytes live at every row.

use super::{Action, HEADER, Row};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

#[derive(Clone, Default)]
pub(crate) struct Latest {
    events: usize,
    rows: VecDeque<Row>,
    /// By address, each with its place in the order of aging out.
    older: BTreeMap<u64, (u64, Row)>,
    aged_out: u64,
}

impl Latest {
    pub fn new(events: usize) -> Self {
        Self {
            events,
            ..Self::default()
        }
    }

    pub fn push(&mut self, row: Row) {
        if self.rows.len() == self.events
            && let Some(oldest) = self.rows.pop_front()
        {
            self.aged_out += 1;
            match oldest.action {
                Action::Allocate => self.older.insert(oldest.address, (self.aged_out, oldest)),
                Action::Free => self.older.remove(&oldest.address),
                _ => None,
            };
        }
        self.rows.push_back(row);
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut older: Vec<_> = self.older.values().collect();
        older.sort_unstable_by_key(|(place, _)| place);
        let mut out = BufWriter::new(out);
        out.write_all(HEADER.as_bytes())?;
        for row in older.into_iter().map(|(_, row)| row).chain(&self.rows) {
            write!(out, "{row}")?;
        }
        out.flush()
    }

    /// Replaces the file at `path`. A crash on the way leaves the rows written so far.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        self.write(File::create(path)?)
    }
}
