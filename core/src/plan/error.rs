//! Why there is no plan, or why one is wrong.

use super::{Buffer, buffer::all_banks};
use core::fmt;

/// Why there is no plan, or why [`check`](super::check) refuses one. Buffers are named by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they hold")]
pub enum PlanError {
    /// Something is wrong with one buffer, or with its slot.
    #[non_exhaustive]
    Invalid { buffer: usize, fault: Fault },
    /// Two buffers have the same bytes at `moment`. From a planner: their fixed offsets clash.
    #[non_exhaustive]
    Clash {
        buffer: usize,
        earlier: usize,
        moment: i64,
    },
    /// No plan was found within the capacity.
    DoesNotFit(Misfit),
    /// Another argument makes no sense; the text says which.
    InvalidArgument(&'static str),
}

/// What is wrong with one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Its lifetime ends before it starts.
    BackwardLifetime,
    /// Its alignment is 0.
    ZeroAlignment,
    /// Its offset is not a multiple of its alignment.
    MisalignedOffset,
    /// A gap is backward, outside the lifetime, or not after the one before it.
    MisplacedGap,
    /// A gap's window is backward, or outside the buffer.
    MisplacedWindow,
    /// It is allowed in none of the banks.
    NoBank,
    /// With it, the sizes, their padding and the highest fixed offset pass 2⁶³ over the number of banks.
    Overflow,
    /// Its slot differs from it in size, alignment or fixed offset.
    WrongSlot,
    /// Its slot is not inside a bank that it is allowed in.
    OutsideItsBanks,
}

/// Where a problem doesn't fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Misfit {
    /// Whether it is certain that no plan fits. If not, more effort may find one.
    pub proved: bool,
    /// When too much is live, or else where the planner failed most often.
    pub moment: i64,
    /// The banks that are short of room, a bit for each.
    pub banks: u32,
    /// What those banks hold together.
    pub capacity_bytes: u64,
    /// The bytes in use at that moment by buffers that can go nowhere else.
    pub live_bytes: u64,
    /// The buffer that found no room, if one stands out.
    pub buffer: Option<usize>,
    /// The banks that are not among `banks`.
    other_banks: u32,
}

impl Misfit {
    /// Describes `moment` in those of the banks of `capacities` that are in `banks`.
    pub(super) fn at(moment: i64, banks: u32, buffers: &[Buffer<'_>], capacities: &[u64]) -> Self {
        let all = all_banks(capacities.len());
        let short = (0..capacities.len()).filter(|bank| banks >> bank & 1 == 1);
        let mut misfit = Self {
            proved: false,
            moment,
            banks: all & banks,
            capacity_bytes: short.fold(0, |sum, bank| capacities[bank].saturating_add(sum)),
            live_bytes: 0,
            buffer: None,
            other_banks: all & !banks,
        };
        let live = misfit.in_the_way(buffers);
        misfit.live_bytes = live.map(|id| buffers[id].bytes_at(moment)).sum();
        misfit.proved = misfit.live_bytes > misfit.capacity_bytes;
        misfit
    }

    /// Describes the first moment of a buffer that found no room.
    pub(super) fn of(id: usize, buffers: &[Buffer<'_>], capacities: &[u64]) -> Self {
        let buffer = &buffers[id];
        let mut misfit = Self::at(buffer.lower, buffer.banks, buffers, capacities);
        misfit.buffer = Some(id);
        misfit.proved |= !buffer.fits_alone(capacities);
        misfit
    }

    /// The indices of the buffers that need those banks at that moment.
    pub fn in_the_way<'a>(
        &self,
        buffers: &'a [Buffer<'a>],
    ) -> impl Iterator<Item = usize> + use<'a> {
        let misfit = *self;
        (0..buffers.len()).filter(move |&id| {
            let confined = buffers[id].banks & misfit.other_banks == 0;
            misfit.buffer == Some(id) || confined && buffers[id].bytes_at(misfit.moment) > 0
        })
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let capacity = self.capacity_bytes;
        match self.proved {
            true => write!(f, "no plan fits in {capacity} bytes (proved)")?,
            false => write!(
                f,
                "found no plan that fits in {capacity} bytes (not proved)"
            )?,
        }
        let (live, moment) = (self.live_bytes, self.moment);
        write!(f, ": {live} bytes are live at moment {moment}")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BackwardLifetime => "its lifetime ends before it starts",
            Self::ZeroAlignment => "its alignment is 0",
            Self::MisalignedOffset => "its offset is not a multiple of its alignment",
            Self::MisplacedGap => {
                "a gap is backward, outside its lifetime, or not after the gap before"
            }
            Self::MisplacedWindow => "a gap's window is backward, or reaches past its size",
            Self::NoBank => "it is allowed in none of the banks",
            Self::Overflow => "with it, sizes and offsets overflow the limit of 2^63 bytes in all",
            Self::WrongSlot => "its slot has another size or alignment, or not its fixed offset",
            Self::OutsideItsBanks => "its slot is not inside a bank that it is allowed in",
        })
    }
}

impl fmt::Display for PlanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Invalid { buffer, fault } => write!(f, "buffer {buffer}: {fault}"),
            Self::Clash {
                buffer,
                earlier,
                moment,
            } => write!(
                f,
                "buffer {buffer}: at its offset it overlaps buffer {earlier} at moment {moment}"
            ),
            Self::DoesNotFit(misfit) => {
                misfit.fmt(f)?;
                (misfit.buffer).map_or(Ok(()), |id| write!(f, ", and buffer {id} has no room"))
            }
            Self::InvalidArgument(why) => f.write_str(why),
        }
    }
}

impl core::error::Error for PlanError {}
