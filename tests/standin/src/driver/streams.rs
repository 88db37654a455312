//! Streams and events.
//!
//! S1. A stream is known by its index, which is never reused; each device's default
//!     stream has the device's number. A destroyed stream's handle goes to the next new one.
//! S2. Streams made without the non-blocking flag take turns with the default stream.

use super::capture::Membership;
use super::clock::Clock;
use super::engine::{Action, Queued};
use super::{Answer, NOT_READY, QUEUED, Refusal, State, require};
use crate::Rule;
use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

#[derive(Default)]
pub(super) struct Stream {
    pub device: usize,
    pub is_blocking: bool,
    /// All that its newest work comes after, itself included.
    pub clock: Clock,
    pub queue: VecDeque<Queued>,
    /// How many of its actions have ended.
    pub ended: u64,
    pub capture: Option<Membership>,
}

#[derive(Default)]
pub(super) struct Streams {
    all: Vec<Stream>,
    pub by_handle: HashMap<u64, usize>,
    dead_handles: Vec<u64>,
}

impl Streams {
    pub fn add(&mut self, device: usize, is_blocking: bool) -> usize {
        self.all.push(Stream {
            device,
            is_blocking,
            ..Stream::default()
        });
        self.all.len() - 1
    }
}

impl Deref for Streams {
    type Target = [Stream];
    fn deref(&self) -> &[Stream] {
        &self.all
    }
}

impl DerefMut for Streams {
    fn deref_mut(&mut self) -> &mut [Stream] {
        &mut self.all
    }
}

pub(super) struct Event {
    pub device: usize,
    pub is_timed: bool,
    pub record: Record,
}

#[derive(Clone)]
pub(super) enum Record {
    Never,
    Work(Clock, Arc<OnceLock<Instant>>),
    Captured(Membership),
}

thread_local! {
    /// The thread's own stream on each device.
    static PER_THREAD: Cell<[Option<usize>; 2]> = const { Cell::new([None; 2]) };
}

impl State {
    pub fn stream(&mut self, handle: u64) -> Answer<usize> {
        let stream = match handle {
            0 | 1 => self.bound()?,
            2 => {
                let (device, mut own) = (self.bound()?, PER_THREAD.get());
                let stream = *own[device].get_or_insert_with(|| self.streams.add(device, true));
                PER_THREAD.set(own);
                stream
            }
            _ => *self
                .streams
                .by_handle
                .get(&handle)
                .ok_or(Rule::DeadHandle)?,
        };
        self.check_intact(self.streams[stream].device)
            .map(|()| stream)
    }

    pub fn create_stream(&mut self, flags: u32) -> Answer<u64> {
        require(flags <= 1, Rule::BadArgument)?;
        let stream = self.streams.add(self.bound()?, flags == 0);
        let handle = self
            .streams
            .dead_handles
            .pop()
            .unwrap_or_else(|| self.new_handle());
        self.streams.by_handle.insert(handle, stream);
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, handle: u64) -> Answer {
        let stream = self.stream(handle)?;
        self.streams
            .by_handle
            .remove(&handle)
            .ok_or(Rule::DeadHandle)?;
        self.streams.dead_handles.push(handle);
        self.abandon_capture(stream);
        Ok(())
    }

    /// The streams that this one takes turns with (S2).
    pub fn implicit_partners(&self, stream: usize) -> Vec<usize> {
        let Stream {
            device,
            is_blocking,
            ..
        } = self.streams[stream];
        if stream != device {
            return Vec::from_iter(is_blocking.then_some(device));
        }
        let others = self.streams.iter().enumerate();
        (others.filter(|(_, it)| it.device == device && it.is_blocking))
            .map(|(index, _)| index)
            .collect()
    }

    pub fn push(&mut self, stream: usize, action: Action) -> Answer {
        let mut after = self.streams[stream].clock.clone();
        for partner in self.implicit_partners(stream) {
            self.bar_if_capturing(partner, Rule::CrossedCapture)?;
            after.join(&self.streams[partner].clock);
        }
        let due = Instant::now() + self.lag;
        let target = &mut self.streams[stream];
        target.clock.join(&after);
        target.clock.raise(stream, after.of(stream) + 1);
        target.queue.push_back(Queued { action, after, due });
        QUEUED.notify_all();
        Ok(())
    }

