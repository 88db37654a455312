//! JSON files, which are streamed, and told apart by what they hold.
//!
//! J1. Only a snapshot is kept whole. Of other files, one event is parsed at a time.
//! J2. The parser reads at most [`limits::STRING_BYTES`] for one event or plain value.

mod values;

use super::{
    Devices, ReadError, Trace, limits,
    objects::{Document, Value},
    profiler::{Event, Profile},
    snapshot,
    timeline::Timeline,
};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use std::{
    cell::Cell,
    fmt,
    io::{self, BufReader, Read},
    marker::PhantomData,
};
use values::Values;

/// The keys of a snapshot that its reader looks at.
const SNAPSHOT_KEYS: [&str; 4] = [
    "segments",
    "device_traces",
    "external_annotations",
    "allocator_settings",
];

/// `head` is the start of `input`.
pub(super) fn read(
    head: &[u8],
    input: impl Read,
    devices: Devices,
) -> Result<Vec<Trace>, ReadError> {
    let meter = Meter::default();
    let input = BufReader::with_capacity(64 << 10, Metered(input, &meter));
    let mut parser = serde_json::Deserializer::from_reader(input);
    let mut file = File {
        meter: &meter,
        values: Values::new(&meter),
        snapshot: Vec::new(),
        profile: Profile::default(),
    };
    let start: Vec<u8> = head
        .iter()
        .copied()
        .filter(|byte| !byte.is_ascii_whitespace())
        .collect();
    let root = match &start[..] {
        [b'[', b'[', rest @ ..] if is_summed_timeline(rest) => {
            return Err(ReadError::new(
                "this memory timeline has totals by category, and no single blocks: \
                 give export_memory_timeline a name that ends in .raw.json.gz",
            ));
        }
        [b'[', b'[', ..] => {
            return devices.read_the_only("a memory timeline", || {
                let mut timeline = Timeline::default();
                let entries = meter.each("[time, action, bytes, category]", |entry| {
                    timeline.take(entry)
                });
                meter.explain(entries.deserialize(&mut parser).and_then(|()| parser.end()))?;
                timeline.finish()
            });
        }
        [b'[', ..] if start.windows(5).any(|text| text == b"\"ph\":") => {
            file.events(&mut parser).map(|()| None)
        }
        [b'[', ..] => file.values.deserialize(&mut parser).map(Some),
        _ => parser.deserialize_map(&mut file).map(|()| None),
    };
    let root = meter.explain(root.and_then(|root| parser.end().map(|()| root)))?;

    let mut objects = file.values.objects;
    let root = match root {
        Some(segments) => segments,
        None if file.profile.events > 0 => return file.profile.finish(devices),
        None if !file.snapshot.is_empty() => Value::Dict(objects.add_container(&file.snapshot)?),
        None => {
            return Err(ReadError::new(
                "this JSON has neither a profiler's \"traceEvents\" nor a snapshot's \"segments\"",
            ));
        }
    };
    snapshot::read(&Document { objects, root }, devices)
}

/// Whether what follows `[[` is a list of times, and not an entry of four numbers.
fn is_summed_timeline(rest: &[u8]) -> bool {
    let mut lists = rest.split(|&byte| byte == b']');
    let commas = lists
        .next()
        .unwrap_or_default()
        .iter()
        .filter(|&&byte| byte == b',');
    commas.count() > 3 || lists.next().is_some_and(|next| next.starts_with(b",[["))
}

/// A file's outermost object.
struct File<'a> {
    meter: &'a Meter,
    values: Values<'a>,
    /// Keys and values, in turn.
    snapshot: Vec<Value>,
    profile: Profile,
}

impl File<'_> {
    fn events<'de, D: Deserializer<'de>>(&mut self, parser: D) -> Result<(), D::Error> {
        self.meter
            .each("events", |event: Event| self.profile.take(&event))
            .deserialize(parser)
    }
}

impl<'de> DeserializeSeed<'de> for &mut File<'_> {
    type Value = ();
    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        self.events(parser)
    }
}

impl<'de> Visitor<'de> for &mut File<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            self.meter.restart();
            match key.as_str() {
                "traceEvents" => map.next_value_seed(&mut *self)?,
                "deviceProperties" => self.profile.take_devices(&map.next_value()?),
                key if SNAPSHOT_KEYS.contains(&key) => {
                    let pair = [
                        (&mut self.values).visit_str(key)?,
                        map.next_value_seed(&mut self.values)?,
                    ];
                    self.snapshot.extend(pair);
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

/// See [`Meter::each`].
struct Each<'a, F, T>(&'a Meter, &'static str, F, PhantomData<T>);

impl<'de, T: de::Deserialize<'de>, F: FnMut(T) -> Result<(), ReadError>> DeserializeSeed<'de>
    for Each<'_, F, T>
{
    type Value = ();
    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_seq(self)
    }
}

impl<'de, T: de::Deserialize<'de>, F: FnMut(T) -> Result<(), ReadError>> Visitor<'de>
    for Each<'_, F, T>
{
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {}", self.1)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.restart();
            self.0.pass((self.2)(item))?;
        }
        Ok(())
    }
}

/// Keeps J2, and carries our own errors through the parser.
#[derive(Default)]
struct Meter {
    bytes: Cell<u64>,
    error: Cell<Option<ReadError>>,
}

impl Meter {
    /// Hands each item of a list of `what` to `take`.
    fn each<T, F: FnMut(T) -> Result<(), ReadError>>(
        &self,
        what: &'static str,
        take: F,
    ) -> Each<'_, F, T> {
        Each(self, what, take, PhantomData)
    }

    fn restart(&self) {
        self.bytes.set(0);
    }

    fn pass<T, E: de::Error>(&self, result: Result<T, ReadError>) -> Result<T, E> {
        result.map_err(|error| {
            self.error.set(Some(error));
            E::custom("refused")
        })
    }

    fn explain<T>(&self, result: serde_json::Result<T>) -> Result<T, ReadError> {
        result.map_err(|error| match self.error.take() {
            Some(ours) => ours,
            None if error.is_io() => io::Error::from(error).into(),
            None if error.is_eof() => {
                ReadError::new("the JSON is cut off").on_line(error.line() as u64)
            }
            None => {
                // The parser's message quotes a string whole.
                let message = error.to_string();
                let how = message
                    .rsplit_once(" at line ")
                    .map_or(&*message, |parts| parts.0);
                let how: String = how.chars().take(200).collect();
                let cause = format!(
                    "the JSON is damaged, or no kind of trace: {how}, at column {}",
                    error.column()
                );
                ReadError::new(cause).on_line(error.line() as u64)
            }
        })
    }
}

struct Metered<'a, R>(R, &'a Meter);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(input, meter) = self;
        if meter.bytes.get() > limits::STRING_BYTES {
            let limit =
                ReadError::over_limit(limits::STRING_BYTES, "bytes in one JSON event or string");
            return Err(io::Error::other(limit));
        }
        let len = input.read(buffer)?;
        meter.bytes.set(meter.bytes.get() + len as u64);
        Ok(len)
    }
}
