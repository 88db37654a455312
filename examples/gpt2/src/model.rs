//! The network. Each step pins the buffers that it uses, for as long as it uses them.

use crate::math::{Grid, add_product, gelu, normalize, softmax};
use crate::weights::{Matrix, Weights};
use crate::{Result, about};
use serde_json::Value;
use std::path::Path;
use stowmem::{Buffer, PinRef, PinSet, Request, Spillable, Stream};

/// A prompt is taken this many tokens at a time, which bounds the activations.
const BATCH: usize = 64;
/// How many tiles ahead of its use one is prefetched. A read takes longer than a product, so several must overlap.
const LOOK_AHEAD: usize = 4;
/// No size in a configuration is larger, so that no product of them overflows.
const MAX_SIDE: u64 = 1 << 24;

struct Linear {
    weight: Matrix,
    bias: Spillable,
}

struct Norm {
    gain: Spillable,
    bias: Spillable,
}

struct Layer {
    before_attention: Norm,
    to_heads: Linear,
    from_heads: Linear,
    before_network: Norm,
    expand: Linear,
    contract: Linear,
    /// For each position so far, its keys and then its values.
    cache: Spillable,
}

pub struct Model {
    stream: Stream,
    width: usize,
    heads: usize,
    vocabulary: usize,
    epsilon: f32,
    /// In the order in which a pass uses them, and then those of `positions`.
    tiles: Vec<Spillable>,
    tokens: Matrix,
    positions: Matrix,
    layers: Vec<Layer>,
    last_norm: Norm,
    /// How many tokens it has been given.
    seen: usize,
    pub weight_bytes: u64,
}

impl Linear {
    fn new(weights: &mut Weights, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            weight: weights.matrix(&format!("{name}.weight"), inputs, outputs)?,
            bias: weights.vector(&format!("{name}.bias"), outputs)?,
        })
    }
}

impl Norm {
    fn new(weights: &mut Weights, name: &str, width: usize) -> Result<Self> {
        Ok(Self {
            gain: weights.vector(&format!("{name}.weight"), width)?,
            bias: weights.vector(&format!("{name}.bias"), width)?,
        })
    }
}

impl Model {
    /// A model with room for `context` tokens. It reads no weight yet.
    pub fn open(stream: &Stream, dir: &Path, context: usize) -> Result<Self> {
        let path = dir.join("config.json");
        let config = std::fs::read(&path).map_err(about(&path))?;
        let config: Value = serde_json::from_slice(&config).map_err(about(&path))?;
        let size = |key: &str| {
            let size = config[key]
                .as_u64()
                .filter(|size| (1..=MAX_SIDE).contains(size));
            let complaint = || about(&path)(format!("{key} is not a number from 1 to {MAX_SIDE}"));
            size.map(|size| size as usize).ok_or_else(complaint)
        };
        let (width, heads, most) = (size("n_embd")?, size("n_head")?, size("n_positions")?);
        if width % heads != 0 {
            return Err(about(&path)("n_head does not divide n_embd").into());
        }
        if context > most {
            return Err(format!(
                "the prompt and the new tokens make {context}, but the model takes {most}"
            )
            .into());
        }

        let weights = &mut Weights::open(stream, &dir.join("model.safetensors"))?;
        let cache = Request::new(context as u64 * width as u64 * 8).tag("cache");
        let layer = |index| {
            let name = |part| format!("h.{index}.{part}");
            Ok(Layer {
                before_attention: Norm::new(weights, &name("ln_1"), width)?,
                to_heads: Linear::new(weights, &name("attn.c_attn"), width, 3 * width)?,
                from_heads: Linear::new(weights, &name("attn.c_proj"), width, width)?,
                before_network: Norm::new(weights, &name("ln_2"), width)?,
                expand: Linear::new(weights, &name("mlp.c_fc"), width, 4 * width)?,
                contract: Linear::new(weights, &name("mlp.c_proj"), 4 * width, width)?,
                cache: stream.spillable_zeros(cache)?,
            })
        };
        let vocabulary = size("vocab_size")?;
        Ok(Self {
            layers: (0..size("n_layer")?).map(layer).collect::<Result<_>>()?,
            tokens: weights.matrix("wte.weight", vocabulary, width)?,
            positions: weights.matrix("wpe.weight", most, width)?,
            last_norm: Norm::new(weights, "ln_f", width)?,
            tiles: std::mem::take(&mut weights.tiles),
            epsilon: config["layer_norm_epsilon"].as_f64().unwrap_or(1e-5) as f32,
            stream: stream.clone(),
            width,
            heads,
            vocabulary,
            seen: 0,
            weight_bytes: weights.used_bytes,
        })
    }

