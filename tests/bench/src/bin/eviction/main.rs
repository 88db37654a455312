//! The bytes that a device restores, beside least-recently-used and Belady's optimum.
//!
//! Usage: `eviction [RESIDENT_BUFFERS...]`, by default 100 and 10,000. It counts, and times nothing.

mod patterns;

use patterns::{PATTERNS, SIZES, Workload};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut counts = Vec::new();
    for text in std::env::args().skip(1) {
        let count = text
            .parse()
            .ok()
            .filter(|it| (20..=1_000_000).contains(it) && it % 4 == 0);
        counts.push(count.ok_or("each argument is a count of buffers, from 20 to 1,000,000, and a multiple of 4 so that the room is whole pages")?);
    }
    for fit in if counts.is_empty() {
        vec![100, 10_000]
    } else {
        counts
    } {
        println!("\n| {fit} resident | All 2 MiB | 128 KiB to 2 MiB | 0.75 to 12 MiB |");
        println!("|---|---|---|---|");
        for (name, pattern) in PATTERNS {
            print!("| {name} |");
            for (is_mixed, unit_bytes) in SIZES {
                let workload = Workload::new(pattern, fit, is_mixed);
                let (over_lru, over_optimum) = workload.ratios(unit_bytes)?;
                print!(" {over_lru:.2}; {over_optimum:.2} |");
            }
            println!();
        }
    }
    Ok(())
}
