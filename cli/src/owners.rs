//! When each block is live, and who is said to own it.

use crate::text;
use hashbrown::HashMap;
use std::{cmp::Reverse, fmt};
use stowmem_trace::{Action, Label, LabelId, Labels, Trace};

/// A block, from the event that is numbered `born` to the one that is numbered `died`.
#[derive(Clone, Copy)]
pub struct Life {
    pub block: u32,
    pub label: LabelId,
    pub born: u32,
    /// The number of events, for a block that is never freed.
    pub died: u32,
}

impl Life {
    /// One for each block, in order.
    pub fn of_blocks(trace: &Trace) -> Vec<Self> {
        let mut lives = Vec::with_capacity(trace.blocks.len());
        for (at, event) in (0..).zip(&trace.events) {
            match event.action {
                Action::Allocate => lives.push(Self {
                    block: event.block,
                    label: trace.blocks[event.block as usize].label,
                    born: at,
                    died: trace.events.len() as u32,
                }),
                Action::Free => lives[event.block as usize].died = at,
                _ => {}
            }
        }
        lives
    }

    /// As [`Life::of_blocks`], but a block that changes its label begins a new life.
    pub fn by_label(trace: &Trace) -> Vec<Self> {
        let mut lives = Self::of_blocks(trace);
        for change in &trace.relabels {
            let life = &mut lives[change.block as usize];
            let died = change.at as u32;
            let earlier = Self { died, ..*life };
            (life.born, life.label) = (died, change.label);
            lives.push(earlier);
        }
        lives
    }

    pub fn size(self, trace: &Trace) -> u64 {
        trace.blocks[self.block as usize].size
    }

    /// Which of some sorted moments it is live at. A moment is a number of events done.
    pub fn among(self, moments: &[usize]) -> std::ops::Range<usize> {
        let past = |event: u32| moments.partition_point(|&at| at <= event as usize);
        past(self.born)..past(self.died)
    }
}

/// Who a block is put down to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner<'a> {
    /// A line of code or a tag; see [`Label`].
    Named { name: &'a str, via: &'a str },
    /// The file doesn't say, since the block is older than the recording.
    Earlier,
    /// The file doesn't say. If it names no block at all, the size is all there is to go by.
    Unnamed(Option<u64>),
}

impl<'a> Owner<'a> {
    /// Gives the owner of each of a trace's lives.
    pub fn finder(trace: &'a Trace) -> impl Fn(Life) -> Self {
        let has_names = (trace.blocks.iter()).any(|block| block.label != Labels::NONE);
        move |life| {
            let is_earlier = (life.block as usize) < trace.blocks_before;
            Self::named(&trace.labels[life.label]).unwrap_or(
                match is_earlier && trace.blocks_before < trace.events.len() {
                    true => Self::Earlier,
                    false => Self::Unnamed((!has_names).then(|| life.size(trace))),
                },
            )
        }
    }

    pub fn named(label: &'a Label) -> Option<Self> {
        let (name, via) = (&*label.name, &*label.via);
        (!name.is_empty()).then_some(Self::Named { name, via })
    }
}

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Named { name, via: "" } => f.write_str(&text::shortened(name)),
            Self::Named { name, via } => {
                write!(f, "{} → {}", text::shortened(name), text::shortened(via))
            }
            Self::Earlier => f.write_str("blocks from before the recording"),
            Self::Unnamed(Some(size)) => write!(f, "unnamed blocks of {}", text::bytes(size)),
            Self::Unnamed(None) => f.write_str("unnamed blocks"),
        }
    }
}

/// Some live blocks, added up.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Amount {
    pub bytes: u64,
    pub blocks: usize,
}

impl Amount {
    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.blocks += other.blocks;
    }
}

/// The lives that are live once `at` events are done.
pub fn live_at(lives: &[Life], at: usize) -> impl Iterator<Item = Life> {
    let is_live = move |life: &Life| (life.born as usize) < at && at <= life.died as usize;
    lives.iter().copied().filter(is_live)
}

/// Who holds what once `at` events are done, the largest first.
pub fn holders<'a>(trace: &'a Trace, lives: &[Life], at: usize) -> Vec<(Owner<'a>, Amount)> {
    let mut amounts = HashMap::<_, Amount>::new();
    let owner_of = Owner::finder(trace);
    for life in live_at(lives, at) {
        let (amount, bytes) = (amounts.entry(owner_of(life)).or_default(), life.size(trace));
        amount.add(Amount { bytes, blocks: 1 });
    }
    let mut amounts: Vec<_> = amounts.into_iter().collect();
    amounts.sort_unstable_by_key(|&(owner, amount)| (Reverse(amount.bytes), owner));
    amounts
}