    /// Takes in more tokens, and gives the likeliest to follow them.
    pub fn next_token(&mut self, input: &[u32]) -> Result<u32> {
        if let Some(id) = input.iter().find(|&&id| id as usize >= self.vocabulary) {
            return Err(format!("the tokenizer gave {id}, which the model doesn't have").into());
        }
        let mut state = self.zeros(0)?;
        for batch in input.chunks(BATCH) {
            state = self.zeros(batch.len() * self.width)?;
            self.embed(&mut state, &self.tokens, |row| batch[row] as usize)?;
            self.embed(&mut state, &self.positions, |row| self.seen + row)?;
            for layer in &self.layers {
                self.apply(layer, &mut state, batch.len())?;
            }
            self.seen += batch.len();
        }
        self.likeliest(&self.normalized(&self.last_norm, &state)?)
    }

    fn zeros(&self, len: usize) -> Result<Buffer> {
        let mut buffer = self.stream.alloc(len as u64 * 4)?;
        buffer.as_mut_slice()?.fill(0f32);
        Ok(buffer)
    }

    /// Pins a tile of the pass, and has a worker read a later one meanwhile.
    fn pin_in_pass(&self, index: usize) -> Result<PinRef> {
        let pin = self.tiles[index].pin(&self.stream)?;
        // If that fails, its pin will try again and report the cause.
        drop(self.tiles[(index + LOOK_AHEAD) % self.tokens.tiles.end].prefetch(&self.stream));
        Ok(pin)
    }

    /// Adds a row of `table` to each row of `state`, with one pin of each tile that has any.
    fn embed(
        &self,
        state: &mut Buffer,
        table: &Matrix,
        index_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let rows = state.as_mut_slice::<f32>()?.chunks_mut(self.width);
        let mut rows: Vec<_> = rows
            .enumerate()
            .map(|(row, values)| (index_of(row), values))
            .collect();
        rows.sort_unstable_by_key(|&(index, _)| index);
        for group in rows.chunk_by_mut(|a, b| a.0 / table.tile_rows == b.0 / table.tile_rows) {
            let tile =
                self.tiles[table.tiles.start + group[0].0 / table.tile_rows].pin(&self.stream)?;
            let tile = tile.as_slice::<f32>()?;
            for (index, values) in group {
                add(values, &tile[*index % table.tile_rows * self.width..]);
            }
        }
        Ok(())
    }

    fn apply(&self, layer: &Layer, state: &mut Buffer, rows: usize) -> Result<()> {
        let input = self.normalized(&layer.before_attention, state)?;
        let mut heads = self.zeros(rows * 3 * self.width)?;
        self.add_linear(&mut heads, &layer.to_heads, &input, rows)?;
        let attended = self.attend(&layer.cache, heads.as_slice()?, rows)?;
        self.add_linear(state, &layer.from_heads, &attended, rows)?;

        let input = self.normalized(&layer.before_network, state)?;
        let mut hidden = self.zeros(rows * 4 * self.width)?;
        self.add_linear(&mut hidden, &layer.expand, &input, rows)?;
        hidden
            .as_mut_slice()?
            .iter_mut()
            .for_each(|x| *x = gelu(*x));
        self.add_linear(state, &layer.contract, &hidden, rows)
    }

