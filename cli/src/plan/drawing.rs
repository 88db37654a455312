//! A plan as a picture: time to the right, offsets upwards, and each bank above the one before.

use super::{Problem, STREAM_ORDER, bank_bytes, exactly};
use crate::text;
use std::io::{self, Write};
use stowmem::core::plan::Plan;

/// Only this many rectangles, the largest, are drawn, so that a browser can open any plan.
const RECTANGLES: usize = 20_000;
/// The characters of an id that are shown.
const ID_CHARS: usize = 80;
const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 480.0;
const COLOURS: [&str; 6] = [
    "#4e79a7", "#f28e2b", "#59a14f", "#b07aa1", "#76b7b2", "#edc948",
];

pub fn svg(problem: &Problem<'_>, plan: &Plan, out: &mut impl Write) -> io::Result<()> {
    let buffers = &problem.buffers;
    let first = buffers.iter().map(|it| it.lower).min().unwrap_or(0);
    let last = buffers.iter().map(|it| it.upper).max().unwrap_or(0);
    let banks = bank_bytes(plan);
    let base = |bank: usize| banks[..bank].iter().sum::<u64>();
    let x = |time: i64| WIDTH * time.abs_diff(first) as f64 / last.abs_diff(first).max(1) as f64;
    let y = |bytes: u64| HEIGHT * (1.0 - bytes as f64 / plan.summary.arena_bytes.max(1) as f64);

    let mut shapes = Vec::new();
    for (index, (buffer, slot)) in buffers.iter().zip(&plan.slots).enumerate() {
        let start = base(slot.bank.into()) + slot.offset;
        shapes.extend(buffer.stretches().map(|it| {
            let (left, top) = (x(it.time.start), y(start + it.bytes.end));
            let (width, height) = (x(it.time.end) - left, y(start + it.bytes.start) - top);
            ([left, top, width, height].map(|it| it as f32), index)
        }));
    }
    shapes.sort_by(|(a, _), (b, _)| (b[2] * b[3]).total_cmp(&(a[2] * a[3])));

    let (count, arena) = (
        text::count(buffers.len()),
        exactly(plan.summary.arena_bytes),
    );
    let mut title = format!("{count} buffers in {arena}, from moment {first} to {last}");
    if shapes.len() > RECTANGLES {
        title += &format!("; the largest {} are drawn", text::count(RECTANGLES));
    }
    writeln!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="-20 -40 1000 560" font-family="sans-serif" font-size="13">
<rect x="-20" y="-40" width="1000" height="560" fill="#fff"/><text y="-14">{title}</text>
<rect width="{WIDTH}" height="{HEIGHT}" fill="#222"/><g stroke="#fff" stroke-width="0.2">"##
    )?;
    for &([left, top, width, height], index) in shapes.iter().take(RECTANGLES) {
        let (id, slot) = (xml_text(&problem.id(index)), plan.slots[index]);
        writeln!(
            out,
            r#"<rect x="{left:.2}" y="{top:.2}" width="{width:.2}" height="{height:.2}" fill="{}"><title>{id}: {} bytes at {}</title></rect>"#,
            COLOURS[index % COLOURS.len()],
            slot.size,
            slot.offset
        )?;
    }
    writeln!(out, "</g>")?;
    for bank in 1..banks.len() {
        let y = y(base(bank));
        writeln!(
            out,
            r##"<path d="M-20 {y:.2}h1000" stroke="#e15759" stroke-width="2"><title>bank {bank} starts</title></path>"##
        )?;
    }
    let mut legend = "Time goes right, and offsets up. Black is unused.".to_owned();
    if problem.assumes_stream_order() {
        legend +=
            &format!(r#"</text><text y="514" font-size="11">It assumes that {STREAM_ORDER}."#);
    }
    writeln!(out, r#"<text y="498">{legend}</text></svg>"#)
}

fn xml_text(id: &str) -> String {
    let id: String = id.chars().take(ID_CHARS).collect();
    // XML has no way to write the last two.
    let id = text::printable(&id).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    (id.replace('&', "&amp;").replace('<', "&lt;")).replace('>', "&gt;")
}
