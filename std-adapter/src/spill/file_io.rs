//! Copies between memory and files. Each blocks until it is known good.
//!
//! Memory that the host can touch is read and written in place. Other memory goes
//! through two staging buffers, so that the device's copy of one piece overlaps
//! the file's I/O on the next.

use crate::{Buffer, Device, Error, MIB, Request, Stream, View, ViewMut};
use std::ops::Range;
use stowmem_core::internal::spill_full;

/// A file is written and read in these same pieces.
const PIECE_BYTES: u64 = 4 * MIB;

/// Bytes in a file.
pub(crate) trait Source: Send + Sync {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error>;
}

/// Room in a file. A read gives back what one write wrote, or fails.
pub(crate) trait Slot: Source {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error>;
}

pub(crate) trait Space: Send + Sync {
    fn allocate(&self, len: u64) -> Result<Box<dyn Slot>, Error>;
}

fn pieces(len: u64) -> impl Iterator<Item = Range<u64>> {
    (0..len)
        .step_by(PIECE_BYTES as usize)
        .map(move |start| start..len.min(start + PIECE_BYTES))
}

fn front(piece: &Range<u64>) -> Range<u64> {
    0..piece.end - piece.start
}

/// Allocates from a pool of host memory. If that is full, the error doesn't blame the device.
pub(super) fn alloc_in_host(host: &Device, request: Request<'_>) -> Result<Buffer, Error> {
    (host.default_stream().alloc(request)).map_err(|error| match error {
        Error::DeviceFull { .. } | Error::NeverFits { .. } | Error::Fragmented { .. } => {
            spill_full("host memory", request.len())
        }
        _ => error,
    })
}

/// `None` if the backend has no host memory to offer.
fn staging(copy_stream: &Stream, len: u64) -> Result<Option<[Buffer; 2]>, Error> {
    if copy_stream.backend().host_memory().is_none() {
        return Ok(None);
    }
    let host = copy_stream.device().host_memory()?;
    let piece = |len: u64| alloc_in_host(&host, len.min(PIECE_BYTES).into());
    Ok(Some([piece(len)?, piece(len.saturating_sub(PIECE_BYTES))?]))
}

pub(super) fn save(copy_stream: &Stream, from: View<'_>, to: &mut dyn Slot) -> Result<(), Error> {
    if from.tracker.home.backend().host_access().is_some() {
        let bytes = from.as_slice::<u8>()?.chunks(PIECE_BYTES as usize);
        return (pieces(from.len()).zip(bytes))
            .try_for_each(|(piece, bytes)| to.write(piece.start, bytes));
    }
    let Some([mut now, mut next]) = staging(copy_stream, from.len())? else {
        return pieces(from.len()).try_for_each(|piece| {
            let mut bytes = vec![0; front(&piece).end as usize];
            copy_stream.download(&mut bytes, from.view(piece.clone())?)?;
            to.write(piece.start, &bytes)
        });
    };
    let mut upcoming = pieces(from.len());
    let mut fetch = |into: &mut Buffer| match upcoming.next() {
        Some(piece) => copy_stream.copy(into.view_mut(front(&piece))?, from.view(piece)?),
        None => Ok(()),
    };
    fetch(&mut now)?;
    for piece in pieces(from.len()) {
        let bytes = now.view(front(&piece))?.as_slice()?;
        fetch(&mut next)?;
        to.write(piece.start, bytes)?;
        std::mem::swap(&mut now, &mut next);
    }
    Ok(())
}

pub(super) fn load(
    copy_stream: &Stream,
    from: &dyn Source,
    mut to: ViewMut<'_>,
) -> Result<(), Error> {
    let len = to.len();
    if to.tracker.home.has_coherent_memory() {
        let bytes = to.into_mut_slice::<u8>()?.chunks_mut(PIECE_BYTES as usize);
        return (pieces(len).zip(bytes)).try_for_each(|(piece, out)| from.read(piece.start, out));
    }
    let Some([mut now, mut next]) = staging(copy_stream, len)? else {
        return pieces(len).try_for_each(|piece| {
            let mut bytes = vec![0; front(&piece).end as usize];
            from.read(piece.start, &mut bytes)?;
            copy_stream.upload(ViewMut::from(&mut to).view_mut(piece)?, &bytes)
        });
    };
    let mut send = |ready: Option<Range<u64>>, staged: &Buffer| match ready {
        Some(piece) => {
            let bytes = staged.view(front(&piece))?;
            copy_stream.copy(ViewMut::from(&mut to).view_mut(piece)?, bytes)
        }
        None => Ok(()),
    };
    let mut ready = None;
    for piece in pieces(len) {
        // Taken first, since it waits for all that the copy stream has queued.
        let out = now.view_mut(front(&piece))?.into_mut_slice()?;
        send(ready.take(), &next)?;
        from.read(piece.start, out)?;
        ready = Some(piece);
        std::mem::swap(&mut now, &mut next);
    }
    send(ready, &next)?;
    copy_stream.synchronize()
}
