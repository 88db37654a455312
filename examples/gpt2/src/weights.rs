//! Tensors of a safetensors file, as spillable buffers that are backed by it.

use crate::Result;
use serde_json::Value;
use std::ops::Range;
use std::path::Path;
use stowmem::host::WeightFile;
use stowmem::{Eviction, Request, Spillable, Stream};

/// A matrix is cut into tiles of whole rows, so that one larger than the budget
/// can be used. Every matrix of GPT-2 divides into tiles of just this size, so the
/// hole that one leaves fits the next.
const TILE_BYTES: usize = 768 * 768 * 4;
/// The format's own bound.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Matrix {
    pub columns: usize,
    pub tile_rows: usize,
    /// Their places among all the tiles.
    pub tiles: Range<usize>,
}

pub struct Weights {
    stream: Stream,
    header: Value,
    data: WeightFile,
    /// Those of every matrix, in the order in which the matrices were asked for.
    pub tiles: Vec<Spillable>,
    /// The length of the tensors that have been asked for.
    pub used_bytes: u64,
}

impl Weights {
    pub fn open(stream: &Stream, path: &Path) -> Result<Self> {
        let (file, mut len) = (WeightFile::open(path)?, [0; 8]);
        file.read_at(0, &mut len)?;
        let len = u64::from_le_bytes(len);
        if len > MAX_HEADER_BYTES {
            return Err(format!("{} is not a safetensors file", path.display()).into());
        }
        Ok(Self {
            stream: stream.clone(),
            header: serde_json::from_slice(&file.get(8, len)?).map_err(crate::about(path))?,
            data: file.slice(8 + len, file.len() - 8 - len)?,
            tiles: Vec::new(),
            used_bytes: 0,
        })
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<WeightFile> {
        // A model that was saved with its output layer has a prefix.
        let entry = (self.header.get(name))
            .or_else(|| self.header.get(format!("transformer.{name}")))
            .ok_or_else(|| format!("the model has no tensor {name}"))?;
        let (kind, found) = (&entry["dtype"], &entry["shape"]);
        if kind != "F32" || *found != Value::from(shape) {
            return Err(format!("tensor {name} is {kind} {found}, not F32 {shape:?}").into());
        }
        let len = shape.iter().map(|&side| side as u64).product::<u64>() * 4;
        let offsets = [0, 1].map(|index| entry["data_offsets"][index].as_u64());
        match offsets {
            [Some(start), Some(end)] if end.checked_sub(start) == Some(len) => {
                self.used_bytes += len;
                Ok(self.data.slice(start, len)?)
            }
            _ => Err(format!("the offsets of tensor {name} don't match its shape").into()),
        }
    }

    fn buffer(&self, range: WeightFile) -> Result<Spillable> {
        let request = Request::default().tag("weights");
        Ok(self.stream.spillable_from(range, request)?)
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Spillable> {
        let range = self.tensor(name, &[len])?;
        let vector = self.buffer(range)?;
        // Evicting one frees too little to be worth a read.
        vector.hint(Eviction::Last);
        Ok(vector)
    }

    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Matrix> {
        let range = self.tensor(name, &[rows, columns])?;
        let tile_rows = (TILE_BYTES / (columns * 4)).max(1);
        let step = tile_rows * columns * 4;
        let tile = |start| self.buffer(range.slice(start, (range.len() - start).min(step as u64))?);
        let tiles: Vec<_> = (0..range.len())
            .step_by(step)
            .map(tile)
            .collect::<Result<_>>()?;
        let first = self.tiles.len();
        self.tiles.extend(tiles);
        Ok(Matrix {
            columns,
            tile_rows,
            tiles: first..self.tiles.len(),
        })
    }
}
