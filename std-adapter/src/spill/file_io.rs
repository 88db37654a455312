//! Copies between memory and files. Each blocks until it is known good.
//!
//! Memory that the host can touch is read and written in place. Other memory goes
//! through two staging buffers, so that the device's copy of one piece overlaps
//! the file's I/O on the next.

use super::extents::Piece;
use crate::device::Flags;
use crate::{Buffer, Error, Request, Stream, View, ViewMut};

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

/// `None` if the backend has no host memory to offer, or none to spare. Plain memory is slower, but never runs out first.
fn staging(copy_stream: &Stream, pieces: &[Piece]) -> Result<Option<[Buffer; 2]>, Error> {
    if copy_stream.backend().host_memory().is_none() {
        return Ok(None);
    }
    let host = copy_stream.device().host_memory()?;
    let alloc = |first| {
        let lens = pieces
            .iter()
            .skip(first)
            .step_by(2)
            .map(|it| it.front().end);
        let request = Request::new(lens.max().unwrap_or(0));
        (host.default_stream())
            .alloc(request.with_flags(Flags::NEVER_BLOCK | Flags::WAITS_FOR_TURN))
    };
    match alloc(0).and_then(|first| Ok([first, alloc(1)?])) {
        Err(error) if error.is_shortage() || error.is_out_of_memory() => Ok(None),
        buffers => buffers.map(Some),
    }
}

/// Copies from one file to another.
pub(super) fn pass_on(from: &dyn Source, pieces: &[Piece], to: &mut dyn Slot) -> Result<(), Error> {
    let mut bytes = Vec::new();
    pieces.iter().try_for_each(|piece| {
        bytes.resize(piece.front().end as usize, 0);
        from.read(piece.packed, &mut bytes)?;
        to.write(piece.packed, &bytes)
    })
}

pub(super) fn save(
    copy_stream: &Stream,
    from: View<'_>,
    pieces: &[Piece],
    to: &mut dyn Slot,
) -> Result<(), Error> {
    let part = |piece: &Piece| from.view(piece.range.clone());
    if from.tracker.home.backend().host_access().is_some() {
        return (pieces.iter())
            .try_for_each(|piece| to.write(piece.packed, part(piece)?.as_slice()?));
    }
    let Some([mut now, mut next]) = staging(copy_stream, pieces)? else {
        return pieces.iter().try_for_each(|piece| {
            let mut bytes = vec![0; piece.front().end as usize];
            copy_stream.download(&mut bytes, part(piece)?)?;
            to.write(piece.packed, &bytes)
        });
    };
    let mut upcoming = pieces.iter();
    let mut fetch = |into: &mut Buffer| match upcoming.next() {
        Some(piece) => copy_stream.copy(into.view_mut(piece.front())?, part(piece)?),
        None => Ok(()),
    };
    fetch(&mut now)?;
    for piece in pieces {
        let bytes = now.view(piece.front())?.as_slice()?;
        fetch(&mut next)?;
        to.write(piece.packed, bytes)?;
        std::mem::swap(&mut now, &mut next);
    }
    Ok(())
}

pub(super) fn load(
    copy_stream: &Stream,
    read: impl Fn(u64, &mut [u8]) -> Result<(), Error>,
    pieces: &[Piece],
    mut to: ViewMut<'_>,
) -> Result<(), Error> {
    fn part<'a>(to: &'a mut ViewMut<'_>, piece: &Piece) -> Result<ViewMut<'a>, Error> {
        ViewMut::from(to).view_mut(piece.range.clone())
    }
    if to.tracker.home.has_coherent_memory() {
        return (pieces.iter())
            .try_for_each(|piece| read(piece.packed, part(&mut to, piece)?.into_mut_slice()?));
    }
    let Some([mut now, mut next]) = staging(copy_stream, pieces)? else {
        return pieces.iter().try_for_each(|piece| {
            let mut bytes = vec![0; piece.front().end as usize];
            read(piece.packed, &mut bytes)?;
            copy_stream.upload(part(&mut to, piece)?, &bytes)
        });
    };
    let mut send = |ready: Option<&Piece>, staged: &Buffer| match ready {
        Some(piece) => copy_stream.copy(part(&mut to, piece)?, staged.view(piece.front())?),
        None => Ok(()),
    };
    let mut ready = None;
    for piece in pieces {
        // Taken first, since it waits for all that the copy stream has queued.
        let out = now.view_mut(piece.front())?.into_mut_slice()?;
        send(ready.take(), &next)?;
        read(piece.packed, out)?;
        ready = Some(piece);
        std::mem::swap(&mut now, &mut next);
    }
    send(ready, &next)?;
    copy_stream.synchronize()
}
