//! Records a made-up model server that spills its weights and then runs out of memory.
//!
//! ```sh
//! cargo run -p stowmem-cli --example out_of_memory
//! stowmem report out_of_memory.csv
//! ```

use stowmem::{Device, Error, MIB, Recording, Request, host::Host};

fn main() -> Result<(), Error> {
    let device = Device::builder(Host::new())
        .limit(512 * MIB)
        .spill_to_host(48 * MIB)
        .record(Recording::to_file("out_of_memory.csv"))
        .build()?;
    let Err(error) = serve(&device);
    println!("recorded out_of_memory.csv, which ends with: {error}");
    Ok(())
}

/// Answers ever longer prompts, and keeps each one's cache.
fn serve(device: &Device) -> Result<std::convert::Infallible, Error> {
    let stream = device.default_stream();
    let alloc = |tag, bytes| stream.alloc(Request::new(bytes).tag(tag));
    let _embeddings = alloc("embeddings", 48 * MIB)?;
    let layers = (0..8).map(|_| stream.alloc_spillable(Request::new(12 * MIB).tag("weights")));
    let layers = layers.collect::<Result<Vec<_>, _>>()?;
    let (mut caches, mut prompt) = (Vec::new(), 2 * MIB);
    loop {
        let mut activations = Vec::new();
        for layer in &layers {
            let _weights = layer.pin_mut(stream)?;
            let _scores = alloc("attention scores", 4 * prompt)?;
            activations.push(alloc("activations", prompt)?);
            caches.push(alloc("kv cache", prompt / 2)?);
        }
        drop(alloc("logits", 9 * prompt)?);
        prompt += 2 * MIB;
    }
}
