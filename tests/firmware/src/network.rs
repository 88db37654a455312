//! A small network whose tensors share one arena of SRAM, planned at build time and at start-up.

use cortex_m_semihosting::hprintln;
use stowmem_core::Error;
use stowmem_core::plan::{self, Arena, Buffer, Slot};

// From `stowmem plan network.csv -o src/network_plan.rs`.
include!("network_plan.rs");

/// The tensors that each layer reads. Layer `n` writes tensor `n`, at moment `n`.
const INPUTS: [&[usize]; 7] = [&[], &[0], &[1], &[2], &[1, 3], &[4], &[5]];

#[repr(align(16))]
struct Sram([u8; BANK_BYTES[0] as usize]);

/// Each layer fills its output, and then sees that its inputs are as they were written.
fn infer(slots: &[Slot], Sram(sram): &mut Sram) -> Result<(), Error> {
    let start = sram.as_ptr() as u64;
    let arena = Arena::bind(slots, 0, start..start + sram.len() as u64)?;
    let tensor = |id| {
        let range = arena.range(id).expect("every tensor is planned");
        range.start as usize..range.end as usize
    };
    for (layer, inputs) in INPUTS.iter().enumerate() {
        sram[tensor(layer)].fill(layer as u8);
        for &id in *inputs {
            let is_whole = sram[tensor(id)].iter().all(|&byte| byte == id as u8);
            assert!(is_whole, "{} was overwritten", IDS[id]);
        }
    }
    Ok(())
}

pub fn run() -> Result<(), Error> {
    let mut sram = Sram([0; BANK_BYTES[0] as usize]);
    infer(&SLOTS, &mut sram)?;

    // As when the input's shape is learnt at start-up: here every tensor is half the size.
    let buffers: [Buffer<'_>; INPUTS.len()] = core::array::from_fn(|id| {
        let last_read = INPUTS.iter().rposition(|inputs| inputs.contains(&id));
        let lifetime = id as i64..last_read.unwrap_or(id) as i64 + 1;
        Buffer::new(SLOTS[id].size / 2, lifetime).align(16)
    });
    let (mut slots, mut scratch) = ([Slot::default(); INPUTS.len()], [0; INPUTS.len()]);
    let summary = plan::greedy(&buffers, &BANK_BYTES, &mut slots, &mut scratch)
        .unwrap_or_else(|error| panic!("{error}"));
    infer(&slots, &mut sram)?;
    let (built, started) = (BANK_BYTES[0], summary.arena_bytes);
    hprintln!(
        "network: {} bytes by its table, {} planned at start-up",
        built,
        started
    );
    Ok(())
}
