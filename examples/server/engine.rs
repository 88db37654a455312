//! One tenant's loop: it batches the requests that are in flight, a token at a time.

use crate::model::{MAX_BATCH, Model, TOKEN_BYTES, WEIGHT_BYTES, slot};
use std::collections::{BTreeSet, VecDeque};
use stowmem::{
    Attachment, Budget, Buffer, Device, Error, GraphPool, PinSet, Request, SparseBuffer, Stream,
    Tier,
};
use tokio::sync::{mpsc, oneshot};

/// A request that has been admitted. Its cache holds `tokens` so far.
pub struct Job {
    pub model: u8,
    pub cache: SparseBuffer,
    pub tokens: u64,
    pub wanted_tokens: u64,
    /// What the cache grows into. It goes with the cache, even if the client leaves.
    pub room: Attachment,
    pub reply: oneshot::Sender<(SparseBuffer, Attachment)>,
}

#[derive(Debug, Default)]
pub struct Tally {
    /// Steps that found their weights offloaded.
    pub reloads: u64,
    pub batch_sizes: BTreeSet<usize>,
    /// Requests whose clients left before the end.
    pub abandoned: usize,
}

pub struct Engine {
    stream: Stream,
    states: Buffer,
    models: Vec<Model>,
    tally: Tally,
}

/// Backs a cache up to `tokens`. A wait, if there must be one, is not on the executor.
pub async fn grow(
    mut cache: SparseBuffer,
    stream: &Stream,
    tokens: u64,
) -> Result<SparseBuffer, Error> {
    let range = ..tokens * TOKEN_BYTES;
    match cache.try_back(stream, range) {
        Err(Error::WouldBlock { .. }) => {
            let stream = stream.clone();
            let back = move || cache.back(&stream, range).map(|()| cache);
            tokio::task::spawn_blocking(back).await.expect("no panic")
        }
        outcome => outcome.map(|()| cache),
    }
}

impl Engine {
    /// Loads models whose weights are all 0, all 1 and so on. One fits on the device at a time.
    pub fn new(device: &Device, tenant: &Budget, models: u8) -> Result<Self, Error> {
        let stream = device.new_stream()?;
        let mut states = stream.alloc(Request::new(MAX_BATCH * TOKEN_BYTES).budget(tenant))?;
        let weights = tenant.child("weights", WEIGHT_BYTES)?;
        let pool = GraphPool::with_budget(device, tenant)?;
        let load = |byte| Model::load(byte, &stream, &weights, &pool, &mut states);
        Ok(Self {
            models: (0..models).map(load).collect::<Result<_, _>>()?,
            stream,
            states,
            tally: Tally::default(),
        })
    }

    /// Serves jobs until there can be no more.
    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Job>) -> Result<Tally, Error> {
        let mut jobs = VecDeque::new();
        loop {
            jobs.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            let before = jobs.len();
            jobs.retain(|job: &Job| !job.reply.is_closed());
            self.tally.abandoned += before - jobs.len();
            let Some(model) = jobs.front().map(|job| job.model) else {
                match inbox.recv().await {
                    Some(job) => jobs.push_back(job),
                    None => return Ok(self.tally),
                }
                continue;
            };
            let mut batch = Vec::new();
            for job in std::mem::take(&mut jobs) {
                if job.model == model && batch.len() < MAX_BATCH as usize {
                    let cache = grow(job.cache, &self.stream, job.tokens + 1).await?;
                    batch.push(Job { cache, ..job });
                } else {
                    jobs.push_back(job);
                }
            }
            self.step(model, &mut batch).await?;
            for job in batch {
                if job.tokens < job.wanted_tokens {
                    jobs.push_back(job);
                } else if job.reply.send((job.cache, job.room)).is_err() {
                    self.tally.abandoned += 1;
                }
            }
        }
    }

    /// Adds a token to each job's cache.
    async fn step(&mut self, model: u8, batch: &mut [Job]) -> Result<(), Error> {
        let (stream, model) = (&self.stream, &self.models[usize::from(model)]);
        self.tally.reloads += u64::from(model.weights.tier() != Some(Tier::Device));
        self.tally.batch_sizes.insert(batch.len());
        let pinned = PinSet::new().read(&model.weights).start_pin(stream).await?;
        for (index, job) in (0..).zip(&*batch) {
            stream.copy(
                self.states.view_mut(slot(index))?,
                job.cache.view(slot(job.tokens - 1))?,
            )?;
        }
        let launch = model.graphs[batch.len() - 1].on(stream);
        launch
            .pins(&model.weights)
            .writes(&mut self.states)
            .launch()?;
        drop(pinned);
        for (index, job) in (0..).zip(batch) {
            stream.copy(
                job.cache.view_mut(slot(job.tokens))?,
                self.states.view(slot(index))?,
            )?;
            job.tokens += 1;
        }
        stream.synchronize_async().await?;
        // The work may have ended already, and the other tasks are due a turn all the same.
        tokio::task::yield_now().await;
        Ok(())
    }
}
