//! The ranges that `record_function` and the optimizer marked, which a snapshot gives by time.

use super::record::Walk;
use crate::{ReadError, builder::Builder, objects::Value};
use hashbrown::HashMap;

/// Adds those that overlap the recording. They are the process's, so each device gets all.
pub(super) fn add(walk: &Walk<'_>, list: Value, builder: &mut Builder) -> Result<(), ReadError> {
    let mut open = HashMap::<_, Vec<usize>>::new();
    for &annotation in walk.list(list, "\"external_annotations\"")? {
        let annotation = walk.record(annotation, "an annotation")?;
        let (Some(name), Some(time)) =
            (annotation.short_text("name"), annotation.number("time_us"))
        else {
            continue;
        };
        let (at, first) = (builder.events_before(time), builder.trace.blocks_before);
        if annotation.text("stage") == Some(b"START") {
            open.entry(name).or_default().push(at.unwrap_or(first));
            continue;
        }
        let from = open.get_mut(&name).and_then(Vec::pop).unwrap_or(first);
        if let Some(to) = at {
            builder.annotate(&name, from, to);
        }
    }
    if !builder.trace.times_us.is_empty() {
        for (name, starts) in open {
            for from in starts {
                builder.annotate(&name, from, builder.trace.events.len());
            }
        }
    }
    Ok(())
}
