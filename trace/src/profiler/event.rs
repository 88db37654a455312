//! The few fields that are kept of an event in a profiler's trace.

use serde::Deserialize;
use serde_json::Value;

/// Each field is null if the event lacks it. Their types vary with the kind of event.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event's object")]
pub struct Event {
    pub name: Value,
    #[serde(rename = "cat")]
    pub category: Value,
    #[serde(rename = "pid")]
    pub process: Value,
    #[serde(rename = "tid")]
    pub thread: Value,
    #[serde(rename = "ts")]
    pub time: Value,
    #[serde(rename = "dur")]
    pub duration: Value,
    pub args: Option<Args>,
}

/// What a `[memory]` or `[OutOfMemory]` event says.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event's arguments")]
pub struct Args {
    #[serde(rename = "Addr")]
    pub address: Value,
    #[serde(rename = "Bytes")]
    pub bytes: Value,
    #[serde(rename = "Device Type")]
    pub device_type: Value,
    #[serde(rename = "Device Id")]
    pub device_id: Value,
    #[serde(rename = "Total Allocated")]
    pub total_allocated: Value,
    #[serde(rename = "Total Reserved")]
    pub total_reserved: Value,
}
