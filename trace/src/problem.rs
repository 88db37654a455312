//! A planning problem in minimalloc's CSV: a row for each buffer, with its size and lifetime.
//!
//! Columns are found by name. stowmem's own are `banks`, `bank` and `uses`.

use super::{
    Format, Labels, ReadError, Trace,
    builder::{Builder, Origin},
    error::quote,
    input::is_garbled,
    limits,
    rmm::{parse_bytes, unguarded},
    rows::{self, Rows},
};
use hashbrown::HashMap;
use std::{io::BufRead, ops::Range, sync::Arc};

/// One row of a planning problem. What the figures mean together is the planner's to judge.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlanRow {
    /// Its id, which no other row has.
    pub id: Arc<str>,
    /// Its line in the file, from 1.
    pub line: u32,
    /// When it is live; never backward.
    pub lifetime: Range<i64>,
    /// Its bytes.
    pub size: u64,
    /// Its alignment, if it names one.
    pub alignment: Option<u64>,
    /// Its fixed offset.
    pub offset: Option<u64>,
    /// When it is idle, in order, each with the window of its bytes that stays in use.
    pub gaps: Box<[(Range<i64>, Range<u64>)]>,
    /// A bit for each bank that it may be in.
    pub banks: u32,
    /// How often it is used.
    pub uses: u64,
}

/// Where each column is.
#[derive(Clone, Copy, PartialEq)]
struct Columns {
    count: usize,
    id: usize,
    lower: usize,
    upper: usize,
    /// Whether ends are the last moment, as under the name `end`, and not the one after it.
    is_inclusive: bool,
    size: usize,
    alignment: Option<usize>,
    offset: Option<usize>,
    gaps: Option<usize>,
    banks: Option<usize>,
    uses: Option<usize>,
}

impl Columns {
    /// Each needed column's names.
    const NEEDED: [&[&str]; 4] = [
        &["id", "buffer", "buffer_id"],
        &["lower", "begin", "start"],
        &["upper", "end"],
        &["size"],
    ];

    /// `None` if the row is no header of a problem.
    fn from_header(row: &Rows<impl BufRead>) -> Option<Result<Self, ReadError>> {
        let present = |names: &&&[&str]| row.column(names) != Ok(None);
        let read = || {
            let [id, lower, upper, size] = Self::NEEDED.map(|names| row.needed_column(names));
            Ok(Self {
                count: row.len(),
                id: id?,
                lower: lower?,
                upper: upper?,
                is_inclusive: row.column(&["end"])?.is_some(),
                size: size?,
                alignment: row.column(&["alignment", "align"])?,
                offset: row.column(&["offset"])?,
                gaps: row.column(&["gaps"])?,
                banks: row.column(&["banks", "bank"])?,
                uses: row.column(&["uses"])?,
            })
        };
        (Self::NEEDED.iter().filter(present).count() >= 3).then(read)
    }

    /// The moment after a time that starts at `lower`. A backward time stays backward.
    fn parse_upper(&self, lower: i64, text: &[u8]) -> Option<i64> {
        let written = parse_moment(text)?;
        written.checked_add((self.is_inclusive && written >= lower).into())
    }
}

/// A problem's delimiter, the line of its header, and its columns.
pub(super) struct Header(u8, (u64, Columns));

pub(super) fn find_header(head: &[u8]) -> Result<Option<Header>, ReadError> {
    let found = rows::find_header(head, |row| {
        Some(Columns::from_header(row)?.map(|columns| (row.line(), columns)))
    });
    Ok(found?.map(|(delimiter, header)| Header(delimiter, header)))
}

