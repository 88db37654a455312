//! Random work on streams that come and go, against a model. The simulator reports any
//! reuse that races queued work, and any call on a destroyed stream.

use crate::{ends, finish};
use fastrand::Rng;
use stowmem::core::backend::Streams;
use stowmem::sim::Sim;
use stowmem::{
    Budget, Buffer, ClassPool, Device, Error, KIB, MIB, Piece, Request, ScratchStack, Stream,
};

const CAPACITY: u64 = 24 * MIB;
const LIMIT: u64 = 6 * MIB;

struct Live {
    buffer: Buffer,
    byte: u8,
    charged: bool,
}

struct World {
    rng: Rng,
    sim: Sim,
    device: Device,
    budget: Budget,
    /// The first two are the device's own, and the rest are borrowed.
    streams: Vec<Stream>,
    buffers: Vec<Live>,
    addresses: Vec<(u64, u64)>,
    pools: Option<(ScratchStack, ClassPool)>,
    pieces: Vec<(Piece, u8)>,
    borrowed: u32,
}

impl World {
    fn len(&mut self) -> u64 {
        let most = [4 * KIB, 300 * KIB, 5 * MIB][self.rng.usize(..3)];
        self.rng.u64(1..most)
    }

    fn charges(&self) -> u64 {
        let charged = self.buffers.iter().filter(|live| live.charged);
        charged
            .map(|live| live.buffer.len().next_multiple_of(256))
            .sum()
    }

    fn borrow(&mut self) -> Stream {
        self.borrowed += 1;
        unsafe {
            self.device
                .borrow_stream(self.sim.create_stream(0).unwrap())
        }
        .unwrap()
    }

    fn alloc(&mut self, stream: &Stream) -> Result<(), Error> {
        let (len, charged, byte) = (self.len(), self.rng.bool(), self.rng.u8(..));
        let request = Request::new(len);
        let outcome = stream.alloc(if charged {
            request.budget(&self.budget)
        } else {
            request
        });
        let is_over = charged && self.charges() + len.next_multiple_of(256) > LIMIT;
        assert_eq!(matches!(outcome, Err(Error::OverLimit { .. })), is_over);
        if outcome.is_err() && !is_over {
            // Nothing that waiting or trimming can bring about would have served it.
            self.device.synchronize()?;
            self.device.trim(0)?;
            let room = CAPACITY - self.sim.held_bytes();
            assert!(
                room < len.next_multiple_of(2 * MIB),
                "{len} refused with {room} to be had"
            );
        }
        let mut buffer = outcome?;
        stream.fill(&mut buffer, byte)?;
        self.buffers.push(Live {
            buffer,
            byte,
            charged,
        });
        Ok(())
    }

    fn use_buffer(&mut self, stream: &Stream) -> Result<(), Error> {
        let mut live = self
            .buffers
            .swap_remove(self.rng.usize(..self.buffers.len()));
        let len = live.buffer.len();
        match self.rng.u8(..12) {
            0..3 => return Ok(()),
            3 => {
                stream.free(live.buffer);
                return Ok(());
            }
            4 => assert_eq!(ends(stream, &live.buffer), [live.byte; 2]),
            5 | 6 => self
                .sim
                .work(stream.raw(), stream.writes(&mut live.buffer)?, len),
            7 => {
                stream.resize(&mut live.buffer, self.rng.u64(1..2 * len))?;
                stream.fill(&mut live.buffer, live.byte)?;
            }
            8 if len > KIB => {
                let kept = stream.keep(live.buffer, &[0..100, 512..len]).unwrap();
                let Live { byte, charged, .. } = live;
                (self.buffers).extend(kept.into_iter().map(|buffer| Live {
                    buffer,
                    byte,
                    charged,
                }));
                return Ok(());
            }
            _ => (self.sim).read_only_work(stream.raw(), stream.reads(&live.buffer)?, len),
        }
        self.buffers.push(live);
        Ok(())
    }

    fn use_pools(&mut self, stream: &Stream) -> Result<(), Error> {
        let (len, byte) = (self.rng.u64(1..8) * 100 * KIB, self.rng.u8(..));
        let Some((stack, classes)) = &self.pools else {
            return Ok(());
        };
        if self.pieces.len() > self.rng.usize(..6) {
            let (piece, byte) = self.pieces.swap_remove(self.rng.usize(..self.pieces.len()));
            match self.rng.u8(..4) {
                0 => assert_eq!(ends(stream, &piece), [byte; 2]),
                1 => (self.sim).read_only_work(stream.raw(), stream.reads(&piece)?, piece.len()),
                _ => {}
            }
            return Ok(());
        }
        let mut piece = if self.rng.bool() {
            stack.alloc(stream, len)
        } else {
            classes.alloc(stream, len)
        }?;
        stream.fill(&mut piece, byte)?;
        self.pieces.push((piece, byte));
        Ok(())
    }

