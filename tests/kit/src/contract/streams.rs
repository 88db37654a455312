//! The promises of `Streams`.

use super::rig::{Outcome, Rig, Stop, ensure, optional, same};
use std::time::Instant;
use stowmem_core::Error;
use stowmem_core::backend::{EventKind, RawStream, StreamStatus};

type Question<'a> = &'a dyn Fn() -> Result<bool, Error>;

const KINDS: [EventKind; 3] = [EventKind::Ordering, EventKind::Timing, EventKind::Blocking];

pub(super) fn stream_numbers_are_never_reused(rig: &Rig<'_>) -> Outcome {
    let streams = rig.streams()?;
    // SAFETY: the default stream is always live.
    let default = unsafe { streams.stream_status(RawStream::DEFAULT) }?;
    ensure!(
        default == StreamStatus::Running(0),
        "the default stream is {default:?}"
    );
    let mut seen = vec![default, StreamStatus::Capturing];
    for priority in [0, 0, -1, i32::MIN, i32::MAX] {
        let stream = streams.create_stream(priority)?;
        // SAFETY: the stream is live until the last call.
        let (status, again) = unsafe {
            let answers = (
                streams.stream_status(stream)?,
                streams.stream_status(stream)?,
            );
            streams.destroy_stream(stream)?;
            answers
        };
        ensure!(status == again, "a stream was {status:?}, then {again:?}");
        ensure!(!seen.contains(&status), "a new stream is {status:?}");
        seen.push(status);
    }
    Ok(())
}

pub(super) fn a_new_event_is_finished(rig: &Rig<'_>) -> Outcome {
    let (streams, stream) = (rig.streams()?, rig.stream()?);
    for kind in KINDS {
        let event = rig.event(kind)?;
        // SAFETY: the handles are the rig's.
        unsafe {
            ensure!(
                streams.query_event(event)?,
                "a new {kind:?} event is unfinished"
            );
            streams.sync_event(event)?;
            streams.wait_event(stream, event)?;
        }
    }
    Ok(())
}

pub(super) fn a_stream_runs_its_work_in_order(rig: &Rig<'_>) -> Outcome {
    let (copies, stream, memory) = (rig.copies()?, rig.stream()?, rig.memory(64)?);
    // SAFETY: the handles and memory are the rig's, and one stream orders their use.
    unsafe {
        rig.delay(stream)?;
        for step in 0..32 {
            copies.fill(stream, memory + step, step as u8, 32 - step)?;
        }
        copies.copy(stream, memory + 32, memory, 32)?;
        let found = rig.download(stream, memory + 32, 32)?;
        rig.streams()?.sync_stream(stream)?;
        same(&found.to_vec(), &Vec::from_iter(0..32))
    }
}

