//! Runs the conformance cases on Millbeck. `README.md` has the protocol.

mod case;
mod plan;
mod probe;
mod stores;
mod vocabulary;

use std::collections::BTreeMap;

use anyhow::Result;
use millbeck::serdes::{Nullable, Utf8};
use millbeck::{Optimization, Record, TestDriver, Timestamp, Topic};

pub use crate::case::{Case, Input, Outcome, Output, Text, Unsupported};
pub use crate::plan::{Built, build};

/// How a case is run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The DSL's optimizations.
    pub optimization: Optimization,
    /// Whether the record caches are on.
    pub cache: bool,
    /// The number of inputs from one commit to the next. 0 is taken for 1.
    pub commit_every: usize,
    /// Whether the results are an application's, rather than repeat the faults that the README lists.
    pub mends_java_faults: bool,
}

/// The cases in `cases.jsonl`, or in the file that `CONFORMANCE_CASES` names.
pub fn committed_cases() -> Result<Vec<Case>> {
    let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/cases.jsonl");
    let text =
        std::fs::read_to_string(std::env::var("CONFORMANCE_CASES").unwrap_or(committed.into()))?;
    text.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// A topic of a case.
fn topic(name: &str) -> Topic<Text, Text> {
    Topic::new(name, Nullable(Utf8), Nullable(Utf8))
}

/// The record for one of a case's inputs.
fn record((_, key, value, millis): &Input) -> Record<Text, Text> {
    Record::new(key.clone(), value.clone(), Timestamp::from_millis(*millis))
}

/// Runs a case on the test driver.
pub fn replay(case: &Case, settings: Settings) -> Result<Outcome> {
    let Built { topology, sinks, stores } = match settings.mends_java_faults {
        true => plan::build_with(Default::default(), case, "", settings.optimization)?,
        false => build(case, "", settings.optimization)?,
    };
    let driver = TestDriver::builder(&topology).record_cache(settings.cache);
    let mut driver =
        if settings.commit_every > 1 { driver.manual_commits() } else { driver }.build()?;
    let mut outputs = BTreeMap::<String, Vec<Output>>::new();
    for (index, input) in case.inputs.iter().enumerate() {
        driver.pipe(&topic(&input.0), record(input))?;
        if (index + 1) % settings.commit_every.max(1) == 0 || index + 1 == case.inputs.len() {
            driver.commit()?;
        }
        for sink in &sinks {
            let records = driver.read(&topic(sink))?.into_iter();
            let rows = records.map(|it| (it.key, it.value, it.timestamp.as_millis(), index));
            outputs.entry(sink.clone()).or_default().extend(rows);
        }
    }
    let stores = stores.into_iter().map(|(name, read)| Ok((name, read(&mut driver)?)));
    Ok(Outcome { outputs, stores: stores.collect::<Result<_>>()? })
}
