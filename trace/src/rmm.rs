//! RMM's CSV log, of every version, as written or as a spreadsheet saves it.
//!
//! Columns are found by name. Only `Action`, `Pointer` and `Size` must be there.
//! stowmem's own logs add `Tag`, `Held`, `Capacity` and `Error`.

use super::{
    Format, IncidentKind, Labels, ReadError, Trace,
    builder::{Builder, Origin},
    error::quote,
    input::is_garbled,
    limits,
    rows::{self, Rows},
};
use std::io::BufRead;

const DAY_US: u64 = 24 * 3600 * 1_000_000;

/// A log's delimiter and columns.
pub(super) struct Header(u8, Columns);

pub(super) fn read(
    input: impl BufRead,
    Header(delimiter, columns): Header,
) -> Result<Trace, ReadError> {
    let mut log = Log {
        rows: Rows::new(input, delimiter),
        columns,
        builder: Builder::new(Format::RmmLog),
        clock: Clock::default(),
    };
    while log.rows.advance()? {
        let line = log.rows.line();
        log.take_row().map_err(|error| error.on_line(line))?;
    }
    log.builder.finish()
}

/// Where each column is.
#[derive(Clone, Copy, PartialEq)]
struct Columns {
    header_line: u64,
    count: usize,
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
    time: Option<usize>,
    tag: Option<usize>,
    held: Option<usize>,
    capacity: Option<usize>,
    error: Option<usize>,
}

impl Columns {
    const NEEDED: [&str; 3] = ["Action", "Pointer", "Size"];

    fn from_header(row: &Rows<impl BufRead>) -> Result<Self, ReadError> {
        let optional = |name| row.column(&[name]);
        let [action, pointer, size] = Self::NEEDED.map(|name| row.needed_column(&[name]));
        Ok(Self {
            header_line: row.line(),
            count: row.len(),
            action: action?,
            pointer: pointer?,
            size: size?,
            stream: optional("Stream")?,
            time: optional("Time")?,
            tag: optional("Tag")?,
            held: optional("Held")?,
            capacity: optional("Capacity")?,
            error: optional("Error")?,
        })
    }

    /// How many fields a row must have.
    fn least(&self) -> usize {
        let last = self.action.max(self.pointer).max(self.size);
        last.max(self.stream.unwrap_or(0)) + 1
    }
}

/// The first row that looks like a header.
pub(super) fn find_header(head: &[u8]) -> Result<Option<Header>, ReadError> {
    let found = rows::find_header(head, |row| {
        let present = |name: &&&str| row.column(&[name]) != Ok(None);
        (Columns::NEEDED.iter().filter(present).count() >= 2).then(|| Columns::from_header(row))
    });
    Ok(found?.map(|(delimiter, columns)| Header(delimiter, columns)))
}

/// Whether this starts RMM's other log, whose lines are `[thread][time][level] message`.
pub(super) fn is_debug_log(head: &[u8]) -> bool {
    const LEVELS: [&str; 6] = ["trace", "debug", "info", "warning", "error", "critical"];
    let head = String::from_utf8_lossy(head);
    let line = head.trim_start().lines().next().unwrap_or_default();
    let fields = || {
        line.split_inclusive(']')
            .map_while(|field| field.strip_prefix('[')?.strip_suffix(']'))
    };
    fields().any(|field| LEVELS.contains(&field.trim()))
        && fields().any(|field| parse_time_of_day(field.as_bytes()).is_some())
}

struct Log<R> {
    rows: Rows<R>,
    columns: Columns,
    builder: Builder,
    clock: Clock,
}

impl<R: BufRead> Log<R> {
    fn take_row(&mut self) -> Result<(), ReadError> {
        if self.rows.line() > limits::EVENTS as u64 {
            return Err(ReadError::over_limit(limits::EVENTS, "lines"));
        }
        let line = self.rows.line() as u32;
        self.rows.check_quotes(&mut self.builder)?;
        if self.rows.line() < self.columns.header_line {
            self.builder.skip(line, "skipped lines above the header");
        } else if self.rows.line() == self.columns.header_line {
            if self.columns.stream.is_none() {
                let note = "there is no Stream column, so everything is on one stream";
                self.builder.note(note);
            }
        } else if self.rows.is_whole() || self.last_row_is_usable() {
            self.take_event(line)?;
        } else {
            self.builder
                .skip(line, "skipped a last line that is cut off");
        }
        Ok(())
    }

