//! Verifies a plan, whoever made it. It reads the buffers' fields and calls nothing of the planners'.

use super::{Buffer, Fault, PlanError, Slot};
use alloc::{collections::BTreeMap, vec::Vec};

/// Some bytes of a buffer come into use, or go out of it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Change {
    moment: i64,
    /// At one moment, bytes leave before others arrive.
    arrives: bool,
    buffer: usize,
    start: u64,
    end: u64,
}

/// Checks that `slots` is a right plan for `buffers` in banks of `capacities`, in O(n log n).
///
/// # Errors
/// The first buffer that is malformed or misplaced, or else the earliest [`PlanError::Clash`].
pub fn check(buffers: &[Buffer<'_>], capacities: &[u64], slots: &[Slot]) -> Result<(), PlanError> {
    if buffers.len() != slots.len() {
        let why = "there must be one slot for each buffer";
        return Err(PlanError::InvalidArgument(why));
    }
    let mut changes = Vec::with_capacity(2 * buffers.len());
    for (id, (buffer, slot)) in buffers.iter().zip(slots).enumerate() {
        check_slot(buffer, slot, capacities)
            .and_then(|()| list_changes(id, buffer, slot.offset, &mut changes))
            .map_err(|fault| PlanError::Invalid { buffer: id, fault })?;
    }
    changes.sort_unstable();

    let mut in_use = BTreeMap::<(u8, u64), &Change>::new();
    for change in &changes {
        let bank = slots[change.buffer].bank;
        if !change.arrives {
            in_use.remove(&(bank, change.start));
            continue;
        }
        let nearest = in_use.range((bank, 0)..(bank, change.end)).next_back();
        if let Some((_, other)) = nearest.filter(|(_, other)| other.end > change.start) {
            return Err(PlanError::Clash {
                buffer: change.buffer.max(other.buffer),
                earlier: change.buffer.min(other.buffer),
                moment: change.moment,
            });
        }
        in_use.insert((bank, change.start), change);
    }
    Ok(())
}

fn check_slot(buffer: &Buffer<'_>, slot: &Slot, capacities: &[u64]) -> Result<(), Fault> {
    let allowed = buffer.banks.checked_shr(slot.bank.into()).unwrap_or(0) & 1 == 1;
    let capacity = capacities.get(usize::from(slot.bank)).filter(|_| allowed);
    let end = slot.offset.checked_add(slot.size);
    let moved = buffer.offset.is_some_and(|fixed| fixed != slot.offset);
    match slot.offset.checked_rem(buffer.align) {
        None => Err(Fault::ZeroAlignment),
        _ if moved || (slot.size, slot.align) != (buffer.size, buffer.align) => {
            Err(Fault::WrongSlot)
        }
        Some(1..) => Err(Fault::MisalignedOffset),
        Some(0) => match (end, capacity) {
            (Some(end), Some(&capacity)) if end <= capacity => Ok(()),
            _ => Err(Fault::OutsideItsBanks),
        },
    }
}

fn list_changes(
    id: usize,
    buffer: &Buffer<'_>,
    offset: u64,
    changes: &mut Vec<Change>,
) -> Result<(), Fault> {
    let mut uses = |lower: i64, upper: i64, start: u64, end: u64| {
        if lower < upper && start < end {
            changes.extend(
                [(lower, true), (upper, false)].map(|(moment, arrives)| Change {
                    moment,
                    arrives,
                    buffer: id,
                    start: offset + start,
                    end: offset + end,
                }),
            );
        }
    };
    if buffer.upper < buffer.lower {
        return Err(Fault::BackwardLifetime);
    }
    let mut busy_from = buffer.lower;
    for gap in buffer.gaps {
        if ![busy_from, gap.lower, gap.upper, buffer.upper].is_sorted() {
            return Err(Fault::MisplacedGap);
        }
        if ![gap.kept_start, gap.kept_end, buffer.size].is_sorted() {
            return Err(Fault::MisplacedWindow);
        }
        uses(busy_from, gap.lower, 0, buffer.size);
        uses(gap.lower, gap.upper, gap.kept_start, gap.kept_end);
        busy_from = gap.upper;
    }
    uses(busy_from, buffer.upper, 0, buffer.size);
    Ok(())
}
