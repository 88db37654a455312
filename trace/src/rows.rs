//! CSV rows of bounded size, each with its true line number.

use super::{ReadError, builder::Builder, error::quote, limits};
use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use std::io::{BufRead, Chain};

pub(super) struct Rows<R> {
    /// The file and one more line end, which ends its last row unless a quote is open.
    input: Chain<R, &'static [u8]>,
    parser: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
    line: u64,
    is_in_quotes: bool,
}

impl<R: BufRead> Rows<R> {
    pub fn new(input: R, delimiter: u8) -> Self {
        Self {
            input: input.chain(b"\n"),
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            text: vec![0; limits::ROW_BYTES],
            ends: vec![0; limits::COLUMNS],
            len: 0,
            line: 0,
            is_in_quotes: false,
        }
    }

    /// Moves to the next row that has anything in it; false at the end of the file.
    pub fn advance(&mut self) -> Result<bool, ReadError> {
        let (mut consumed, mut written, mut fields) = (0, 0, 0);
        loop {
            let input = self.input.fill_buf()?;
            let (text, ends) = (&mut self.text[written..], &mut self.ends[fields..]);
            let (result, read, wrote, ended) = self.parser.read_record(input, text, ends);
            let last_byte = input[..read].last().copied();
            self.input.consume(read);
            consumed += read;
            written += wrote;
            fields += ended;
            if consumed > limits::ROW_BYTES || result == ReadRecordResult::OutputFull {
                return Err(self.too_large(format!(
                    "a row or a run of blank lines is over the limit of {} bytes; is a quote left open?",
                    limits::ROW_BYTES
                )));
            }
            match result {
                ReadRecordResult::End => return Ok(false),
                ReadRecordResult::OutputEndsFull => {
                    let cause = format!("a row is over the limit of {} columns", limits::COLUMNS);
                    return Err(self.too_large(cause));
                }
                ReadRecordResult::Record => {
                    // The parser counts line feeds, so with bare CRs only rows can be counted.
                    let line = self.parser.line() - u64::from(last_byte != Some(b'\r'));
                    self.line = line.max(self.line + 1);
                    self.is_in_quotes = last_byte.is_none();
                    // The added line end is no part of the field.
                    self.ends[fields - 1] -= usize::from(self.is_in_quotes);
                    self.len = fields;
                    if !self.text[..written].trim_ascii().is_empty() {
                        return Ok(true);
                    }
                    (written, fields) = (0, 0);
                }
                _ => {}
            }
        }
    }

    fn too_large(&self, cause: String) -> ReadError {
        ReadError::new(cause).on_line(self.line + 1)
    }

    /// The line on which the row ends, from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// Whether a line end follows the row, so that it can't have been cut off.
    pub fn is_whole(&self) -> bool {
        !self.input.get_ref().1.is_empty()
    }

    /// A stray quote swallows the rows after it, so this refuses one that is never closed, and
    /// remarks on any that spans lines. If one does, it gives the row's first line.
    pub fn check_quotes(&self, builder: &mut Builder) -> Result<Option<u64>, ReadError> {
        let text = &self.text[..self.ends[self.len - 1]];
        if !spans_lines(text) {
            return Ok(None);
        }
        let line_feeds = text.iter().filter(|&&byte| byte == b'\n').count();
        let first = self.line.saturating_sub(line_feeds as u64);
        if self.is_in_quotes {
            let cause = format!("a quote on line {first} is never closed");
            return Err(ReadError::new(cause));
        }
        builder.remark(first as u32, "rows whose quotes span several lines");
        Ok(Some(first))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A field as written; empty past the end of the row.
    pub fn raw(&self, index: usize) -> &[u8] {
        if index >= self.len {
            return &[];
        }
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.text[start..self.ends[index]]
    }

    /// A field without the spaces around it.
    pub fn field(&self, index: usize) -> &[u8] {
        self.raw(index).trim_ascii()
    }

    /// In a header, the column that has one of `names`, in any letter case.
    pub fn column(&self, names: &[&str]) -> Result<Option<usize>, ReadError> {
        let has = |index, name: &str| self.field(index).eq_ignore_ascii_case(name.as_bytes());
        let mut found = (0..self.len).filter(|&index| names.iter().any(|name| has(index, name)));
        match (found.next(), found.next()) {
            (index, None) => Ok(index),
            _ => Err(self.header_has("two", names[0], "columns")),
        }
    }

    /// As [`Rows::column`], for one that must be there.
    pub fn needed_column(&self, names: &[&str]) -> Result<usize, ReadError> {
        (self.column(names)?).ok_or_else(|| self.header_has("no", names[0], "column"))
    }

    fn header_has(&self, count: &str, name: &str, columns: &str) -> ReadError {
        ReadError::new(format!("the header has {count} {name} {columns}")).on_line(self.line)
    }

    /// Refuses a row whose fields may have shifted: it has under `least`, or more than its header.
    pub fn check_shape(&self, least: usize, in_header: usize) -> Result<(), ReadError> {
        let spills_over = (in_header..self.len).any(|index| !self.field(index).is_empty());
        if self.len < least || spills_over {
            return Err(ReadError::new(format!(
                "the header has {in_header} fields but this row has {}, starting with {}",
                self.len,
                quote(self.field(0))
            )));
        }
        Ok(())
    }

    /// A field's value, or an error that says what column `name` is `expected` to hold.
    pub fn parse<T>(
        &self,
        index: usize,
        name: &str,
        expected: &str,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<T, ReadError> {
        let field = self.field(index);
        parse(field)
            .ok_or_else(|| ReadError::new(format!("{name} {} is not {expected}", quote(field))))
    }
}

pub(super) fn spans_lines(text: &[u8]) -> bool {
    text.iter().any(|byte| b"\r\n".contains(byte))
}

/// The first row that `read` takes for a header, with its delimiter; or else what was wrong with
/// the first that looked like one.
pub(super) fn find_header<H>(
    head: &[u8],
    read: impl Fn(&Rows<&[u8]>) -> Option<Result<H, ReadError>>,
) -> Result<Option<(u8, H)>, ReadError> {
    let mut nearest = None;
    for delimiter in *b",;\t|" {
        let mut rows = Rows::new(head, delimiter);
        for _ in 0..=limits::TITLE_LINES {
            if rows.advance() != Ok(true) {
                break;
            }
            match read(&rows) {
                Some(Ok(header)) => return Ok(Some((delimiter, header))),
                Some(Err(error)) => nearest = nearest.or(Some(error)),
                None => {}
            }
        }
    }
    nearest.map_or(Ok(None), Err)
}
