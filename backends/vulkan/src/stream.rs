//! One stream: a timeline, on which each step waits for the one before.
//!
//! S1. No queue is given a wait for work that the driver doesn't have yet, since that would
//!     hold up every stream on the queue. A host task, and all that comes after it on any
//!     stream, is held back on that stream's worker thread.
//! S2. A step's command buffer, and the timeline that it waits for, are kept until it has ended.

use crate::context::Context;
use crate::lock;
use crate::timeline::{Point, Timeline};
use ash::vk;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use stowmem_core::backend::TaskFn;
use stowmem_core::{BackendError, BackendErrorKind, Error};

pub(crate) enum Work {
    Commands(vk::CommandBuffer),
    Task(TaskFn, *mut c_void),
    Wait(Point),
    /// A wait for a value of the user's own semaphore.
    ForeignWait(vk::Semaphore, u64),
    /// Only the wait for the binds so far, which every step has.
    Nothing,
}

// SAFETY: whoever queues a task promises that it may run on another thread.
unsafe impl Send for Work {}

struct Step {
    work: Work,
    queue: vk::Queue,
    /// The end of the step before. This one signals the next value.
    after: Point,
    binds: Point,
}

impl Step {
    fn can_be_submitted(&self) -> bool {
        match &self.work {
            Work::Task(..) => false,
            Work::Wait(point) => point.is_issued() && self.after.is_issued(),
            _ => self.after.is_issued(),
        }
    }

    /// Hands the step to the driver, or runs it. It blocks only if it can't be submitted.
    fn issue(&self) -> Result<(), Error> {
        match &self.work {
            &Work::Task(task, data) => self.run(task, data)?,
            Work::Wait(point) => point.wait_if_held_back().and_then(|()| self.submit())?,
            _ => self.submit()?,
        }
        self.after.timeline.note_issued(self.after.value + 1);
        Ok(())
    }

    fn run(&self, task: TaskFn, data: *mut c_void) -> Result<(), Error> {
        let Timeline {
            context, semaphore, ..
        } = &*self.after.timeline;
        self.after.wait()?;
        let signal = vk::SemaphoreSignalInfo::default()
            .semaphore(*semaphore)
            .value(self.after.value + 1);
        // SAFETY: the task was promised to be sound whenever it runs.
        context.run_task(|| unsafe { task(data) })?;
        // SAFETY: no later value is pending (S1).
        let signalled = unsafe { context.device().signal_semaphore(&signal) };
        context.check("vkSignalSemaphore", signalled)
    }

    fn submit(&self) -> Result<(), Error> {
        let Timeline {
            context, semaphore, ..
        } = &*self.after.timeline;
        let pair = |point: &Point| (point.timeline.semaphore, point.value);
        let (other, commands) = match &self.work {
            Work::Commands(commands) => (None, std::slice::from_ref(commands)),
            Work::Wait(point) => (Some(pair(point)), &[][..]),
            &Work::ForeignWait(semaphore, value) => (Some((semaphore, value)), &[][..]),
            Work::Task(..) | Work::Nothing => (None, &[][..]),
        };
        let waits = [pair(&self.after), pair(&self.binds)]
            .into_iter()
            .chain(other);
        let (semaphores, values): (Vec<_>, Vec<_>) = waits.filter(|&(_, value)| value > 0).unzip();
        let (signal, next) = ([*semaphore], [self.after.value + 1]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&next);
        let stages = [vk::PipelineStageFlags::ALL_COMMANDS; 3];
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&stages[..semaphores.len()])
            .command_buffers(commands)
            .signal_semaphores(&signal)
            .push_next(&mut values);
        context.refuse_if_ruined()?;
        let _queues = context.lock_queues();
        // SAFETY: the queue is locked, and by S2 the handles outlive the work.
        let submitted =
            unsafe { (context.device()).queue_submit(self.queue, &[info], vk::Fence::null()) };
        context.check("vkQueueSubmit", submitted)
    }
}

pub(crate) struct Stream {
    timeline: Arc<Timeline>,
    binds: Arc<Timeline>,
    queue: vk::Queue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Null until the first commands.
    pool: vk::CommandPool,
    spare: Vec<vk::CommandBuffer>,
    /// What each unfinished step keeps, by the value that it signals (S2).
    kept: VecDeque<(u64, Work)>,
    worker: Option<(Sender<Step>, JoinHandle<()>)>,
}

impl Stream {
    pub fn new(binds: &Arc<Timeline>, queue: vk::Queue) -> Result<Self, Error> {
        Ok(Self {
            timeline: Timeline::new(&binds.context)?,
            binds: binds.clone(),
            queue,
            state: Mutex::default(),
        })
    }

    fn context(&self) -> &Arc<Context> {
        &self.timeline.context
    }

    pub fn tail(&self) -> Point {
        self.timeline.tail()
    }

    /// Queues work, and gives its end.
    pub fn push(&self, work: Work) -> Result<Point, Error> {
        let mut state = lock(&self.state);
        self.retire(&mut state)?;
        self.push_to(&mut state, work)
    }