    fn step(&mut self) -> Result<(), Error> {
        let at = self.rng.usize(..self.streams.len());
        let stream = self.streams[at].clone();
        match self.rng.u8(..100) {
            0..18 => self.alloc(&stream)?,
            18..58 if !self.buffers.is_empty() => self.use_buffer(&stream)?,
            58..70 => self.use_pools(&stream)?,
            70..74 => {
                let len = self.len();
                let address = stream.alloc_raw(len)?;
                self.sim.work(stream.raw(), address, len);
                self.addresses.push((address, len));
            }
            74..80 => self.free_address(&stream),
            80..96 if at >= 2 => {
                unsafe { self.sim.destroy_stream(stream.raw()) }?;
                self.streams[at] = self.borrow();
            }
            80..84 => self.streams[at] = self.device.new_stream()?,
            96 => _ = self.device.trim(self.rng.u64(..CAPACITY))?,
            _ => self.sim.advance(stream.raw(), 3),
        }
        Ok(())
    }

    fn free_address(&mut self, stream: &Stream) {
        if let Some((address, len)) = self.addresses.pop() {
            unsafe { stream.free_raw(address, len) }.unwrap();
        }
    }

    fn compare(&self) {
        let lens = self.buffers.iter().map(|live| live.buffer.len());
        let lens: Vec<_> = lens.chain(self.addresses.iter().map(|it| it.1)).collect();
        let pools = self
            .pools
            .iter()
            .flat_map(|(stack, classes)| [stack.stats(), classes.stats()]);
        let own = (lens.len() as u64, lens.iter().sum());
        let expected = pools.fold(own, |(count, bytes): (u64, u64), pool| {
            (
                count + pool.regions.current,
                bytes + pool.held_bytes.current,
            )
        });
        let stats = self.device.stats();
        assert_eq!((stats.buffers, stats.requested_bytes), expected);
        let parts =
            stats.handed_out_bytes + stats.cached_bytes + stats.waiting_bytes + stats.idle_bytes;
        assert_eq!([stats.held_bytes, parts], [self.sim.held_bytes(); 2]);
        assert_eq!(self.budget.used_bytes(), self.charges());
        self.device.check().unwrap();
    }
}

/// Gives the number of streams that it borrowed.
fn run(seed: u64, steps: u32) -> u32 {
    let settings = Sim::builder().capacity(CAPACITY).pages(seed % 4 != 3);
    let sim = if seed % 3 == 1 {
        settings.lag(20)
    } else {
        settings
    }
    .build()
    .unwrap();
    let device = Device::new(sim.clone()).unwrap();
    let stack = ScratchStack::new(&device, 2 * MIB).unwrap();
    let classes = ClassPool::builder(&device)
        .per_doubling(4)
        .idle_limit(2 * MIB)
        .build()
        .unwrap();
    let mut world = World {
        rng: Rng::with_seed(seed),
        sim: sim.clone(),
        device: device.clone(),
        budget: Budget::new("tenant", LIMIT).unwrap(),
        streams: vec![
            device.default_stream().clone(),
            device.new_stream().unwrap(),
        ],
        buffers: Vec::new(),
        addresses: Vec::new(),
        pools: Some((stack, classes)),
        pieces: Vec::new(),
        borrowed: 0,
    };
    let borrowed = [(); 3].map(|()| world.borrow());
    world.streams.extend(borrowed);
    for step in 0..steps {
        if let Err(error) = world.step() {
            let expected = error.is_out_of_memory() || matches!(error, Error::NoRoomToGrow { .. });
            assert!(expected, "step {step}: {error}");
        }
        assert_eq!(sim.violations(), [], "step {step}");
        if step % 37 == 0 {
            world.compare();
        }
    }
    while !world.addresses.is_empty() {
        world.free_address(device.default_stream());
    }
    for stream in &world.streams[2..] {
        unsafe { sim.destroy_stream(stream.raw()) }.unwrap();
    }
    let borrowed = world.borrowed;
    drop(world);
    finish(&sim, device);
    borrowed
}

#[test]
fn random_work_on_streams_that_come_and_go_agrees_with_a_model() {
    for seed in 0..4 {
        println!("seed {seed}");
        assert!(run(seed, 4000) > 256);
    }
}