    fn normalized(&self, norm: &Norm, input: &Buffer) -> Result<Buffer> {
        let input = input.as_slice::<f32>()?;
        let mut out = self.zeros(input.len())?;
        let pins = PinSet::new()
            .read(&norm.gain)
            .read(&norm.bias)
            .pin(&self.stream)?;
        let (gain, bias) = (pins.reads[0].as_slice()?, pins.reads[1].as_slice()?);
        for (out, row) in (out.as_mut_slice()?.chunks_mut(self.width)).zip(input.chunks(self.width))
        {
            normalize(out, row, gain, bias, self.epsilon);
        }
        Ok(out)
    }

    fn add_linear(
        &self,
        out: &mut Buffer,
        linear: &Linear,
        input: &Buffer,
        rows: usize,
    ) -> Result<()> {
        let (out, input) = (out.as_mut_slice::<f32>()?, input.as_slice::<f32>()?);
        let Matrix {
            columns,
            tile_rows,
            ref tiles,
        } = linear.weight;
        for (index, tile) in tiles.clone().enumerate() {
            let tile = self.pin_in_pass(tile)?;
            let tile = tile.as_slice::<f32>()?;
            let depth = tile.len() / columns;
            let left = Grid::new(&input[index * tile_rows..], rows, depth, input.len() / rows);
            add_product(
                out,
                columns,
                1.0,
                left,
                Grid::new(tile, depth, columns, columns),
            );
        }
        let bias = linear.bias.pin(&self.stream)?;
        let bias = bias.as_slice()?;
        out.chunks_mut(columns).for_each(|row| add(row, bias));
        Ok(())
    }

    /// Each row of `heads` has a position's queries, keys and values.
    fn attend(&self, cache: &Spillable, heads: &[f32], rows: usize) -> Result<Buffer> {
        let (width, head, total) = (self.width, self.width / self.heads, self.seen + rows);
        let (mut attended, mut scores) = (self.zeros(rows * width)?, self.zeros(rows * total)?);
        let (out, scores) = (attended.as_mut_slice()?, scores.as_mut_slice()?);
        let mut cache = cache.pin_mut(&self.stream)?;
        let cache = cache.as_mut_slice::<f32>()?;
        for (kept, row) in
            (cache.chunks_mut(2 * width).skip(self.seen)).zip(heads.chunks(3 * width))
        {
            kept.copy_from_slice(&row[width..]);
        }
        for at in (0..width).step_by(head) {
            let queries = Grid::new(&heads[at..], rows, head, 3 * width);
            let keys = Grid::new(&cache[at..], total, head, 2 * width);
            let values = Grid::new(&cache[width + at..], total, head, 2 * width);
            scores.fill(0.0);
            add_product(
                scores,
                total,
                (head as f32).sqrt().recip(),
                queries,
                keys.transposed(),
            );
            for (row, scores) in scores.chunks_mut(total).enumerate() {
                let (past, future) = scores.split_at_mut(self.seen + row + 1);
                softmax(past);
                future.fill(0.0);
            }
            add_product(
                &mut out[at..],
                width,
                1.0,
                Grid::new(scores, rows, total, total),
                values,
            );
        }
        Ok(attended)
    }

    /// The token whose embedding is most like the last row of `state`.
    fn likeliest(&self, state: &Buffer) -> Result<u32> {
        let (state, width) = (state.as_slice::<f32>()?, self.width);
        let last = Grid::new(&state[state.len() - width..], 1, width, width);
        let mut logits = self.zeros(self.vocabulary)?;
        let logits = logits.as_mut_slice::<f32>()?;
        for (out, tile) in logits
            .chunks_mut(self.tokens.tile_rows)
            .zip(self.tokens.tiles.clone())
        {
            let tile = self.pin_in_pass(tile)?;
            let rows = Grid::new(tile.as_slice()?, out.len(), width, width);
            add_product(out, out.len(), 1.0, last, rows.transposed());
        }
        let best = (0..self.vocabulary)
            .reduce(|best, id| if logits[id] > logits[best] { id } else { best });
        Ok(best.unwrap_or(0) as u32)
    }
}

fn add(row: &mut [f32], more: &[f32]) {
    row.iter_mut().zip(more).for_each(|(x, more)| *x += more);
}
