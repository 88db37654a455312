"""Figures at one moment."""

from dataclasses import dataclass
from datetime import timedelta

__all__ = ["BudgetStats", "Counter", "DeviceStats", "SpillStats", "TagStats", "TierStats"]


@dataclass(frozen=True, kw_only=True)
class DeviceStats:
    """The bytes held are those handed out, cached, waiting and idle.

    The peaks of requested and handed-out bytes count cached blocks too.
    """

    buffers: int
    """The live buffers, but for empty ones."""
    requested_bytes: int
    """The sum of their lengths."""
    handed_out_bytes: int
    """The sum of their lengths, rounded up."""
    cached_bytes: int
    """Freed small blocks that streams keep for themselves."""
    waiting_bytes: int
    """Freed bytes that queued work may still be using."""
    idle_bytes: int
    """Free bytes that any stream could use now."""
    held_bytes: int
    """The bytes held from the backend."""
    largest_free_bytes: int
    peak_requested_bytes: int
    peak_handed_out_bytes: int
    peak_held_bytes: int
    allocations: int
    """How many buffers were ever allocated."""
    given_back_bytes: int
    """All the bytes ever given back to the backend."""
    bookkeeping_bytes: int
    """The host memory that the allocator's tables occupy."""


@dataclass(frozen=True, kw_only=True)
class BudgetStats:
    """The use of a budget and its descendants."""

    limit: int | None
    used_bytes: int
    peak_bytes: int
    refusals: int
    """How many refusals have named it."""


@dataclass(frozen=True, kw_only=True)
class Counter:
    """A figure now, its peak, and the sum of all its rises."""

    current: int
    peak: int
    total: int


@dataclass(frozen=True, kw_only=True)
class TagStats:
    """What was handed out under one tag."""

    tag: str
    handed_out_bytes: Counter
    blocks: Counter


@dataclass(frozen=True, kw_only=True)
class TierStats:
    """The spillable buffers' use of one tier. A buffer can have a copy in several."""

    buffers: int
    stored_bytes: int
    peak_stored_bytes: int
    written_bytes: int
    """All the bytes ever copied into the tier."""
    read_bytes: int
    """All the bytes ever copied out of it."""
    stalled: timedelta
    """How long callers have waited for copies of which this was the slower tier."""


@dataclass(frozen=True, kw_only=True)
class SpillStats:
    """Each tier's figures. `file` is the scratch file, and `weights` the files that are only read."""

    device: TierStats
    host: TierStats
    file: TierStats
    weights: TierStats
