//! JSON as the objects that a pickle of the same data would give.

use super::Meter;
use crate::{
    ReadError,
    objects::{Objects, Value},
};
use hashbrown::HashMap;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use std::fmt;

pub(super) struct Values<'a> {
    pub objects: Objects,
    meter: &'a Meter,
    /// JSON spells out each frame's names every time. They are kept once.
    texts: HashMap<Box<str>, Value>,
    /// The items of the containers that are open.
    open: Vec<Value>,
}

impl<'a> Values<'a> {
    pub fn new(meter: &'a Meter) -> Self {
        Self {
            objects: Objects::default(),
            meter,
            texts: HashMap::new(),
            open: Vec::new(),
        }
    }

    fn text(&mut self, text: &str) -> Result<Value, ReadError> {
        const SHARED_UP_TO: usize = 4096;
        if let Some(&value) = self.texts.get(text) {
            return Ok(value);
        }
        let value = self.objects.add_text(text.as_bytes())?;
        if text.len() <= SHARED_UP_TO {
            self.objects.charge(text.len() + 64)?;
            self.texts.insert(text.into(), value);
        }
        Ok(value)
    }

    /// Makes a container of the items that `next` gives.
    fn container<E: Error>(
        &mut self,
        mut next: impl FnMut(&mut Self) -> Result<Option<Value>, E>,
    ) -> Result<u32, E> {
        const BATCH: usize = 1024;
        let index = self.meter.pass(self.objects.add_container(&[]))?;
        let start = self.open.len();
        loop {
            let item = next(self)?;
            self.open.extend(item);
            if item.is_none() || self.open.len() - start == BATCH {
                self.meter
                    .pass(self.objects.extend(index, &self.open[start..]))?;
                self.open.truncate(start);
            }
            if item.is_none() {
                return Ok(index);
            }
        }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Values<'_> {
    type Value = Value;
    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        self.meter.restart();
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Values<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Small(value.into()))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Value, E> {
        self.meter.pass(self.objects.add_number(number))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        self.meter.pass(self.text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        self.container(|values| items.next_element_seed(values))
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut at_key = false;
        let next = |values: &mut Values<'_>| {
            at_key = !at_key;
            match at_key {
                true => map.next_key_seed(values),
                false => map.next_value_seed(values).map(Some),
            }
        };
        self.container(next).map(Value::Dict)
    }
}