    /// Whether the work has ended, or never will because its device is ruined.
    pub fn has_run(&self, work: &Clock) -> bool {
        work.ticks().all(|(stream, tick)| {
            let stream = &self.streams[stream];
            tick <= stream.ended || self.devices[stream.device].ruined
        })
    }

    /// Tells the host that the work has ended, if it has.
    pub fn learn(&mut self, work: &Clock) -> Answer {
        require(self.has_run(work), NOT_READY)?;
        for (stream, tick) in work.ticks() {
            if tick > self.streams[stream].ended {
                self.check_intact(self.streams[stream].device)?;
            }
        }
        self.known.join(work);
        Ok(())
    }

    /// The stream's work so far, for the host to ask about or wait for.
    pub fn stream_work(&mut self, handle: u64) -> Answer<Clock> {
        let stream = self.stream(handle)?;
        self.bar_if_capturing(stream, Rule::WaitedForCapture)?;
        self.bar_during_capture()?;
        Ok(self.streams[stream].clock.clone())
    }

    pub fn device_work(&mut self) -> Answer<Clock> {
        let (device, mut all) = (self.bound()?, Clock::default());
        for stream in 0..self.streams.len() {
            if self.streams[stream].device == device {
                self.bar_if_capturing(stream, Rule::WaitedForCapture)?;
                all.join(&self.streams[stream].clock);
            }
        }
        Ok(all)
    }

    pub fn event_work(&mut self, handle: u64) -> Answer<Clock> {
        let work = match self.event(handle)?.record.clone() {
            Record::Never => Clock::default(),
            Record::Work(clock, _) => clock,
            Record::Captured(member) => return self.spoil(&member, Rule::WaitedForCapture),
        };
        self.bar_during_capture().map(|()| work)
    }

    pub fn event(&self, handle: u64) -> Answer<&Event> {
        let event = self.events.get(&handle).ok_or(Rule::DeadHandle)?;
        self.check_intact(event.device).map(|()| event)
    }

    pub fn create_event(&mut self, flags: u32) -> Answer<u64> {
        let event = Event {
            device: self.bound()?,
            is_timed: flags & 2 == 0,
            record: Record::Never,
        };
        let handle = self.new_handle();
        self.events.insert(handle, event);
        Ok(handle)
    }

    pub fn record(&mut self, event: u64, stream: u64) -> Answer {
        let stream = self.stream(stream)?;
        require(
            self.event(event)?.device == self.streams[stream].device,
            Rule::WrongDevice,
        )?;
        let record = match self.streams[stream].capture.clone() {
            Some(member) => Record::Captured(member),
            None => {
                let time = Arc::default();
                self.push(stream, Action::Stamp(Arc::clone(&time)))?;
                Record::Work(self.streams[stream].clock.clone(), time)
            }
        };
        self.events.entry(event).and_modify(|it| it.record = record);
        Ok(())
    }

    pub fn wait_event(&mut self, stream: u64, event: u64) -> Answer {
        let stream = self.stream(stream)?;
        match self.event(event)?.record.clone() {
            Record::Never => Ok(()),
            Record::Captured(member) => self.join_capture(stream, member),
            Record::Work(clock, _) => {
                self.bar_if_capturing(stream, Rule::CrossedCapture)?;
                self.streams[stream].clock.join(&clock);
                self.push(stream, Action::Nothing)
            }
        }
    }

    pub fn elapsed_milliseconds(&self, start: u64, end: u64) -> Answer<f32> {
        let time_of = |handle| match self.event(handle)? {
            Event {
                is_timed: true,
                record: Record::Work(_, time),
                ..
            } => time.get().copied().ok_or(NOT_READY),
            _ => Err(Refusal::Code(400)),
        };
        let (start, end) = (time_of(start)?, time_of(end)?);
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}
