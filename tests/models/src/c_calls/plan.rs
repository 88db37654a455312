//! Planning from C: sound and unsound problems, in arrays of exactly the lengths given.

use super::*;

unsafe extern "C" {
    fn stowmem_plan_solve(problem: Words, slots: *mut [u64; 2], result: *mut u64) -> i32;
    fn stowmem_plan_check(problem: Words, slots: *const [u64; 2]) -> i32;
}

pub(super) fn run(script: &[u8]) -> Counts {
    let ([count, capacity, banks, _], steps) = steps(script);
    let buffers = steps
        .iter()
        .take(usize::from(count % 8))
        .map(|&[bytes, lower, life, align]| {
            let (lower, life) = (u64::from(lower % 16), u64::from(life % 32));
            let bytes = if bytes == 255 { u64::MAX } else { bytes.into() };
            [
                bytes,
                lower,
                lower + life,
                [0, 4, 64, 3][usize::from(align / 82)],
                0,
                0,
                0,
                0,
                0,
            ]
        });
    let buffers = Vec::from_iter(buffers);
    let capacities = vec![u64::from(capacity) * 2; usize::from(banks % 3)];
    let (first, banks) = (buffers.as_ptr() as u64, capacities.as_ptr() as u64);
    let problem = [
        56,
        first,
        buffers.len() as u64,
        banks,
        capacities.len() as u64,
        0,
        1000,
    ];
    let (mut slots, mut result) = (vec![[0; 2]; buffers.len()], [24, 0, 0]);
    let status =
        unsafe { stowmem_plan_solve(problem.as_ptr(), slots.as_mut_ptr(), result.as_mut_ptr()) };
    expect(status, &[OK, INVALID_ARGUMENT, OUT_OF_MEMORY]);
    let checked = unsafe { stowmem_plan_check(problem.as_ptr(), slots.as_ptr()) };
    expect(checked, &[if status == OK { OK } else { INVALID_ARGUMENT }]);
    assert!(result[1] >= result[2]);
    let mut counts = Counts::new();
    counts.add("plans", status == OK);
    counts
}
