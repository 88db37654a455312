//! Statistics, as the classes of `stowmem.stats`.

use crate::arguments::bytes_of;
use pyo3::{prelude::*, types::PyDict};

pub type Figures<'py> = PyResult<Bound<'py, PyAny>>;

/// Makes a class from those fields of `$from`, and from the named values.
macro_rules! make {
    ($py:expr, $class:literal, $from:expr, [$($field:ident)*] $(, $name:ident = $value:expr)*) => {{
        let fields = PyDict::new($py);
        $(fields.set_item(stringify!($field), $from.$field)?;)*
        $(fields.set_item(stringify!($name), $value)?;)*
        $py.import("stowmem.stats")?.call_method($class, (), Some(&fields))
    }};
}

pub fn of_device(py: Python<'_>, stats: stowmem::DeviceStats) -> Figures<'_> {
    make!(py, "DeviceStats", stats, [
        buffers requested_bytes handed_out_bytes cached_bytes waiting_bytes idle_bytes held_bytes
        largest_free_bytes peak_requested_bytes peak_handed_out_bytes peak_held_bytes allocations
        given_back_bytes bookkeeping_bytes
    ])
}

pub fn of_budget(py: Python<'_>, stats: stowmem::BudgetStats) -> Figures<'_> {
    make!(py, "BudgetStats", stats, [used_bytes peak_bytes refusals], limit = bytes_of(stats.limit))
}

pub fn of_tag(py: Python<'_>, stats: stowmem::TagStats) -> Figures<'_> {
    let counter = |counter: stowmem::Counter| make!(py, "Counter", counter, [current peak total]);
    make!(
        py,
        "TagStats",
        stats,
        [],
        tag = stats.tag.as_str(),
        handed_out_bytes = counter(stats.handed_out_bytes)?,
        blocks = counter(stats.blocks)?
    )
}

pub fn of_spilling(py: Python<'_>, stats: stowmem::SpillStats) -> Figures<'_> {
    let tier = |tier: stowmem::TierStats| make!(py, "TierStats", tier, [buffers stored_bytes peak_stored_bytes written_bytes read_bytes stalled]);
    make!(
        py,
        "SpillStats",
        stats,
        [],
        device = tier(stats.device)?,
        host = tier(stats.host)?,
        file = tier(stats.file)?,
        weights = tier(stats.weights)?
    )
}
