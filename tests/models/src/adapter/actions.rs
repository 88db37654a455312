//! What a step can do. Each action leaves the model true wherever it fails or unwinds.

use super::item::{Item, Memory, PARTS, Part};
use super::{CAPACITY, Captured, FIRST_BORROWED, World};
use crate::{overlap, size};
use stowmem::core::backend::Streams;
use stowmem::sim::Call;
use stowmem::{
    Budget, ClassPool, Contents, Error, EventKind, PinSet, Request, ScratchStack, Spillable,
    Stream, Tier,
};

/// The tag of sparse buffers, and of the others that keep their address.
pub(super) const SLEEPERS: &str = "sleepers";

/// A step's arguments.
pub(super) struct Step {
    pub stream: Stream,
    /// The stream's index.
    pub at: usize,
    pub part: usize,
    /// Less than 16.
    pub how: u8,
    pub a: u8,
    pub b: u8,
}

pub(super) type Outcome = Result<(), Error>;
type Action = fn(&mut World, &Step) -> Outcome;

macro_rules! actions {
    ($($action:ident $weight:literal,)*) => {
        /// The name of each kind of step, as often as a random script takes it.
        pub const ACTIONS: &[(&str, u8)] = &[$((stringify!($action), $weight)),*];
        const DOERS: &[Action] = &[$(World::$action),*];
    };
}

actions! {
    alloc 8, alloc_spillable 6, alloc_sparse 1, alloc_raw 2, free 11, free_raw 2,
    fill 6, copy 3, work 3, verify 2, resize 1, convert 1, pin 2, relocate 3, sleep 1,
    back 2, capture 1, launch 2, advance 1, trim 1, renew_stream 1,
    group 1, crowd 1, scratch 1, signal 1,
    reserve 6, squeeze 2, alloc_async 4, start_moves 3, start_pin 2, finished 1,
}

/// The action that a step's first byte names.
pub(super) fn of(kind: u8) -> (&'static str, Action) {
    let actions = ACTIONS.iter().zip(DOERS);
    let weighted = actions
        .flat_map(|(&(name, weight), &action)| std::iter::repeat_n((name, action), weight.into()));
    weighted.cycle().nth(kind.into()).unwrap()
}

/// Gives the index of the item that `byte` chooses among those that match, or ends the action.
macro_rules! choose {
    ($world:ident, $byte:expr, $kind:pat) => {{
        let matching = |&index: &usize| matches!($world.items[index].memory, $kind);
        let indices: Vec<_> = (0..$world.items.len()).filter(matching).collect();
        match usize::from($byte).checked_rem(indices.len()) {
            Some(nth) => indices[nth],
            None => return Ok(()),
        }
    }};
}

impl Step {
    pub fn request<'a>(&self, most: u64, tenant: &'a Budget) -> Request<'a> {
        let request = Request::new(size(most, self.a));
        match self.how {
            0..=2 => request.budget(tenant),
            3 => request.zeroed(),
            4 => request.align(self.align()),
            5 => request.never_block(),
            6 => request.long_lived(),
            7 => request.tag("tag"),
            _ => request,
        }
    }

    /// Its stream, unless that is borrowed, and so can't be left with a worker.
    pub fn kept_stream(&self, world: &World) -> Stream {
        world.streams[self.at % FIRST_BORROWED].clone()
    }

    fn align(&self) -> u64 {
        256 << if self.how == 4 { self.b % 9 } else { 0 }
    }
}

impl Item {
    pub(super) fn spillable(&self) -> &Spillable {
        match &self.memory {
            Memory::Spillable(buffer, _) => buffer,
            _ => unreachable!("it was chosen as spillable"),
        }
    }
}

impl World {
    pub(super) fn choose_spillable(&self, byte: u8) -> Option<usize> {
        let is_spillable =
            |&index: &usize| matches!(self.items[index].memory, Memory::Spillable(..));
        let indices = (0..self.items.len()).filter(is_spillable);
        indices.cycle().nth(byte.into())
    }

