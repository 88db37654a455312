//! The ranges that `record_function` and the optimizer marked, which a snapshot gives by time.

use super::record::Walk;
use crate::{ReadError, builder::Builder, objects::Value};
use hashbrown::HashMap;

/// They are the process's, so each device gets all. Those from before its first event are empty.
pub(super) fn add(walk: &Walk<'_>, list: Value, builder: &mut Builder) -> Result<(), ReadError> {
    if builder.trace.times_us.is_empty() {
        return Ok(());
    }
    let (mut open, first) = (HashMap::<_, Vec<usize>>::new(), builder.trace.blocks_before);
    for &annotation in walk.list(list, "\"external_annotations\"")? {
        let annotation = walk.record(annotation, "an annotation")?;
        let (Some(name), Some(time)) =
            (annotation.short_text("name"), annotation.number("time_us"))
        else {
            continue;
        };
        let at = builder.events_before(time);
        if annotation.text("stage") == Some(b"START") {
            open.entry(name).or_default().push(at);
        } else {
            let from = open.get_mut(&name).and_then(Vec::pop).unwrap_or(first);
            builder.annotate(&name, from, at);
        }
    }
    for (name, starts) in open {
        for from in starts {
            builder.annotate(&name, from, builder.trace.events.len());
        }
    }
    Ok(())
}
