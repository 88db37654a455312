//! Figures and tables, for people.

use std::borrow::Cow;

/// `1.50 GiB`.
pub fn bytes(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog2().unwrap_or(0) as usize / 10 {
        0 => format!("{bytes} B"),
        unit => format!(
            "{:.2} {}",
            bytes as f64 / (1u64 << (10 * unit)) as f64,
            UNITS[unit]
        ),
    }
}

/// `1.57 GiB (1.047x)`, against the peak of live bytes.
pub fn bytes_over(held: u64, peak_live: u64) -> String {
    match peak_live {
        0 => bytes(held),
        _ => format!("{} ({:.3}x)", bytes(held), held as f64 / peak_live as f64),
    }
}

/// `1,234,567`.
pub fn count(count: usize) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", self::count(count / 1000), count % 1000),
    }
}

/// A user's text with nothing left in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_debug().collect(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}

/// The first `chars` characters, with an ellipsis if there are more.
pub fn cut_at(text: &str, chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// A user's text, short enough for a sentence.
pub fn shortened(text: &str) -> Cow<'_, str> {
    cut_at(text, 240)
}

/// Lines up columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        // A width in `format!` panics past 65,535.
        let padded = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width + 2 - cell.chars().count())
        };
        let cells = row.iter().zip(widths).map(padded);
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
