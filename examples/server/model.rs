//! A toy model, made of copies so that it runs on any backend: each token's state is the
//! last one's, rotated, with its start replaced by the weights.

use stowmem::{
    Budget, Buffer, Error, Graph, GraphPool, KIB, MIB, Request, Spillable, Stream, View,
};

/// What one token adds to a request's cache.
pub const TOKEN_BYTES: u64 = 128 * KIB;
pub const WEIGHT_BYTES: u64 = 4 * MIB;
pub const MAX_BATCH: u64 = 4;
const SHIFT: u64 = KIB;

/// Where a token lies in a cache, or a request in a batch.
pub fn slot(index: u64) -> std::ops::Range<u64> {
    index * TOKEN_BYTES..(index + 1) * TOKEN_BYTES
}

/// The cache that a model should make of a prompt, worked out on the host.
pub fn expected_cache(model: u8, prompt: u8, tokens: u64) -> Vec<u8> {
    let mut state = vec![prompt; TOKEN_BYTES as usize];
    let mut cache = state.clone();
    for _ in 1..tokens {
        state.rotate_right(SHIFT as usize);
        state[..SHIFT as usize].fill(model);
        cache.extend_from_slice(&state);
    }
    cache
}

/// Queues one step for a batch, in place. It doesn't know that it is being captured.
fn forward(
    stream: &Stream,
    weights: View<'_>,
    states: &mut Buffer,
    batch: u64,
) -> Result<(), Error> {
    let mut hidden = stream.alloc(batch * TOKEN_BYTES)?;
    for slot in (0..batch).map(slot) {
        let (start, kept) = (slot.start..slot.start + SHIFT, slot.start..slot.end - SHIFT);
        stream.copy(hidden.view_mut(start.end..slot.end)?, states.view(kept)?)?;
        stream.copy(
            hidden.view_mut(start)?,
            weights.view(WEIGHT_BYTES - SHIFT..)?,
        )?;
    }
    stream.copy(states.view_mut(..hidden.len())?, &hidden)
}

pub struct Model {
    /// They keep their address while they are offloaded, so the graphs stay valid.
    pub weights: Spillable,
    /// One for each batch size, from 1.
    pub graphs: Vec<Graph>,
}

impl Model {
    /// Makes weights that are all `byte`, and captures the graphs that work on `states`.
    pub fn load(
        byte: u8,
        stream: &Stream,
        budget: &Budget,
        pool: &GraphPool,
        states: &mut Buffer,
    ) -> Result<Self, Error> {
        let request = Request::new(WEIGHT_BYTES).budget(budget).tag("weights");
        let weights = stream.alloc_spillable(request.keep_address())?;
        stream.fill(&mut weights.pin_mut(stream)?, byte)?;
        let pin = weights.pin(stream)?;
        let capture = |batch| pool.capture(|stream| forward(stream, (&pin).into(), states, batch));
        let graphs = (1..=MAX_BATCH).map(capture).collect::<Result<_, _>>()?;
        Ok(Self { weights, graphs })
    }
}
