//! Stream and event handles.
//!
//! A stream gets the lowest free handle, so a destroyed stream's handle soon
//! names another. Event handles are never reused, so a dead one is always caught.

use crate::queues::{Clock, Job, Point, Queue};
use crate::state::State;
use crate::violation::Rule;
use alloc::collections::BTreeMap;
use core::time::Duration;
use stowmem_core::Error;
use stowmem_core::backend::{EventKind, RawEvent, RawStream, StreamStatus};

const FIRST_STREAM_HANDLE: u64 = 0x100;

#[derive(Clone)]
pub(crate) enum Recorded {
    Never,
    At {
        point: Point,
        after: Clock,
    },
    /// In the capture with this serial number.
    Captured(u64),
}

#[derive(Clone)]
pub(crate) struct Event {
    kind: EventKind,
    recorded: Recorded,
}

#[derive(Default)]
pub(crate) struct Handles {
    /// From each handle to its stream's number.
    pub(crate) streams: BTreeMap<u64, u64>,
    pub(crate) events: BTreeMap<u64, Event>,
    last_serial: u64,
}

impl Handles {
    /// A number that is given once, and is not 0.
    pub(crate) fn serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}

impl State {
    /// The number of a live stream.
    pub(crate) fn stream(&mut self, handle: RawStream) -> Result<u64, Error> {
        if handle == RawStream::DEFAULT {
            return Ok(0);
        }
        let number = self.handles.streams.get(&handle.0).copied();
        number.ok_or_else(|| {
            self.log
                .refuse(Rule::DeadHandle, handle.0, "not a live stream")
        })
    }

    pub(crate) fn create_stream(&mut self) -> RawStream {
        let mut handle = FIRST_STREAM_HANDLE;
        while self.handles.streams.contains_key(&handle) {
            handle += 1;
        }
        let number = self.handles.serial();
        self.handles.streams.insert(handle, number);
        self.queues.by_number.insert(number, Queue::default());
        RawStream(handle)
    }

    pub(crate) fn destroy_stream(&mut self, handle: RawStream) -> Result<(), Error> {
        let number = self.uncaptured(handle)?;
        if self.handles.streams.remove(&handle.0).is_none() {
            return Err(self.log.refuse(
                Rule::DeadHandle,
                handle.0,
                "the default stream can't be destroyed",
            ));
        }
        self.queues.by_number.entry(number).or_default().destroyed = true;
        self.queues.retire(number);
        Ok(())
    }

    pub(crate) fn status(&mut self, handle: RawStream) -> Result<StreamStatus, Error> {
        let number = self.stream(handle)?;
        Ok(match self.captures.of(number) {
            Some(_) => StreamStatus::Capturing,
            None => StreamStatus::Running(number),
        })
    }

    /// What a query or host wait on the stream is about.
    pub(crate) fn stream_point(&mut self, handle: RawStream) -> Result<Point, Error> {
        let number = self.uncaptured(handle)?;
        Ok(self.queues.tail(number))
    }

    pub(crate) fn create_event(&mut self, kind: EventKind) -> RawEvent {
        let handle = self.handles.serial();
        self.handles.events.insert(
            handle,
            Event {
                kind,
                recorded: Recorded::Never,
            },
        );
        RawEvent(handle)
    }

    pub(crate) fn event(&mut self, handle: RawEvent) -> Result<&mut Event, Error> {
        let event = self.handles.events.get_mut(&handle.0);
        event.ok_or_else(|| {
            self.log
                .refuse(Rule::DeadHandle, handle.0, "not a live event")
        })
    }

    pub(crate) fn record(&mut self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
        let number = self.stream(stream)?;
        let recorded = match self.captures.of(number) {
            Some(capture) => Recorded::Captured(capture.serial),
            None => Recorded::At {
                point: self.queues.tail(number),
                after: self.queues.by_number[&number].clock.clone(),
            },
        };
        self.event(event)?.recorded = recorded;
        Ok(())
    }

    /// What a query or host wait on the event is about.
    pub(crate) fn event_point(&mut self, event: RawEvent) -> Result<Point, Error> {
        match self.event(event)?.recorded {
            Recorded::Never => Ok(Point { stream: 0, tick: 0 }),
            Recorded::At { point, .. } => Ok(point),
            Recorded::Captured(serial) => {
                Err(self.spoil(serial, event.0, "the event was recorded in a capture"))
            }
        }
    }

    pub(crate) fn wait_event(&mut self, stream: RawStream, event: RawEvent) -> Result<(), Error> {
        let number = self.stream(stream)?;
        let capture = self.captures.of(number).map(|capture| capture.serial);
        match (self.event(event)?.recorded.clone(), capture) {
            (Recorded::Never, _) => Ok(()),
            (Recorded::Captured(theirs), Some(ours)) if theirs == ours => Ok(()),
            (_, Some(ours)) => {
                Err(self.spoil(ours, event.0, "the event is from outside the capture"))
            }
            (Recorded::Captured(theirs), None) => self.join_capture(number, theirs, event),
            (Recorded::At { point, after }, None) => {
                if !self.queues.is_finished(point) {
                    self.queues.push(number, Job::Wait(point), &after);
                    self.catch_up();
                }
                Ok(())
            }
        }
    }

    /// One microsecond for each step between the two recordings.
    pub(crate) fn elapsed(&mut self, start: RawEvent, end: RawEvent) -> Result<Duration, Error> {
        let mut tick_of = |handle| {
            let point = self.event_point(handle)?;
            let event = self.event(handle)?;
            if event.kind != EventKind::Timing || matches!(event.recorded, Recorded::Never) {
                return Err(self.log.failure("not a recorded timing event"));
            }
            if !self.queues.is_finished(point) {
                return Err(self.log.failure("the event has not finished"));
            }
            Ok(point.tick)
        };
        let (start, end) = (tick_of(start)?, tick_of(end)?);
        Ok(Duration::from_micros(end.saturating_sub(start)))
    }
}
