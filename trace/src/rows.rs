//! CSV rows of bounded size, each with its true line number.

use super::{ReadError, limits};
use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use std::io::BufRead;

pub(super) struct Rows<R> {
    input: R,
    parser: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
    line: u64,
    ended: bool,
}

impl<R: BufRead> Rows<R> {
    pub fn new(input: R, delimiter: u8) -> Self {
        Self {
            input,
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            text: vec![0; limits::ROW_BYTES],
            ends: vec![0; limits::COLUMNS],
            len: 0,
            line: 0,
            ended: true,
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
                    let line = self.parser.line() - u64::from(last_byte == Some(b'\n'));
                    self.line = line.max(self.line + 1);
                    self.ended = last_byte.is_some();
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
        self.ended
    }

    /// How many line ends are inside the row's quotes.
    pub fn inner_lines(&self) -> usize {
        let text = &self.text[..self.ends[self.len - 1]];
        text.iter().filter(|&&byte| byte == b'\n').count()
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
}
