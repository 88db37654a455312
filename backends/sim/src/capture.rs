//! Capture and graphs. As on CUDA, a barred call spoils the capture, and a stream
//! that waits for one of its events joins it. A graph runs in the order captured.

use crate::queues::Job;
use crate::state::State;
use crate::violation::Rule;
use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use stowmem_core::Error;
use stowmem_core::backend::{RawEvent, RawGraph, RawStream};

pub(crate) struct Capture {
    pub(crate) serial: u64,
    pub(crate) jobs: Vec<Job>,
    /// Stream numbers, with the one that began it first.
    streams: Vec<u64>,
    spoiled: bool,
}

#[derive(Default)]
pub(crate) struct Captures {
    open: Vec<Capture>,
    pub(crate) graphs: BTreeMap<u64, Vec<Job>>,
}

impl Captures {
    pub(crate) fn of(&mut self, stream: u64) -> Option<&mut Capture> {
        self.open
            .iter_mut()
            .find(|capture| capture.streams.contains(&stream))
    }

    fn by_serial(&mut self, serial: u64) -> Option<&mut Capture> {
        self.open
            .iter_mut()
            .find(|capture| capture.serial == serial)
    }
}

impl State {
    /// Refuses a barred call, and spoils the capture if it is still open.
    pub(crate) fn spoil(&mut self, serial: u64, subject: u64, detail: &'static str) -> Error {
        if let Some(capture) = self.captures.by_serial(serial) {
            capture.spoiled = true;
        }
        self.log.refuse(Rule::IllegalInCapture, subject, detail)
    }

    /// The number of a live stream, for a call that capture bars.
    pub(crate) fn uncaptured(&mut self, handle: RawStream) -> Result<u64, Error> {
        let number = self.stream(handle)?;
        match self.captures.of(number).map(|capture| capture.serial) {
            Some(serial) => Err(self.spoil(serial, handle.0, "the stream is being captured")),
            None => Ok(number),
        }
    }

    pub(crate) fn sync_device(&mut self) -> Result<(), Error> {
        if !self.captures.open.is_empty() {
            self.captures
                .open
                .iter_mut()
                .for_each(|capture| capture.spoiled = true);
            return Err(self
                .log
                .refuse(Rule::IllegalInCapture, 0, "a stream is being captured"));
        }
        self.finish_through(u64::MAX);
        Ok(())
    }

    pub(crate) fn join_capture(
        &mut self,
        stream: u64,
        serial: u64,
        event: RawEvent,
    ) -> Result<(), Error> {
        match self.captures.by_serial(serial) {
            Some(capture) if stream != 0 => {
                capture.streams.push(stream);
                Ok(())
            }
            _ => Err(self.spoil(serial, event.0, "the event was recorded in a capture")),
        }
    }

    pub(crate) fn begin_capture(&mut self, handle: RawStream) -> Result<(), Error> {
        let number = self.uncaptured(handle)?;
        if number == 0 {
            return Err(self.log.refuse(
                Rule::IllegalInCapture,
                0,
                "the default stream can't be captured",
            ));
        }
        let serial = self.handles.serial();
        self.captures.open.push(Capture {
            serial,
            jobs: Vec::new(),
            streams: vec![number],
            spoiled: false,
        });
        Ok(())
    }

    /// Ends the capture even if the call was not `admitted`.
    pub(crate) fn end_capture(
        &mut self,
        handle: RawStream,
        admitted: Result<(), Error>,
    ) -> Result<RawGraph, Error> {
        let number = self.stream(handle)?;
        let index = self
            .captures
            .open
            .iter()
            .position(|capture| capture.streams[0] == number);
        let capture = index.map(|index| self.captures.open.swap_remove(index));
        admitted?;
        let Some(capture) = capture else {
            return Err(self.log.refuse(
                Rule::IllegalInCapture,
                handle.0,
                "no capture began on the stream",
            ));
        };
        if capture.spoiled {
            return Err(self.log.failure("a barred call spoiled the capture"));
        }
        self.captures.graphs.insert(capture.serial, capture.jobs);
        Ok(RawGraph(capture.serial))
    }

    pub(crate) fn graph(&mut self, graph: RawGraph) -> Result<&[Job], Error> {
        let jobs = self.captures.graphs.get(&graph.0).map(Vec::as_slice);
        jobs.ok_or_else(|| {
            self.log
                .refuse(Rule::DeadHandle, graph.0, "not a live graph")
        })
    }

    pub(crate) fn launch(&mut self, graph: RawGraph, stream: RawStream) -> Result<(), Error> {
        self.stream(stream)?;
        let jobs = self.graph(graph)?.to_vec();
        jobs.into_iter()
            .try_for_each(|job| self.submit(stream, job))
    }
}