    /// Judges a row with no line end, and warns if it may be shorter than it was.
    fn last_row_is_usable(&mut self) -> bool {
        let Self { rows, columns, .. } = self;
        let (last, line) = (rows.len() - 1, rows.line() as u32);
        let doubtful = if rows.len() < columns.count {
            return false;
        } else if Some(last) == columns.stream {
            match parse_stream(rows.field(last)) {
                Some(stream) => !self.builder.knows_stream(stream),
                None => return false,
            }
        } else {
            [columns.size, columns.pointer].contains(&last)
        };
        if doubtful {
            let what = "took a last line with no line end as whole, though it may be cut off";
            self.builder.remark(line, what);
        }
        true
    }

    fn take_event(&mut self, line: u32) -> Result<(), ReadError> {
        let columns = self.columns;
        self.rows.check_shape(columns.least(), columns.count)?;
        let action = self.rows.field(columns.action);
        let is = |name: &str| action.eq_ignore_ascii_case(name.as_bytes());
        let row = if is("allocate") {
            Row::Allocate
        } else if is("free") || is("deallocate") {
            Row::Free
        } else if is("allocate failure") {
            Row::Incident(IncidentKind::Failure)
        } else if is("spill") {
            Row::Incident(IncidentKind::Spill)
        } else if is("restore") {
            Row::Incident(IncidentKind::Restore)
        } else if is("empty_cache") {
            Row::EmptyCache
        } else {
            return self.skip_unknown(line);
        };

        let stream = match columns.stream {
            Some(index) => self.rows.parse(index, "Stream", "a number", parse_stream)?,
            None => 0,
        };
        let origin = Origin {
            line,
            stream,
            time_us: self.time_us(line),
        };
        let label = match columns.tag {
            Some(index) => self
                .builder
                .trace
                .labels
                .tag(unguarded(self.rows.raw(index))),
            None => Labels::NONE,
        };
        if is_garbled(&self.builder.trace.labels[label].tag) {
            let what = "tags that are not UTF-8 text, which may be taken for one another";
            self.builder.remark(line, what);
        }
        let held = self.extra(columns.held);
        if let (Some(bytes), Row::Incident(_)) = (held, &row) {
            self.builder.hold(bytes);
        }
        match row {
            Row::Allocate => {
                let (address, size) = (self.pointer()?, self.size()?);
                self.builder.allocate(origin, address, size, label)?;
            }
            Row::Free => {
                let size = parse_bytes(self.rows.field(columns.size));
                self.builder.free(origin, self.pointer()?, size)?;
            }
            Row::Incident(kind) => {
                let (size, capacity) = (self.size()?, self.extra(columns.capacity));
                match columns.error.map(|index| self.rows.field(index)) {
                    Some(error @ [_, ..]) if capacity.is_none() && columns.capacity.is_some() => {
                        let what = format!("skipped requests that failed with {}", quote(error));
                        self.builder.skip(line, &what);
                    }
                    _ => self.builder.incident(origin, kind, size, capacity, label)?,
                }
            }
            Row::EmptyCache => self.builder.empty_cache(origin)?,
        }
        if let Some(bytes) = held {
            self.builder.hold(bytes);
        }
        Ok(())
    }

    fn skip_unknown(&mut self, line: u32) -> Result<(), ReadError> {
        let header_line = self.columns.header_line;
        let what = match Columns::from_header(&self.rows) {
            Ok(again)
                if (Columns {
                    header_line,
                    ..again
                }) == self.columns =>
            {
                "skipped repeats of the header".to_owned()
            }
            Ok(_) => return Err(ReadError::new("a second header has other columns")),
            Err(_) => {
                let action = quote(self.rows.field(self.columns.action));
                format!("skipped rows with the unknown action {action}")
            }
        };
        self.builder.skip(line, &what);
        Ok(())
    }

    fn time_us(&mut self, line: u32) -> Option<u64> {
        let text = self.rows.field(self.columns.time?);
        let time_of_day = parse_time_of_day(text).map(|time| self.clock.since_first_midnight(time));
        let time = time_of_day.or_else(|| parse_seconds(text));
        if time.is_none() {
            let what = "ignored times that are neither HH:MM:SS.micros nor seconds";
            self.builder.remark(line, what);
        }
        time
    }