pub(super) fn read(
    input: impl BufRead,
    Header(delimiter, (header_line, columns)): Header,
) -> Result<Trace, ReadError> {
    let mut reader = Reader {
        rows: Rows::new(input, delimiter),
        delimiter,
        columns,
        builder: Builder::new(Format::Problem),
        buffers: Vec::new(),
        gaps: 0,
        lines: HashMap::new(),
    };
    while reader.rows.advance()? {
        let line = reader.rows.line();
        if line > limits::PROBLEM_LINES {
            return Err(ReadError::over_limit(limits::PROBLEM_LINES, "lines"));
        }
        reader.check_quotes().map_err(|error| error.on_line(line))?;
        if line < header_line {
            (reader.builder).skip(line as u32, "skipped lines above the header");
        } else if line > header_line {
            reader.take_row().map_err(|error| error.on_line(line))?;
        }
    }
    drop(reader.lines);
    if let [others @ .., last] = &reader.buffers[..]
        && last.id.eq_ignore_ascii_case("total")
        && others.iter().map(|row| u128::from(row.size)).sum::<u128>() == last.size.into()
    {
        let what = "took as a buffer a row that may be a spreadsheet's total";
        reader.builder.remark(last.line, what);
    }
    replay(&reader.buffers, &mut reader.builder)?;
    reader.builder.trace.problem = reader.buffers;
    reader.builder.finish()
}

struct Reader<R> {
    rows: Rows<R>,
    delimiter: u8,
    columns: Columns,
    builder: Builder,
    buffers: Vec<PlanRow>,
    /// How many they have in all.
    gaps: usize,
    /// Each id's line.
    lines: HashMap<Arc<str>, u32>,
}

impl<R: BufRead> Reader<R> {
    /// A later row's quote may close a stray one. The figures of the rows between give that away.
    fn check_quotes(&mut self) -> Result<(), ReadError> {
        let Some(first) = self.rows.check_quotes(&mut self.builder)? else {
            return Ok(());
        };
        let fields = (0..self.rows.len()).map(|index| self.rows.raw(index));
        let cells = (fields.filter(|field| rows::spans_lines(field)))
            .flat_map(|field| field.split(|byte| [self.delimiter, b'\r', b'\n'].contains(byte)));
        let figures = cells.filter_map(|cell| parse_moment(cell.trim_ascii()));
        if figures.count() >= ["lower", "upper", "size"].len() {
            let cause = format!("a quote on line {first} is left open, and takes in other rows");
            return Err(ReadError::new(cause));
        }
        Ok(())
    }

