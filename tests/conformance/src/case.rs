//! The protocol's JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A key or a value.
pub type Text = Option<String>;
/// A topic, a key, a value and a timestamp.
pub type Input = (String, Text, Text, i64);
/// A key, a value, a timestamp, and the index of the input that caused it.
pub type Output = (Text, Text, i64, usize);

/// A topology and its input.
#[derive(Clone, Debug, Deserialize)]
pub struct Case {
    /// Its family, seed and number.
    #[serde(default)]
    pub name: String,
    /// What it is mainly about.
    #[serde(default)]
    pub family: String,
    /// Its operators.
    pub steps: Vec<Value>,
    /// Each is processed to the end before the next.
    pub inputs: Vec<Input>,
    /// What Kafka Streams made of it.
    pub expect: Option<Outcome>,
}

impl Case {
    pub(crate) fn input_keys(&self) -> BTreeSet<String> {
        self.inputs.iter().filter_map(|input| input.1.clone()).collect()
    }
}

/// A case's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// By topic.
    pub outputs: BTreeMap<String, Vec<Output>>,
    /// The final rows of each store that a step names, sorted by key.
    pub stores: BTreeMap<String, Vec<(String, String)>>,
}

/// A word that is not in the vocabulary.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unknown {}", self.0)
    }
}

impl std::error::Error for Unsupported {}

pub(crate) fn unknown<T>(what: &str, name: &str) -> Result<T> {
    Err(Unsupported(format!("{what}: {name}")).into())
}

/// A step, or a window in one.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a>(pub &'a Value);

impl<'a> Step<'a> {
    pub fn text(self, field: &str) -> Result<&'a str> {
        self.0[field].as_str().with_context(|| format!("{} has no {field}", self.0))
    }

    pub fn millis(self, field: &str) -> Result<Duration> {
        let millis =
            self.0[field].as_u64().with_context(|| format!("{} has no {field}", self.0))?;
        Ok(Duration::from_millis(millis))
    }

    pub fn has(self, field: &str) -> bool {
        !self.0[field].is_null() && self.0[field] != false
    }

    pub fn inputs(self) -> Vec<&'a str> {
        self.0["in"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }
}
