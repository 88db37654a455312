//! Takes a snapshot's pickle out of what `torch.save` and `memory_viz` put around it.

use super::{ReadError, error::quote, limits, objects::Document, pickle};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use std::{
    borrow::Cow,
    io::{BufRead, Read},
};

/// How `torch.save` starts a file when it is told not to make a zip.
pub(super) const OLD_SAVE_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

/// The data of such a file comes after three pickles that describe the writer.
pub(super) fn from_old_save(mut input: impl BufRead) -> Result<Document, ReadError> {
    for _ in 0..3 {
        pickle::load_next(&mut input)?;
    }
    pickle::load_next(input)
}

pub(super) fn from_zip(input: impl Read) -> Result<Document, ReadError> {
    let damaged = |error: rawzip::Error| {
        ReadError::new(format!("the zip archive is damaged or cut off ({error})"))
    };
    let archive = rawzip::ZipArchive::from_slice(read_whole(input)?).map_err(damaged)?;
    for member in archive.entries() {
        let member = member.map_err(damaged)?;
        if !member.file_path().as_ref().ends_with(b"/data.pkl") {
            continue;
        }
        if member.compression_method() != rawzip::CompressionMethod::STORE {
            return Err(ReadError::new(
                "data.pkl is compressed, so this zip archive is not as torch.save wrote it",
            ));
        }
        let entry = archive.get_entry(member.wayfinder()).map_err(damaged)?;
        // `torch.save` can be told to write zeros for the checksums.
        if ![0, rawzip::crc32(entry.data())].contains(&member.crc32()) {
            return Err(ReadError::new("the zip archive is damaged: wrong checksum"));
        }
        return pickle::load(entry.data());
    }
    Err(ReadError::new(
        "this is a zip archive with no data.pkl, such as a workbook, and not the output of \
         torch.save: unpack it, or save the sheet as CSV",
    ))
}

/// A file inside a `memory_viz` page.
#[derive(Deserialize)]
struct Embedded<'a> {
    name: String,
    #[serde(borrow)]
    base64: Cow<'a, str>,
}

/// The page's first snapshot, and a note if it has others.
pub(super) fn from_page(input: impl Read) -> Result<(Document, Option<String>), ReadError> {
    const MARKER: &[u8] = b"const local_files = ";
    let page = read_whole(input)?;
    let Some(at) = page.windows(MARKER.len()).position(|text| text == MARKER) else {
        return Err(ReadError::new(
            "this is an HTML page with no snapshot in it: only those of torch.cuda._memory_viz have one",
        ));
    };
    let damaged = |how: &dyn std::fmt::Display| {
        ReadError::new(format!("the memory_viz page is damaged or cut off ({how})"))
    };
    let mut list = serde_json::Deserializer::from_slice(&page[at + MARKER.len()..]);
    let files = Vec::<Embedded<'_>>::deserialize(&mut list);
    let files = files.map_err(|error| damaged(&quote(error.to_string().as_bytes())))?;
    let first = files.first().ok_or_else(|| damaged(&"it lists no file"))?;
    let bytes = (STANDARD.decode(&*first.base64)).map_err(|error| damaged(&error))?;
    let padding = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
    let note = (files.len() > 1).then(|| {
        let (count, name) = (files.len(), quote(first.name.as_bytes()));
        format!("the page holds {count} snapshots, and only the first was read: {name}")
    });
    Ok((pickle::load(&bytes[..bytes.len() - padding])?, note))
}

fn read_whole(input: impl Read) -> Result<Vec<u8>, ReadError> {
    let mut bytes = Vec::new();
    input
        .take(limits::WRAPPER_BYTES + 1)
        .read_to_end(&mut bytes)?;
    match bytes.len() as u64 > limits::WRAPPER_BYTES {
        true => Err(ReadError::over_limit(
            limits::WRAPPER_BYTES >> 30,
            "GiB for a zip archive or a page",
        )),
        false => Ok(bytes),
    }
}