    fn take_row(&mut self) -> Result<(), ReadError> {
        let line = self.rows.line() as u32;
        let row = match self.buffer(line) {
            Ok(row) => row,
            Err(_) if Columns::from_header(&self.rows) == Some(Ok(self.columns)) => {
                self.builder.skip(line, "skipped repeats of the header");
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        if let Some(first) = self.lines.insert(Arc::clone(&row.id), line) {
            let id = quote(row.id.as_bytes());
            let cause = format!("the id {id} is repeated: line {first} has it too");
            return Err(ReadError::new(cause));
        }
        self.gaps += row.gaps.len();
        if self.gaps > limits::GAPS {
            return Err(ReadError::over_limit(limits::GAPS, "gaps"));
        }
        if !self.rows.is_whole() {
            let what = "took a last line with no line end as whole, though it may be cut off";
            self.builder.remark(line, what);
        }
        self.buffers.push(row);
        Ok(())
    }

    fn buffer(&self, line: u32) -> Result<PlanRow, ReadError> {
        const MOMENT: &str = "a whole number, in plain digits and under 2^63";
        const FIGURE: &str = "a whole number, in plain digits and under 2^64";
        let Self { rows, columns, .. } = self;
        let last_needed = (columns.id.max(columns.size)).max(columns.lower.max(columns.upper));
        rows.check_shape(last_needed + 1, columns.count)?;
        let id = String::from_utf8_lossy(unguarded(rows.field(columns.id)));
        if id.is_empty() {
            return Err(ReadError::new("the id is empty"));
        } else if is_garbled(&id) {
            let id = quote(id.as_bytes());
            let cause = format!("the id {id} is not UTF-8 text: save the file as UTF-8");
            return Err(ReadError::new(cause));
        }
        let lower = rows.parse(columns.lower, "lower", MOMENT, parse_moment)?;
        let upper = rows.parse(columns.upper, "upper", MOMENT, |text| {
            columns.parse_upper(lower, text)
        })?;
        if upper < lower {
            return Err(ReadError::new(format!(
                "buffer {}: its lifetime ends before it starts",
                quote(id.as_bytes())
            )));
        }
        let given = |column: Option<usize>| column.filter(|&at| !rows.field(at).is_empty());
        let figure = |column, name| {
            let parse = |index| rows.parse(index, name, FIGURE, parse_bytes);
            given(column).map(parse).transpose()
        };
        let gaps = given(columns.gaps).map(|index| {
            let expected = "a list such as 7-8 9-10@1:17";
            rows.parse(index, "gaps", expected, |text| parse_gaps(text, columns))
        });
        let banks = given(columns.banks)
            .map(|index| rows.parse(index, "banks", "a list of 0 to 31, as in 0 2", parse_banks));
        Ok(PlanRow {
            id: id.into(),
            line,
            lifetime: lower..upper,
            size: rows.parse(columns.size, "size", FIGURE, parse_bytes)?,
            alignment: figure(columns.alignment, "alignment")?,
            offset: figure(
                columns.offset.filter(|&at| rows.field(at) != b"-1"),
                "offset",
            )?,
            gaps: gaps.transpose()?.unwrap_or_default(),
            banks: banks.transpose()?.unwrap_or(u32::MAX),
            uses: figure(columns.uses, "uses")?.unwrap_or(1),
        })
    }
}

/// Allocates and frees each buffer in order of time, for the commands that replay.
fn replay(buffers: &[PlanRow], builder: &mut Builder) -> Result<(), ReadError> {
    let mut changes = Vec::with_capacity(2 * buffers.len());
    for (row, index) in buffers.iter().zip(0u32..) {
        if row.size == 0 || row.lifetime.is_empty() {
            let what = "buffers with no bytes or an empty lifetime, which only a plan includes";
            builder.remark(row.line, what);
            continue;
        }
        if !row.gaps.is_empty() {
            builder.remark(row.line, "buffers with gaps, which only a plan uses");
        }
        changes.extend([
            (row.lifetime.start, true, index),
            (row.lifetime.end, false, index),
        ]);
    }
    changes.sort_unstable();
    for (_, is_born, index) in changes {
        let PlanRow { line, size, .. } = buffers[index as usize];
        let origin = Origin {
            line,
            stream: 0,
            time_us: None,
        };
        let done = match is_born {
            true if buffers.len() > limits::TAGGED_PROBLEM_ROWS => {
                builder.allocate(origin, index.into(), size, Labels::NONE)
            }
            true => {
                let id = builder
                    .trace
                    .labels
                    .tag(buffers[index as usize].id.as_bytes());
                builder.allocate(origin, index.into(), size, id)
            }
            false => builder.free(origin, index.into(), None),
        };
        done.map_err(|error| error.on_line(line.into()))?;
    }
    builder.trace.addresses = Vec::new();
    Ok(())
}

fn parse_moment(text: &[u8]) -> Option<i64> {
    match text.strip_prefix(b"-") {
        Some(digits) => 0i64.checked_sub_unsigned(parse_bytes(digits)?),
        None => parse_bytes(text)?.try_into().ok(),
    }
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    (text.split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty())
}

fn parse_banks(text: &[u8]) -> Option<u32> {
    words(text).try_fold(0, |banks, word| {
        Some(banks | 1u32.checked_shl(parse_bytes(word)?.try_into().ok()?)?)
    })
}

/// What is on either side of the first `mark` that isn't the first byte, as a minus may be.
fn split(text: &[u8], mark: u8) -> Option<(&[u8], &[u8])> {
    let at = 1 + text.iter().skip(1).position(|&byte| byte == mark)?;
    Some((&text[..at], &text[at + 1..]))
}

type Gaps = Box<[(Range<i64>, Range<u64>)]>;

fn parse_gaps(text: &[u8], columns: &Columns) -> Option<Gaps> {
    let gap = |word| {
        let (time, window) = split(word, b'@').unwrap_or((word, b"0:0"));
        let ((lower, upper), (first, after)) = (split(time, b'-')?, split(window, b':')?);
        let window = parse_bytes(first)?..parse_bytes(after)?;
        let lower = parse_moment(lower)?;
        Some((lower..columns.parse_upper(lower, upper)?, window))
    };
    let mut gaps: Gaps = words(text).map(gap).collect::<Option<_>>()?;
    gaps.sort_by_key(|(time, _)| (time.start, time.end));
    Some(gaps)
}