    fn pointer(&self) -> Result<u64, ReadError> {
        let expected = "a hexadecimal address";
        self.rows
            .parse(self.columns.pointer, "Pointer", expected, parse_pointer)
    }

    fn size(&self) -> Result<u64, ReadError> {
        let expected = "a whole number of bytes, in plain digits and under 2^64";
        self.rows
            .parse(self.columns.size, "Size", expected, parse_bytes)
    }

    /// A figure that only some rows have.
    fn extra(&self, column: Option<usize>) -> Option<u64> {
        parse_bytes(self.rows.field(column?))
    }
}

enum Row {
    Allocate,
    Free,
    EmptyCache,
    Incident(IncidentKind),
}

/// Follows a time of day across midnight.
#[derive(Default)]
struct Clock {
    days: u64,
    last_us: u64,
}

impl Clock {
    fn since_first_midnight(&mut self, time_of_day_us: u64) -> u64 {
        let mut now = time_of_day_us.saturating_add(self.days.saturating_mul(DAY_US));
        if self.last_us.saturating_sub(now) > DAY_US / 2 {
            self.days += 1;
            now = now.saturating_add(DAY_US);
        } else if self.days > 0 && now.saturating_sub(self.last_us) > DAY_US - 1_000_000 {
            // Another thread's row from just before midnight.
            return self.last_us;
        }
        self.last_us = now;
        now
    }
}

/// Takes off the apostrophe that keeps a spreadsheet from reading a tag as a formula.
pub(super) fn unguarded(tag: &[u8]) -> &[u8] {
    let is_guarded = |rest: &&[u8]| {
        String::from_utf8_lossy(rest)
            .trim_start()
            .starts_with(['=', '+', '-', '@', '\''])
    };
    tag.strip_prefix(b"'").filter(is_guarded).unwrap_or(tag)
}

fn parse_digits(text: &[u8], radix: u32) -> Option<u64> {
    text.first()?;
    text.iter().try_fold(0u64, |value, &byte| {
        let digit = char::from(byte).to_digit(radix)?;
        value.checked_mul(radix.into())?.checked_add(digit.into())
    })
}

/// Data frames write `1024.0`. `1.000` could be a thousand, so it is not taken.
pub(super) fn parse_bytes(text: &[u8]) -> Option<u64> {
    let whole = (text.strip_suffix(b".0")).or_else(|| text.strip_suffix(b".00"));
    parse_digits(whole.unwrap_or(text), 10)
}

fn parse_pointer(text: &[u8]) -> Option<u64> {
    match text {
        [b'0', b'x' | b'X', digits @ ..] => parse_digits(digits, 16),
        _ if text.eq_ignore_ascii_case(b"(nil)") => Some(0),
        _ => parse_digits(text, 16),
    }
}

fn parse_stream(text: &[u8]) -> Option<u64> {
    parse_bytes(text).or_else(|| parse_pointer(text))
}

/// Microseconds since midnight, from `HH:MM:SS.micros` or `HH:MM:SS:micros`.
fn parse_time_of_day(text: &[u8]) -> Option<u64> {
    let mut parts = text.splitn(3, |&byte| byte == b':');
    let (hours, minutes) = (parts.next()?, parts.next()?);
    let mut parts = (parts.next()?).splitn(2, |byte| b":.,".contains(byte));
    let seconds = [hours, minutes, parts.next()?]
        .into_iter()
        .try_fold(0u64, |sum, part| {
            sum.checked_mul(60)?.checked_add(parse_digits(part, 10)?)
        })?;
    in_micros(seconds, parts.next())
}

/// Microseconds, from seconds since any time.
fn parse_seconds(text: &[u8]) -> Option<u64> {
    let mut parts = text.splitn(2, |byte| b".,".contains(byte));
    in_micros(parse_digits(parts.next()?, 10)?, parts.next())
}

fn in_micros(seconds: u64, fraction: Option<&[u8]>) -> Option<u64> {
    let fraction = fraction.unwrap_or(b"0");
    let fraction = &fraction[..fraction.len().min(6)];
    let micros = parse_digits(fraction, 10)? * 10u64.pow(6 - fraction.len() as u32);
    seconds.checked_mul(1_000_000)?.checked_add(micros)
}
