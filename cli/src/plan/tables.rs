//! A plan as CSV, as Rust and as C. In each, the file's ids stay text.

use super::{Problem, STREAM_ORDER, bank_bytes};
use std::{
    io::{self, Write},
    path::Path,
};
use stowmem::core::plan::{Gap, Plan, request};

/// minimalloc's columns, and after them those that it takes to check the plan.
pub fn csv(problem: &Problem<'_>, plan: &Plan, out: &mut impl Write) -> io::Result<()> {
    let rows = &problem.trace.problem;
    let has_alignments = rows.iter().any(|row| row.alignment.is_some())
        || plan.slots.iter().any(|slot| slot.align > 1);
    let has_gaps = rows.iter().any(|row| !row.gaps.is_empty());
    let has_banks = plan.slots.iter().any(|slot| slot.bank > 0);
    let extras = [
        (has_alignments, ",alignment"),
        (has_gaps, ",gaps"),
        (has_banks, ",bank"),
    ];
    let extras: String = extras.iter().filter(|it| it.0).map(|it| it.1).collect();
    writeln!(out, "id,lower,upper,size,offset{extras}")?;
    for (index, (buffer, slot)) in problem.buffers.iter().zip(&plan.slots).enumerate() {
        let (id, lower, upper) = (csv_field(&problem.id(index)), buffer.lower, buffer.upper);
        write!(out, "{id},{lower},{upper},{},{}", slot.size, slot.offset)?;
        if has_alignments {
            write!(out, ",{}", slot.align)?;
        }
        if has_gaps {
            let gaps: Vec<_> = buffer.gaps.iter().map(csv_gap).collect();
            write!(out, ",{}", gaps.join(" "))?;
        }
        if has_banks {
            write!(out, ",{}", slot.bank)?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// An apostrophe keeps a spreadsheet from running an id as a formula. The reader takes it off.
fn csv_field(id: &str) -> String {
    let is_formula = id.trim_start().starts_with(['=', '+', '-', '@', '\'']);
    let guard = if is_formula && id.parse::<i64>().is_err() {
        "'"
    } else {
        ""
    };
    match id.contains([',', ';', '\t', '"', '\r', '\n']) {
        true => format!("\"{guard}{}\"", id.replace('"', "\"\"")),
        false => format!("{guard}{id}"),
    }
}

fn csv_gap(gap: &Gap) -> String {
    match gap.kept_start == gap.kept_end {
        true => format!("{}-{}", gap.lower, gap.upper),
        false => format!(
            "{}-{}@{}:{}",
            gap.lower, gap.upper, gap.kept_start, gap.kept_end
        ),
    }
}

fn heading(problem: &Problem<'_>, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "// Written by `stowmem plan`: do not edit.")?;
    if problem.assumes_stream_order() {
        writeln!(out, "// It assumes that {STREAM_ORDER}.")?;
    }
    writeln!(out)
}

/// Items to `include!` where `Slot` is in scope.
pub fn rust(problem: &Problem<'_>, plan: &Plan, out: &mut impl Write) -> io::Result<()> {
    let (count, banks) = (plan.slots.len(), bank_bytes(plan));
    heading(problem, out)?;
    writeln!(out, "/// The bytes needed in each bank.")?;
    writeln!(
        out,
        "pub const BANK_BYTES: [u64; {}] = {banks:?};",
        banks.len()
    )?;
    writeln!(out, "/// Each buffer's bank, offset, size and alignment.")?;
    writeln!(out, "pub static SLOTS: [Slot; {count}] = [")?;
    for slot in &plan.slots {
        let (bank, offset, size, align) = (slot.bank, slot.offset, slot.size, slot.align);
        writeln!(out, "    Slot::new({bank}, {offset}, {size}, {align}),")?;
    }
    writeln!(out, "];\n/// Each buffer's id in the problem.")?;
    writeln!(out, "pub static IDS: [&str; {count}] = [")?;
    for index in 0..count {
        writeln!(out, "    {:?},", problem.id(index))?;
    }
    writeln!(out, "];")
}

/// A header that needs no other of ours. Its names start with the file's.
pub fn c(problem: &Problem<'_>, plan: &Plan, path: &Path, out: &mut impl Write) -> io::Result<()> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let mut name = (stem.to_ascii_lowercase()).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        name.insert_str(0, "plan_");
    }
    let upper = name.to_ascii_uppercase();
    heading(problem, out)?;
    writeln!(out, "#ifndef {upper}_SLOTS_H\n#define {upper}_SLOTS_H\n")?;
    writeln!(out, "#include <stdint.h>\n")?;
    writeln!(out, "#define {upper}_BUFFERS {}", plan.slots.len())?;
    for (bytes, bank) in bank_bytes(plan).into_iter().zip(0..) {
        let align = request(&plan.slots, bank).alignment();
        writeln!(out, "#define {upper}_BANK{bank}_BYTES {bytes}")?;
        writeln!(out, "#define {upper}_BANK{bank}_ALIGN {align}")?;
    }
    writeln!(out, "\nstatic const struct {name}_slot {{")?;
    writeln!(
        out,
        "  const char *id;\n  uint8_t bank;\n  uint64_t offset, size;"
    )?;
    writeln!(out, "}} {name}_slots[{upper}_BUFFERS] = {{")?;
    for (index, slot) in plan.slots.iter().enumerate() {
        let (id, bank) = (c_string(&problem.id(index)), slot.bank);
        writeln!(
            out,
            "  {{\"{id}\", {bank}, {}, {}}},",
            slot.offset, slot.size
        )?;
    }
    writeln!(out, "}};\n\n#endif")
}

/// Three octal digits end an escape whatever follows, and leave no trigraph.
fn c_string(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    text.bytes().map(escape).collect()
}
