//! From a file's bytes to its encoding and its decompressed, bounded contents.

use super::{ReadError, limits, wrappers};
use ruzstd::decoding::{
    BlockDecodingStrategy, FrameDecoder,
    errors::{FrameDecoderError, ReadFrameHeaderError},
};
use std::{
    cell::Cell,
    fmt::Display,
    io::{self, BufRead, BufReader, Cursor, Read},
    rc::Rc,
};

/// A file's contents.
pub(super) type Input<'a> = BufReader<Box<dyn Read + 'a>>;

/// What a file's first bytes show it to be.
pub(super) enum Encoding {
    Pickle,
    Zip,
    /// Several pickles, from `torch.save`.
    OldSave,
    /// Anything else. It comes out as UTF-8.
    Text,
}

const BUFFER_BYTES: usize = 64 << 10;

pub(super) fn open<'a>(
    file: impl Read + 'a,
    name: &str,
) -> Result<(Encoding, Input<'a>), ReadError> {
    let stored = Rc::new(Cell::new(0));
    let (start, file) = peek(BufReader::new(Counted(file, Rc::clone(&stored))), 4)?;
    let contents: Box<dyn Read + 'a> = match start[..] {
        [0x28, 0xB5, 0x2F, 0xFD] | [0x50..=0x5F, 0x2A, 0x4D, 0x18] => {
            Box::new(Decompressing("zstd", Zstd::new(file)))
        }
        [0x1F, 0x8B, ..] => Box::new(Decompressing(
            "gzip",
            flate2::bufread::MultiGzDecoder::new(file),
        )),
        _ => Box::new(file),
    };
    let (start, contents) = peek(BufReader::new(contents), 16)?;
    let encoding = encoding_of(&start, name)?;
    let (allowance, contents): (_, Box<dyn Read + 'a>) = match encoding {
        Encoding::Text => {
            let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
            decoder
                .encoding(Some(encoding_rs::UTF_8))
                .bom_override(true);
            (limits::TEXT_ALLOWANCE, Box::new(decoder.build(contents)))
        }
        _ => (limits::PICKLE_ALLOWANCE, Box::new(contents)),
    };
    let bounded = Box::new(Bounded {
        contents,
        stored,
        allowance,
        expanded: 0,
    });
    Ok((encoding, BufReader::with_capacity(BUFFER_BYTES, bounded)))
}

fn encoding_of(start: &[u8], name: &str) -> Result<Encoding, ReadError> {
    let name = name.to_lowercase();
    let stem = name.trim_end_matches(".zst").trim_end_matches(".gz");
    match start {
        [] => Err(ReadError::new("the file is empty")),
        [0x80, _, rest @ ..] if rest.starts_with(wrappers::OLD_SAVE_MAGIC) => Ok(Encoding::OldSave),
        [0x80, ..] => Ok(Encoding::Pickle),
        // A dict or a list, as protocols 0 and 1 begin one.
        [b'(', b'd' | b'l', b'p', b'0', b'\n', ..] | [b'}' | b']', b'q', 0, ..] => {
            Ok(Encoding::Pickle)
        }
        [b'P', b'K', 3, 4, ..] => Ok(Encoding::Zip),
        [b'(' | b'}' | b']' | b'c', ..] if stem.ends_with(".pickle") || stem.ends_with(".pkl") => {
            Ok(Encoding::Pickle)
        }
        _ => Ok(Encoding::Text),
    }
}

/// Whether some of a text was not UTF-8 in the file, and is lost.
pub(super) fn is_garbled(text: &str) -> bool {
    text.contains(char::REPLACEMENT_CHARACTER)
}

/// The first `len` bytes, and a reader that still starts with them.
pub(super) fn peek<R: BufRead>(mut reader: R, len: usize) -> io::Result<(Vec<u8>, impl BufRead)> {
    let mut start = Vec::new();
    reader.by_ref().take(len as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(reader)))
}

/// Counts the bytes as stored.
struct Counted<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        self.1.set(self.1.get() + len as u64);
        Ok(len)
    }
}

/// Enforces the limits on size and expansion.
struct Bounded<R> {
    contents: R,
    stored: Rc<Cell<u64>>,
    allowance: u64,
    expanded: u64,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.contents.read(buffer)?;
        self.expanded += len as u64;
        if self.expanded > limits::FILE_BYTES {
            let gib = limits::FILE_BYTES >> 30;
            return Err(other(format!("the file is over the limit of {gib} GiB")));
        }
        if self.expanded > self.allowance && self.expanded / limits::EXPANSION > self.stored.get() {
            return Err(other(format!(
                "the file expands past the limit of {} times its size; \
                 if that is right, decompress it first",
                limits::EXPANSION
            )));
        }
        Ok(len)
    }
}

/// Says in a decoder's errors what they mean for the user.
struct Decompressing<R>(&'static str, R);

impl<R: Read> Read for Decompressing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(method, decoder) = self;
        decoder
            .read(buffer)
            .map_err(|error| other(format!("the {method} data is damaged or cut off ({error})")))
    }
}

/// Decodes every frame of a zstd file, and verifies their checksums.
struct Zstd<R> {
    file: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn new(file: R) -> Self {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(limits::ZSTD_WINDOW_BYTES);
        Self { file, frame }
    }

    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.init(&mut self.file) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => io::copy(&mut (&mut self.file).take(length.into()), &mut io::sink()).map(drop),
            started => started.map_err(other),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one = BlockDecodingStrategy::UptoBlocks(1);
                let decoded = self.frame.decode_blocks(&mut self.file, one);
                decoded.map_err(other)?;
                continue;
            }
            let written = self.frame.get_checksum_from_data();
            if written.is_some() && written != self.frame.get_calculated_checksum() {
                return Err(other("wrong checksum"));
            }
            if self.file.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.start_frame()?;
        }
        self.frame.read(buffer)
    }
}

fn other(cause: impl Display) -> io::Error {
    io::Error::other(cause.to_string())
}