/// Asks about work in each way that can say that it has ended. `queue` queues the work,
/// and gives a test of whether it has run, once.
fn in_every_way<HasRun: Fn() -> bool>(
    rig: &Rig<'_>,
    mut queue: impl FnMut(RawStream) -> Outcome<HasRun>,
) -> Outcome {
    let streams = rig.streams()?;
    for (kind, stream) in KINDS
        .into_iter()
        .zip([rig.stream()?, RawStream::DEFAULT, rig.stream()?])
    {
        let event = rig.event(kind)?;
        // SAFETY: the handles are the rig's.
        let ways: [(&str, Question<'_>); 5] = unsafe {
            [
                ("query_event", &|| streams.query_event(event)),
                ("query_stream", &|| streams.query_stream(stream)),
                ("sync_event", &|| streams.sync_event(event).map(|()| true)),
                ("sync_stream", &|| {
                    streams.sync_stream(stream).map(|()| true)
                }),
                ("sync_device", &|| streams.sync_device().map(|()| true)),
            ]
        };
        for (way, says_finished) in ways {
            // SAFETY: the handles are the rig's.
            unsafe {
                let has_run = queue(stream)?;
                streams.record_event(event, stream)?;
                ensure!(
                    !says_finished()? || has_run(),
                    "{way} came before the work's end"
                );
                streams.sync_stream(stream)?;
                let is_finished = streams.query_stream(stream)? && streams.query_event(event)?;
                ensure!(is_finished, "work is unfinished after a wait for it");
                ensure!(has_run(), "work has not run once after a wait for it");
            }
        }
    }
    Ok(())
}

pub(super) fn nothing_is_reported_finished_early(rig: &Rig<'_>) -> Outcome {
    in_every_way(rig, |stream| {
        // SAFETY: the stream is the rig's.
        let runs = unsafe { rig.slow_task(stream) }?;
        Ok(move || runs.count() == 1)
    })
}

/// Needs no host tasks, since the bytes themselves show whether the work has run.
pub(super) fn work_reported_finished_has_left_its_bytes(rig: &Rig<'_>) -> Outcome {
    let (copies, memory) = (rig.copies()?, rig.memory(64)?);
    let mut byte = 0;
    in_every_way(rig, |stream| {
        byte += 1;
        // SAFETY: the stream and the memory are the rig's, and the last use has ended.
        let found = unsafe {
            rig.delay(stream)?;
            copies.fill(stream, memory, byte, 64)?;
            rig.download(stream, memory, 64)?
        };
        let expected = [byte; 64];
        // SAFETY: it is asked only once the backend has said that the work has ended.
        Ok(move || unsafe { found.to_vec() } == expected)
    })
}

pub(super) fn a_wait_outlives_the_event_that_it_was_for(rig: &Rig<'_>) -> Outcome {
    let (streams, copies, memory) = (rig.streams()?, rig.copies()?, rig.memory(64)?);
    let (writer, reader, idle) = (rig.stream()?, rig.stream()?, rig.stream()?);
    let event = streams.create_event(EventKind::Ordering)?;
    // SAFETY: the handles are live, and the wait orders the two uses of the memory.
    unsafe {
        rig.write(memory, &[0; 64])?;
        rig.delay(writer)?;
        copies.fill(writer, memory, 1, 32)?;
        streams.record_event(event, writer)?;
        streams.wait_event(reader, event)?;
        streams.record_event(event, idle)?;
        streams.destroy_event(event)?;
        copies.copy(reader, memory + 32, memory, 32)?;
        // A wait for the whole device might run the writer first, with or without the event.
        let found = rig.download(reader, memory, 64)?;
        streams.sync_stream(reader)?;
        same(&found.to_vec(), &[1; 64])
    }
}

pub(super) fn waits_for_its_family(waiter: &Rig<'_>, other: &Rig<'_>) -> Outcome {
    let (ours, theirs) = (waiter.streams()?, other.streams()?);
    if ours.event_family().is_none() || ours.event_family() != theirs.event_family() {
        return Err(Stop::Lacks("a shared event family"));
    }
    let (waiting, working) = (waiter.stream()?, other.stream()?);
    for kind in KINDS {
        let event = other.event(kind)?;
        // SAFETY: the handles are the rigs', and the family says that the event may cross.
        let runs = unsafe {
            let runs = other.slow_task(working)?;
            theirs.record_event(event, working)?;
            ours.wait_event(waiting, event)?;
            ours.sync_stream(waiting)?;
            runs
        };
        ensure!(
            runs.count() == 1,
            "a stream passed the other backend's {kind:?} event"
        );
    }
    Ok(())
}

pub(super) fn a_destroyed_stream_finishes_its_work(rig: &Rig<'_>) -> Outcome {
    let (streams, copies, memory) = (rig.streams()?, rig.copies()?, rig.memory(64)?);
    let event = rig.event(EventKind::Ordering)?;
    for (byte, by_event) in [(2, true), (3, false)] {
        let stream = streams.create_stream(0)?;
        // SAFETY: the stream is live until it is destroyed, and its work is waited for.
        unsafe {
            rig.delay(stream)?;
            copies.fill(stream, memory, byte, 64)?;
            let found = rig.download(stream, memory, 64)?;
            streams.record_event(event, stream)?;
            streams.destroy_stream(stream)?;
            match by_event {
                true => streams.sync_event(event)?,
                false => streams.sync_device()?,
            }
            same(&found.to_vec(), &[byte; 64])?;
        }
    }
    Ok(())
}

/// A simulated device has a clock of its own, so the time is held only to making sense.
pub(super) fn timing_events_span_their_work(rig: &Rig<'_>) -> Outcome {
    let (streams, stream, began) = (rig.streams()?, rig.stream()?, Instant::now());
    let mut events = Vec::new();
    for _ in 0..3 {
        let event = rig.event(EventKind::Timing)?;
        // SAFETY: the handles are the rig's.
        unsafe {
            rig.delay(stream)?;
            streams.record_event(event, stream)?;
        }
        events.push(event);
    }
    rig.settle()?;
    // SAFETY: the events are the rig's, and finished.
    let since_first = |event| optional(unsafe { streams.elapsed(events[0], event) });
    let (part, whole) = (since_first(events[1])?, since_first(events[2])?);
    let is_sensible = part <= whole && whole.as_secs() <= began.elapsed().as_secs() + 1;
    ensure!(
        is_sensible,
        "part of the work took {part:?}, and all of it {whole:?}"
    );
    Ok(())
}