    /// Takes in what `step` allocated, and fills what is unknown of it.
    pub(super) fn admit(&mut self, step: &Step, memory: Memory, len: u64, part: Part) -> Outcome {
        let zeroed = step.how == 3;
        let is_zero = zeroed && part == Part::Unknown;
        self.next_id += 1;
        self.counts.add("allocations", true);
        self.items.push(Item {
            id: self.next_id,
            memory,
            len,
            align: step.align(),
            charged: step.how <= 2,
            zeroed,
            parts: [if is_zero { Part::Filled(0) } else { part }; PARTS],
        });
        let last = self.items.len() - 1;
        (0..PARTS)
            .filter(|_| part == Part::Unknown && !zeroed)
            .try_for_each(|part| self.fill_part(step, last, part))
    }

    pub(super) fn fill_part(&mut self, step: &Step, index: usize, part: usize) -> Outcome {
        let byte = step.b.wrapping_add(part as u8);
        self.items[index].write(&step.stream, part, |view| {
            step.stream.fill(view, byte).map(|()| Part::Filled(byte))
        })
    }

    fn alloc(&mut self, step: &Step) -> Outcome {
        let (waits, host_waits) = (self.sim.calls(Call::WaitEvent), self.sim.host_waits());
        let outcome = step.stream.alloc(step.request(CAPACITY / 2, &self.tenant));
        let has_blocked = self.sim.host_waits() > host_waits;
        assert!(step.how != 5 || !has_blocked, "a request blocked");
        assert!(step.how == 5 || !matches!(outcome, Err(Error::WouldBlock { .. })));
        let buffer = outcome?;
        let (range, len) = (
            buffer.address()..buffer.address() + buffer.len(),
            buffer.len(),
        );
        let from_another =
            |(freed, by): &(_, u64)| overlap(freed, &range) && *by != step.stream.id();
        let has_waited = self.sim.calls(Call::WaitEvent) > waits;
        (self.counts).add("reuse across streams", self.freed.iter().any(from_another));
        self.counts.add("reuse behind a wait", has_waited);
        self.freed.retain(|(freed, _)| !overlap(freed, &range));
        self.admit(step, Memory::Plain(buffer), len, Part::Unknown)
    }

    fn alloc_spillable(&mut self, step: &Step) -> Outcome {
        let mut request = step.request(CAPACITY / 8, &self.tenant);
        if step.part == 0 && self.has_pages {
            request = request.keep_address().tag(SLEEPERS);
        }
        let (buffer, part) = match step.b {
            0..32 => (step.stream.spillable_zeros(request)?, Part::Filled(0)),
            _ => (step.stream.alloc_spillable(request)?, Part::Unknown),
        };
        let len = buffer.len();
        self.admit(step, Memory::Spillable(buffer, Vec::new()), len, part)
    }

    fn alloc_sparse(&mut self, step: &Step) -> Outcome {
        if !self.has_pages {
            return Ok(());
        }
        let buffer =
            (step.stream).alloc_sparse(step.request(CAPACITY, &self.tenant).tag(SLEEPERS))?;
        let len = buffer.len();
        let memory = match step.part {
            0 | 1 => Memory::Sparse(buffer),
            _ => Memory::SpillableSparse(buffer.into_spillable().map_err(|it| it.error)?),
        };
        self.admit(step, memory, len, Part::Unbacked)
    }

    fn alloc_raw(&mut self, step: &Step) -> Outcome {
        let len = size(CAPACITY / 4, step.a);
        let address = step.stream.alloc_raw(len)?;
        self.sim.work(step.stream.raw(), address, len);
        self.addresses.push(address..address + len);
        Ok(())
    }

