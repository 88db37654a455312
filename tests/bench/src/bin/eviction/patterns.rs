//! Orders in which programs use buffers, and what stowmem and two reference policies restore on them.

use std::collections::BTreeSet;
use stowmem::sim::Sim;
use stowmem::{Device, Error, KIB, Tier};

/// Buffers, the room that they share, and the order of their uses. Each is first used once, in order.
pub struct Workload {
    /// In units, of which an average buffer has [`MEAN_UNITS`].
    sizes: Vec<u64>,
    room: u64,
    uses: Vec<usize>,
}

const MEAN_UNITS: u64 = 4;
/// Whether sizes are mixed, and their unit. Pages are of 2 MiB.
pub const SIZES: [(bool, u64); 3] = [(false, 512 * KIB), (true, 128 * KIB), (true, 768 * KIB)];

/// Gives the count of buffers and their uses, for a room of `fit` buffers.
type Pattern = fn(fit: usize, &mut fastrand::Rng) -> (usize, Vec<usize>);

/// Those whose names begin with "loop" are held to the optimum.
pub const PATTERNS: [(&str, Pattern); 11] = [
    ("loop over 1.1 times the room", |fit, _| {
        looping(fit * 11 / 10, 1)
    }),
    ("loop over twice the room", |fit, _| looping(fit * 2, 1)),
    ("loop over 4 times the room", |fit, _| looping(fit * 4, 1)),
    ("loop, with 3 pins a use", |fit, _| looping(fit * 3 / 2, 3)),
    ("forwards, then backwards", |fit, _| {
        let there_and_back = (0..2 * fit).chain((0..2 * fit).rev());
        (2 * fit, there_and_back.cycle().take(40 * fit).collect())
    }),
    ("Zipf", |fit, rng| {
        let mut order: Vec<_> = (0..4 * fit).collect();
        rng.shuffle(&mut order);
        let rank = |rng: &mut fastrand::Rng| (4.0 * fit as f64 + 1.0).powf(rng.f64()) as usize - 1;
        (4 * fit, (0..40 * fit).map(|_| order[rank(rng)]).collect())
    }),
    ("a hot set, with scans between", |fit, rng| {
        let hot = fit * 6 / 10;
        let round = |_| {
            let uses: Vec<_> = (0..3 * fit).map(|_| rng.usize(..hot)).collect();
            uses.into_iter().chain(hot..hot + 2 * fit)
        };
        (hot + 2 * fit, (0..6).flat_map(round).collect())
    }),
    ("a hot set, during scans", |fit, rng| {
        let hot = fit / 2;
        let step = |at| [rng.usize(..hot), rng.usize(..hot), hot + at % (2 * fit)];
        (hot + 2 * fit, (0..12 * fit).flat_map(step).collect())
    }),
    ("a set that jumps, used at random", |fit, rng| {
        let set = fit * 8 / 10;
        let pick = |at| at / (6 * set) % 4 * set + rng.usize(..set);
        (4 * set, (0..48 * set).map(pick).collect())
    }),
    ("a set that jumps, used in order", |fit, _| {
        let set = fit * 8 / 10;
        let pick = |at| at / (5 * set) % 4 * set + at % set;
        (4 * set, (0..40 * set).map(pick).collect())
    }),
    ("a set that slides", |fit, rng| {
        let pick = |at| (at / 8 + rng.usize(..fit * 8 / 10)) % (3 * fit);
        (3 * fit, (0..40 * fit).map(pick).collect())
    }),
];

fn looping(count: usize, pins: usize) -> (usize, Vec<usize>) {
    let uses = (0..10 * count * pins).map(|at| at / pins % count);
    (count, uses.collect())
}

impl Workload {
    /// Mixed sizes are from 1 to 16 units.
    pub fn new(pattern: Pattern, fit: usize, is_mixed: bool) -> Self {
        let rng = &mut fastrand::Rng::with_seed(fit as u64);
        let (count, uses) = pattern(fit, rng);
        let mix = [1, 1, 1, 2, 2, 2, 3, 4, 8, 16];
        let size = |at: usize| if is_mixed { mix[at % 10] } else { MEAN_UNITS };
        let mut sizes: Vec<_> = (0..count).map(size).collect();
        rng.shuffle(&mut sizes);
        let room = fit as u64 * MEAN_UNITS;
        Self { sizes, room, uses }
    }

    /// What stowmem restores, over what least-recently-used does and over the optimum.
    pub fn ratios(&self, unit_bytes: u64) -> Result<(f64, f64), Error> {
        let restored = self.restored_by_stowmem(unit_bytes)? as f64;
        Ok((
            restored / self.restored_by_lru() as f64,
            restored / self.restored_by_optimum() as f64,
        ))
    }

    fn restored_by_stowmem(&self, unit_bytes: u64) -> Result<u64, Error> {
        let room_bytes = self.room * unit_bytes;
        let sim = Sim::builder()
            .capacity(2 * room_bytes)
            .streams(false)
            .build()?;
        let device = Device::builder(sim).limit(room_bytes).build()?;
        let (stream, mut buffers) = (device.default_stream(), Vec::new());
        for size in &self.sizes {
            let buffer = stream.spillable_zeros(size * unit_bytes)?;
            buffer.pin(stream)?;
            buffers.push(buffer);
        }
        self.uses.iter().try_fold(0, |sum, &index| {
            let is_away = buffers[index].tier() != Some(Tier::Device);
            buffers[index].pin(stream)?;
            Ok(sum + u64::from(is_away) * self.sizes[index])
        })
    }

    /// The units that least-recently-used restores.
    fn restored_by_lru(&self) -> u64 {
        self.restored(|at| at as i64)
    }

    /// The units that Belady's policy restores, which evicts what is needed last.
    fn restored_by_optimum(&self) -> u64 {
        let uses: Vec<_> = self.all_uses().collect();
        let (mut next, mut upcoming) = (vec![0; uses.len()], vec![i64::MAX; self.sizes.len()]);
        for (at, &buffer) in uses.iter().enumerate().rev() {
            next[at] = std::mem::replace(&mut upcoming[buffer], at as i64);
        }
        self.restored(|at| -next[at])
    }

    fn all_uses(&self) -> impl Iterator<Item = usize> {
        (0..self.sizes.len()).chain(self.uses.iter().copied())
    }

    /// Evicts by the lowest `rank` of each buffer's last use. No byte is lost to placement, and
    /// a buffer may be evicted in part, so that Belady's policy is the optimum for mixed sizes too.
    fn restored(&self, rank: impl Fn(usize) -> i64) -> u64 {
        let (mut ranked, mut resident) = (BTreeSet::new(), vec![(0, 0); self.sizes.len()]);
        let (mut free, mut loaded) = (self.room, 0);
        for (at, buffer) in self.all_uses().enumerate() {
            let (units, old_rank) = resident[buffer];
            let lacking = self.sizes[buffer] - units;
            ranked.remove(&(old_rank, buffer));
            while free < lacking {
                let &(_, victim): &(i64, usize) = ranked.first().expect("each buffer fits");
                let taken = resident[victim].0.min(lacking - free);
                (free, resident[victim].0) = (free + taken, resident[victim].0 - taken);
                if resident[victim].0 == 0 {
                    ranked.pop_first();
                }
            }
            (free, loaded) = (free - lacking, loaded + lacking);
            resident[buffer] = (self.sizes[buffer], rank(at));
            ranked.insert((rank(at), buffer));
        }
        loaded - self.sizes.iter().sum::<u64>()
    }
}
