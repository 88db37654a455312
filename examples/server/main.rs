//! An inference server on one tokio thread, which never waits for a stream or a disk.
//!
//! Two tenants have their own budgets. The busy one has more requests and more models
//! than fit, so its requests wait in line and its weights are offloaded. The quiet one
//! stays within its budget, and never notices. The backend and the file count their waits by
//! thread, and none may be the executor's.
//!
//! Run it with `cargo run --example server`, and add `-- --cuda` for a GPU.

#[path = "../backend.rs"]
mod backend;
mod engine;
mod model;
mod watch;

use engine::{Engine, Job, grow};
use model::{TOKEN_BYTES, WEIGHT_BYTES, expected_cache, slot};
use stowmem::host::SwapSpace;
use stowmem::{Budget, Device, Error, GIB, MIB, Request};
use tokio::sync::{mpsc, oneshot};
use watch::{FOR_STREAMS, FOR_THE_DISK, Watched, as_executor};

/// What a cache grows by.
const PAGE_BYTES: u64 = 2 * MIB;
/// For the caches of one tenant.
const CACHE_BYTES: u64 = 8 * PAGE_BYTES;
/// Those, one model, and a page each for the graphs' pool and the batch.
const TENANT_BYTES: u64 = CACHE_BYTES + WEIGHT_BYTES + 2 * PAGE_BYTES;

/// What a tenant's requests are handled with.
#[derive(Clone)]
struct Tenant {
    device: Device,
    caches: Budget,
    engine: mpsc::UnboundedSender<Job>,
}

/// Handles one request, and checks the answer. Dropping it at any point gives back all that it has.
async fn request(tenant: Tenant, model: u8, prompt: u8, wanted_tokens: u64) -> Result<(), Error> {
    // Room for the whole answer is reserved first, so that no request runs out halfway.
    let len = wanted_tokens * TOKEN_BYTES;
    let room = (tenant
        .caches
        .reserve_async(len.next_multiple_of(PAGE_BYTES)))
    .await?;
    let stream = tenant.device.new_stream()?;
    let room = stream.attach(room).map_err(|refused| refused.error)?;

    let cache = stream.alloc_sparse(Request::new(GIB).tag("cache"))?;
    let mut cache = grow(cache, &stream, 1).await?;
    stream.fill(cache.view_mut(slot(0))?, prompt)?;
    let (reply, answer) = oneshot::channel();
    let job = Job {
        model,
        cache,
        tokens: 1,
        wanted_tokens,
        room,
        reply,
    };
    assert!(tenant.engine.send(job).is_ok(), "the engine has failed");
    let (cache, _room) = answer.await.expect("an answer from the engine");

    let host = tenant.device.host_memory()?;
    let mut answer = host.default_stream().alloc_async(len).await?;
    stream.copy(&mut answer, cache.view(..len)?)?;
    stream.run_with([answer.view(..)?], [], move |[answer]: [&[u8]; 1], []| {
        assert!(
            answer == expected_cache(model, prompt, wanted_tokens),
            "a wrong answer"
        );
    })?;
    stream.synchronize_async().await
}

/// Sends a tenant `count` requests at once. If they are many, every fourth client
/// leaves after the first answer, from the line or halfway through its own.
async fn clients(tenant: Tenant, models: u8, count: u8) -> Result<usize, Error> {
    let mut random = fastrand::Rng::with_seed(count.into());
    let send = |number| {
        let (model, tokens) = (random.u8(..models), random.u64(2..=32));
        tokio::spawn(request(tenant.clone(), model, 100 + number, tokens))
    };
    let mut requests = (0..count).map(send).collect::<Vec<_>>().into_iter();
    let mut answered = 0;
    while let Some(request) = requests.next() {
        match request.await {
            Err(left) if left.is_cancelled() => continue,
            outcome => outcome.expect("no panic")?,
        }
        if answered == 0 && count > 4 {
            let leaving = requests.as_slice().iter().step_by(4);
            leaving.for_each(|request| request.abort());
        }
        answered += 1;
    }
    Ok(answered)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let space = SwapSpace::create(std::env::temp_dir())?;
    space.intercept(|_| {
        FOR_THE_DISK.note();
        Ok(())
    });
    let device = Device::builder(Watched(backend::from_arguments()?))
        .limit(2 * TENANT_BYTES)
        .wait_only_when_full(true)
        .spill_to_host(WEIGHT_BYTES)
        .spill_to_space(space)
        .build()?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;

    let mut tenants = Vec::new();
    for (name, models, count) in [("busy", 3, 24), ("quiet", 1, 4)] {
        let budget = Budget::new(name, TENANT_BYTES)?;
        let caches = budget.child("caches", CACHE_BYTES)?;
        let (engine, inbox) = mpsc::unbounded_channel();
        let served = runtime.spawn(Engine::new(&device, &budget, models)?.run(inbox));
        let tenant = Tenant {
            device: device.clone(),
            caches: caches.clone(),
            engine,
        };
        tenants.push((
            budget,
            caches,
            count,
            served,
            runtime.spawn(clients(tenant, models, count)),
        ));
    }

    // Loading the models did wait, before the executor began.
    let waits = || [&FOR_STREAMS, &FOR_THE_DISK].map(watch::Waits::take);
    waits();

    for (budget, caches, count, served, clients) in tenants {
        let tally = as_executor(|| runtime.block_on(served))??;
        let answered = as_executor(|| runtime.block_on(clients))??;
        let waited = caches.stats().refusals;
        println!(
            "{}: {answered} of {count} requests answered rightly, {waited} waited in line, {tally:?}",
            budget.name()
        );
        if budget.name() == "quiet" {
            assert_eq!((answered, waited, tally.reloads), (count.into(), 0, 0));
        } else {
            assert!(answered >= 18 && waited > 0 && tally.reloads > 0);
        }
        assert_eq!(budget.used_bytes(), 0);
    }
    let [[streams, streams_here], [disk, disk_here]] = waits();
    println!(
        "the executor waited {streams_here} times for streams and {disk_here} for the disk; \
         other threads did {streams} and {disk} times"
    );
    assert!(streams_here + disk_here == 0 && streams > 0 && disk > 0);
    as_executor(|| device.synchronize())?;
    assert_eq!(FOR_STREAMS.take()[1], 1, "a wait here would have been seen");

    device.trim(0)?;
    let stats = device.stats();
    assert_eq!(stats.held_bytes, 0);
    println!(
        "at most {} MiB of the device was held",
        stats.peak_held_bytes / MIB
    );
    Ok(())
}