    fn free(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, _);
        let item = self.items.remove(index);
        let Memory::Plain(buffer) = item.memory else {
            return Ok(());
        };
        let address = buffer.address();
        // The last work on it is this stream's, so that reuse by another can be told.
        if step.how.is_multiple_of(2) {
            (self.sim).read_only_work(step.stream.raw(), step.stream.reads(&buffer)?, item.len);
            (self.freed).push((address..address + item.len, step.stream.id()));
        }
        match step.part {
            0 => step.stream.free(buffer),
            // SAFETY: the address is out, and ours.
            1 => unsafe { step.stream.free_raw(buffer.into_raw(), item.len) }.unwrap(),
            _ => drop(buffer),
        }
        Ok(())
    }

    fn free_raw(&mut self, step: &Step) -> Outcome {
        let Some(index) = usize::from(step.a).checked_rem(self.addresses.len()) else {
            return Ok(());
        };
        let range = self.addresses[index].clone();
        if step.how < 4 {
            return step.stream.record_raw_use(range.start);
        }
        self.addresses.remove(index);
        let hint = [range.end - range.start, step.b.into()][step.part / 3];
        // SAFETY: the address is out, and ours.
        unsafe { step.stream.free_raw(range.start, hint) }.unwrap();
        Ok(())
    }

    fn fill(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, _);
        self.fill_part(step, index, step.part)
    }

    fn copy(&mut self, step: &Step) -> Outcome {
        let indices = [choose!(self, step.a, _), choose!(self, step.b, _)];
        let Ok([to, from]) = self.items.get_disjoint_mut(indices) else {
            return Ok(());
        };
        if to.len > from.len {
            std::mem::swap(to, from);
        }
        let held = from.parts[step.part];
        from.read(&step.stream, step.part, |source| {
            to.write(&step.stream, step.part, |target| {
                let (wanted, len) = (target.len(), target.len().min(source.len()));
                (step.stream).copy(target.view_mut(..len)?, source.view(..len)?)?;
                Ok(if len == wanted { held } else { Part::Unknown })
            })
        })
    }

    /// A kernel of the caller's own, which changes no byte.
    fn work(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, _);
        let (item, sim, stream) = (&mut self.items[index], &self.sim, &step.stream);
        let held = item.parts[step.part];
        if step.how < 4 {
            return item.write(stream, step.part, |view| {
                let len = view.len();
                sim.work(stream.raw(), stream.writes(view)?, len);
                Ok(held)
            });
        }
        item.read(stream, step.part, |view| {
            sim.read_only_work(stream.raw(), stream.reads(view)?, view.len());
            Ok(())
        })
    }

    fn verify(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, _);
        self.items[index].verify(&step.stream, step.part)
    }

    fn resize(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, Memory::Plain(_));
        let (item, len) = (&mut self.items[index], size(CAPACITY / 2, step.b));
        let (kept, first) = (item.range(0).end, item.parts[0]);
        if let Memory::Plain(buffer) = &mut item.memory {
            step.stream.resize(buffer, len)?;
        }
        self.graphs.retain(|captured| captured.item != item.id);
        (item.len, item.parts) = (len, [Part::Unknown; PARTS]);
        if item.range(0).end <= kept {
            item.parts[0] = first;
        }
        Ok(())
    }

    fn convert(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, Memory::Plain(_) | Memory::Sparse(_));
        let mut item = self.items.remove(index);
        // The tiers may be too full for more, and a sleeper may find no room to wake.
        item.memory = match item.memory {
            Memory::Plain(buffer) => (buffer.into_spillable()).map_or_else(
                |it| Memory::Plain(it.value),
                |it| Memory::Spillable(it, Vec::new()),
            ),

            Memory::Sparse(buffer) => (buffer.into_spillable())
                .map_or_else(|it| Memory::Sparse(it.value), Memory::SpillableSparse),
            other => other,
        };
        self.graphs.retain(|captured| captured.item != item.id);
        self.items.push(item);
        let last = self.items.len() - 1;
        self.items[last].verify(&step.stream, step.part)
    }

    /// Takes a pin, alone or in a set, and keeps it; or lets an item's pins go.
    fn pin(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, Memory::Spillable(..));
        let other = choose!(self, step.b, Memory::Spillable(..));
        let buffer = self.items[index].spillable();
        let set = PinSet::new()
            .read(buffer)
            .read(self.items[other].spillable());
        let pin = match step.how {
            0..6 => None,
            6..8 => Some(buffer.try_pin(&step.stream)?),
            8..12 => Some(set.pin(&step.stream)?.reads.remove(0)),
            _ => Some(buffer.pin(&step.stream)?),
        };
        if let Memory::Spillable(_, pins) = &mut self.items[index].memory {
            match pin.map(|pin| (pin.address(), pin)) {
                Some((address, pin)) => pins.push((pin, address)),
                None => pins.clear(),
            }
        }
        Ok(())
    }

    fn relocate(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, Memory::Spillable(..));
        let item = &mut self.items[index];
        let tier = [Tier::Device, Tier::Host, Tier::File, Tier::File][step.part];
        let outcome = match step.how {
            0 => item.spillable().discard(),
            _ => item.spillable().move_to(tier),
        };
        match outcome {
            Err(Error::Pinned) => assert!(item.is_pinned()),
            Err(Error::InvalidArgument(_)) => assert_eq!(self.lacking_tier, Some(tier)),
            Ok(()) if step.how == 0 => item.parts = [Part::Filled(0); PARTS],
            outcome => return outcome,
        }
        Ok(())
    }

    fn sleep(&mut self, step: &Step) -> Outcome {
        if !self.has_pages {
            return Ok(());
        }
        let sleepers = self
            .items
            .iter()
            .filter(|item| item.paged_ranges().is_some() && item.parts != [Part::Unbacked; PARTS]);
        if step.how < 6 {
            self.device.wake(SLEEPERS)?;
            let are_awake = sleepers.clone().all(|item| item.resident_len() > 0);
            assert!(are_awake || !self.waiters.is_empty());
            return Ok(());
        }
        match self.device.sleep(SLEEPERS, Contents::Keep) {
            Err(Error::Pinned) => assert!(sleepers.clone().any(Item::is_pinned)),
            Ok(_) => {
                assert!(sleepers.clone().all(|item| item.resident_len() == 0));
                assert_eq!(self.pool.held_bytes(), 0);
                let has_sparse = sleepers
                    .clone()
                    .any(|item| matches!(item.memory, Memory::Sparse(_)));
                self.counts.add("sleeps of a sparse buffer", has_sparse);
                self.counts
                    .add("sleeps of a graph pool", !self.graphs.is_empty());
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Backs a part of a sparse buffer, or releases it.
    fn back(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, Memory::Sparse(_) | Memory::SpillableSparse(_));
        let item = &mut self.items[index];
        let (range, part) = (item.range(step.part), &mut item.parts[step.part]);
        let (stream, is_backed) = (&step.stream, *part != Part::Unbacked);
        match &mut item.memory {
            Memory::Sparse(buffer) if is_backed => buffer.release(stream, range)?,
            Memory::Sparse(buffer) if step.how < 4 => {
                let host_waits = self.sim.host_waits();
                let outcome = buffer.try_back(stream, range);
                assert_eq!(self.sim.host_waits(), host_waits, "try_back blocked");
                outcome?;
            }
            Memory::Sparse(buffer) => buffer.back(stream, range)?,
            Memory::SpillableSparse(buffer) if is_backed => {
                buffer.pin_mut(stream)?.release(stream, range)?
            }
            Memory::SpillableSparse(buffer) => buffer.pin_mut(stream)?.back(stream, range)?,
            _ => unreachable!("it was chosen as sparse"),
        }
        if is_backed {
            *part = Part::Unbacked;
            return Ok(());
        }
        *part = [Part::Unknown, Part::Filled(0)][usize::from(item.zeroed)];
        if item.zeroed {
            return Ok(());
        }
        self.fill_part(step, index, step.part)
    }

    fn capture(&mut self, step: &Step) -> Outcome {
        let index = choose!(self, step.a, Memory::Plain(_));
        let (item, byte) = (&mut self.items[index], step.b);
        let range = item.range(step.part);
        let Memory::Plain(buffer) = &mut item.memory else {
            return Ok(());
        };
        let graph = self.pool.capture(|stream| {
            let host_waits = self.sim.host_waits();
            let temporary = stream.alloc(range.end - range.start);
            assert_eq!(self.sim.host_waits(), host_waits, "a capture waited");
            let mut temporary = temporary?;
            stream.fill(&mut temporary, byte)?;
            stream.copy(buffer.view_mut(range)?, &temporary)?;
            // One in sixteen is aborted.
            stream
                .alloc(CAPACITY * 2 * u64::from(step.how == 0))
                .map(drop)
        })?;
        self.graphs.push(Captured {
            graph,
            item: item.id,
            part: step.part,
            byte,
        });
        Ok(())
    }

    fn launch(&mut self, step: &Step) -> Outcome {
        let Some(index) = usize::from(step.a).checked_rem(self.graphs.len()) else {
            return Ok(());
        };
        let captured = &self.graphs[index];
        let launch = captured.graph.on(&step.stream);
        let Some(item) = self.items.iter_mut().find(|item| item.id == captured.item) else {
            let refusal = launch.launch().expect_err("its memory is gone");
            self.graphs.remove(index);
            return matches!(refusal, Error::NotGiven { .. })
                .then_some(())
                .ok_or(refusal);
        };
        item.write(&step.stream, captured.part, |view| {
            (launch.writes(view).launch()).map(|()| Part::Filled(captured.byte))
        })?;
        self.counts.add("launches", true);
        if step.how < 4 {
            self.graphs.remove(index);
        }
        Ok(())
    }

    fn advance(&mut self, step: &Step) -> Outcome {
        self.sim.advance(step.stream.raw(), (step.a % 16).into());
        match step.how {
            0..4 => step.stream.synchronize(),
            4..8 => step.stream.wait_stream(&self.streams[step.part]),
            8 => self.device.synchronize(),
            _ => Ok(()),
        }
    }

    fn trim(&mut self, step: &Step) -> Outcome {
        self.device.trim(size(CAPACITY, step.a)).map(drop)
    }

    /// Makes a few buffers of one length, fills the device until the tiers are full too, and reads them.
    fn crowd(&mut self, step: &Step) -> Outcome {
        let (len, first) = (CAPACITY / 64 - u64::from(step.a), self.items.len());
        let plain = Step {
            how: 8,
            stream: step.stream.clone(),
            ..*step
        };
        for _ in 0..step.how / 2 {
            let buffer = step.stream.alloc_spillable(len)?;
            self.admit(
                &plain,
                Memory::Spillable(buffer, Vec::new()),
                len,
                Part::Unknown,
            )?;
        }
        let lens = [self.capacity / 4, self.capacity / 32, len].into_iter();
        let take = |len| std::iter::from_fn(move || step.stream.alloc(len).ok()).take(12);
        let _crowd: Vec<_> = lens.flat_map(take).collect();
        (self.items[first..].iter_mut()).try_for_each(|item| item.verify(&step.stream, step.part))
    }

    /// Allocates adjacent buffers, and keeps the front half of one.
    fn group(&mut self, step: &Step) -> Outcome {
        let lens = [step.a, step.b].map(|byte| size(CAPACITY / 4, byte));
        let like = step.request(CAPACITY, &self.tenant);
        let mut group = step.stream.alloc_group(&lens, like)?;
        let (buffer, len) = (group.remove(step.part % 2), lens[step.part % 2] / 2);
        let kept = self.streams[step.part].keep(buffer, std::slice::from_ref(&(0..len)));
        let buffer = kept.map_err(|rejected| rejected.error)?.remove(0);
        self.admit(step, Memory::Plain(buffer), len, Part::Unknown)
    }

    /// Copies between the pieces of a stack and of a class pool, which go with work queued.
    fn scratch(&mut self, step: &Step) -> Outcome {
        let (region, len) = (
            step.request(CAPACITY / 8, &self.tenant),
            size(CAPACITY / 8, step.b),
        );
        let stack = ScratchStack::new(&self.device, region)?;
        let classes = ClassPool::builder(&self.device)
            .per_doubling(4)
            .idle_limit(CAPACITY)
            .budget(&self.tenant)
            .build()?;
        for stream in [&step.stream, &self.streams[step.part]] {
            let (mut from, mut to) = (stack.alloc(stream, len)?, classes.alloc(stream, len)?);
            stream.fill(&mut from, step.b)?;
            step.stream.copy(&mut to, &from)?;
        }
        Ok(())
    }

    fn signal(&mut self, step: &Step) -> Outcome {
        let event = self.device.new_event(EventKind::Ordering)?;
        step.stream.run(|| ())?;
        event.record(&step.stream)?;
        self.streams[step.part].wait_event(&event)
    }

    fn renew_stream(&mut self, step: &Step) -> Outcome {
        if step.at > 0 {
            self.streams[step.at] = self.new_stream(step.at)?;
        }
        if step.at >= FIRST_BORROWED {
            // SAFETY: the stream is ours, and is not passed again.
            unsafe { self.sim.destroy_stream(step.stream.raw()) }?;
        }
        Ok(())
    }
}