    fn push_to(&self, state: &mut State, work: Work) -> Result<Point, Error> {
        let kept = match &work {
            &Work::Commands(commands) => Some(Work::Commands(commands)),
            Work::Wait(point) => Some(Work::Wait(point.clone())),
            _ => None,
        };
        let step = Step {
            work,
            queue: self.queue,
            after: self.tail(),
            binds: self.binds.tail(),
        };
        let value = step.after.value + 1;
        if step.can_be_submitted() {
            step.issue()?;
        } else {
            let (steps, _) = match &mut state.worker {
                Some(worker) => worker,
                none => none.insert(start_worker(self.context().clone())?),
            };
            steps
                .send(step)
                .expect("a worker lasts as long as its stream");
        }
        state.kept.extend(kept.map(|work| (value, work)));
        self.timeline.note_queued(value);
        Ok(self.tail())
    }

    /// Lets go of what finished steps kept, unless there is a command buffer to spare anyway.
    fn retire(&self, state: &mut State) -> Result<(), Error> {
        self.context().refuse_if_ruined()?;
        if state.kept.len() <= state.spare.len() {
            return Ok(());
        }
        let finished = self.timeline.poll()?;
        let count = state.kept.partition_point(|&(value, _)| value <= finished);
        for (_, work) in state.kept.drain(..count) {
            if let Work::Commands(commands) = work {
                state.spare.push(commands);
            }
        }
        Ok(())
    }

    /// Queues the commands that `record` records, and gives their end.
    ///
    /// # Safety
    /// They are valid on the stream's queue, and all that they use outlives them.
    pub unsafe fn record(&self, record: impl FnOnce(vk::CommandBuffer)) -> Result<Point, Error> {
        let (context, device) = (self.context(), self.context().device());
        let mut state = lock(&self.state);
        self.retire(&mut state)?;
        let commands = self.take_commands(&mut state)?;
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        // A semaphore orders the device's later work, but doesn't show its writes to the host.
        let to_host = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::MEMORY_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE);
        // SAFETY: the buffer is idle and its pool is locked. If recording fails or unwinds, it is
        // not used again.
        unsafe {
            let begin = vk::CommandBufferBeginInfo::default().flags(once);
            context.check(
                "vkBeginCommandBuffer",
                device.begin_command_buffer(commands, &begin),
            )?;
            record(commands);
            device.cmd_pipeline_barrier(
                commands,
                vk::PipelineStageFlags::ALL_COMMANDS,
                vk::PipelineStageFlags::HOST,
                vk::DependencyFlags::empty(),
                &[to_host],
                &[],
                &[],
            );
            context.check("vkEndCommandBuffer", device.end_command_buffer(commands))?;
        }
        (self.push_to(&mut state, Work::Commands(commands)))
            .inspect_err(|_| state.spare.push(commands))
    }

    fn take_commands(&self, state: &mut State) -> Result<vk::CommandBuffer, Error> {
        if let Some(commands) = state.spare.pop() {
            return Ok(commands);
        }
        let (context, device) = (self.context(), self.context().device());
        if state.pool == vk::CommandPool::null() {
            let info = vk::CommandPoolCreateInfo::default()
                .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
                .queue_family_index(context.handles.queue_family);
            // SAFETY: the family is the device's.
            let pool = unsafe { device.create_command_pool(&info, None) };
            state.pool = context.check("vkCreateCommandPool", pool)?;
        }
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(state.pool)
            .command_buffer_count(1);
        // SAFETY: the pool is locked.
        let commands = unsafe { device.allocate_command_buffers(&info) };
        Ok(context.check("vkAllocateCommandBuffers", commands)?[0])
    }

    /// Blocks until no step is held back any more.
    pub fn stop_worker(&self) {
        if let Some((steps, thread)) = lock(&self.state).worker.take() {
            drop(steps);
            // A task can't unwind, and nothing else there panics.
            let _ = thread.join();
        }
    }
}

fn start_worker(context: Arc<Context>) -> Result<(Sender<Step>, JoinHandle<()>), Error> {
    let (sender, steps) = channel::<Step>();
    let work = move || {
        for step in steps {
            if let Err(error) = step.issue() {
                context.ruin(error);
            }
        }
    };
    let thread = std::thread::Builder::new()
        .name("stowmem-vulkan".into())
        .spawn(work);
    let thread = thread.map_err(|error| {
        let code = error.raw_os_error().unwrap_or(0);
        BackendError::new(
            BackendErrorKind::Failed,
            "starting a thread",
            code,
            "the system refused",
        )
    })?;
    Ok((sender, thread))
}

/// A stream is dropped only once its work has ended.
impl Drop for Stream {
    fn drop(&mut self) {
        self.stop_worker();
        let pool = lock(&self.state).pool;
        // SAFETY: the pool is this stream's, or null, and none of its buffers is pending.
        unsafe { self.context().device().destroy_command_pool(pool, None) };
    }
}
