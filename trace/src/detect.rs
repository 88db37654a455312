//! Tells the kind of a file by what is in it, and hands it to its reader.

use super::{
    Devices, ReadError, Trace,
    error::quote,
    input::{self, Encoding, Input, peek},
    json, pickle, problem, rmm, snapshot, wrappers,
};
use std::io::Read;

/// How much of a text file is looked at.
const HEAD_BYTES: usize = 64 << 10;

pub(super) fn read(
    bytes: impl Read,
    name: &str,
    devices: Devices,
) -> Result<Vec<Trace>, ReadError> {
    let (encoding, input) = input::open(bytes, name)?;
    let document = match encoding {
        Encoding::Pickle => pickle::load(input)?,
        Encoding::Zip => wrappers::from_zip(input)?,
        Encoding::OldSave => wrappers::from_old_save(input)?,
        Encoding::Text => return read_text(input, devices),
    };
    snapshot::read(&document, devices)
}

fn read_text(input: Input<'_>, devices: Devices) -> Result<Vec<Trace>, ReadError> {
    let (head, input) = peek(input, HEAD_BYTES)?;
    // Headers come first, since a title above one may start with any character.
    let log_header = rmm::find_header(&head);
    if let Ok(Some(header)) = log_header {
        return devices.read_the_only("an RMM log", || rmm::read(input, header));
    }
    if let Some(header) = problem::find_header(&head)? {
        return devices.read_the_only("a planning problem", || problem::read(input, header));
    }
    // Only now, since a problem's other columns may look like part of a log's header.
    log_header?;
    match head.trim_ascii_start() {
        _ if rmm::is_debug_log(&head) => Err(ReadError::new(
            "this is RMM's debug log, which doesn't list every allocation: record one with \
             logging_resource_adaptor, or in Python with rmm.reinitialize(logging=True)",
        )),
        [b'{' | b'[', ..] => json::read(&head, input, devices),
        [b'<', ..] => {
            let (document, note) = wrappers::from_page(input)?;
            let mut traces = snapshot::read(&document, devices)?;
            traces[0].notes.extend(note);
            Ok(traces)
        }
        _ => Err(ReadError::new(format!(
            "this is no pickle, JSON or page from PyTorch, and has no header such as RMM's \
             Thread,Time,Action,Pointer,Size,Stream or minimalloc's id,lower,upper,size: \
             it starts {}",
            quote(&head)
        ))
        .on_line(1)),
    }
}
