//! `async`: records a second through one task, when each takes a call of 10 ms.

use std::time::{Duration, Instant};

use anyhow::Result;
use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::Bytes;
use millbeck::{Application, Calls, Optimization};
use serde_json::json;

use crate::Options;
use crate::job::{Guarantee, Workload, name};
use crate::measure::{Harness, median};
use crate::process::PATIENCE;

const KEYS: u64 = 1000;
const CALL: Duration = Duration::from_millis(10);
/// The calls in flight, and the records that they are given.
const CASES: [(usize, u64); 2] = [(256, 150_000), (1, 400)];

/// From the task's start to the commit of its last record.
fn rate(
    harness: &Harness,
    guarantee: Guarantee,
    (limit, records): (usize, u64),
    run: u8,
) -> Result<f64> {
    let (id, state) = (format!("async-{}-{limit}-{run}", name(&guarantee)), tempfile::tempdir()?);
    let input = harness.broker.fill_one_partition(&format!("{id}-in"), KEYS, records)?;
    harness.broker.create_topic(&id)?;
    let (observer, builder) = (harness.broker.observer(&id)?, StreamsBuilder::new());
    let call = async |_, value| {
        tokio::time::sleep(CALL).await;
        Ok(value)
    };
    let results =
        builder.stream(&*input.topic, Bytes, Bytes).map_values_async(Calls::up_to(limit), call);
    results.with_value_serde(Bytes).to(&*id);
    let topology = builder.build(Optimization::default())?;
    let config =
        crate::ours::config(&harness.job(&id, state.path(), &input, Workload::Async, guarantee))?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let seconds = runtime.block_on(async {
        let application = Application::start(topology, config).await?;
        let processed = async |records| {
            while application.stats().processed < records {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(PATIENCE, processed(1)).await?;
        let began = Instant::now();
        tokio::time::timeout(PATIENCE, processed(records)).await?;
        application.drain().await?;
        let seconds = began.elapsed().as_secs_f64();
        application.close().await?;
        anyhow::Ok(seconds)
    })?;
    observer.check_output(&id, Workload::Map, &input)?;
    Ok(records as f64 / seconds)
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    for &guarantee in &options.guarantees {
        let [many, one] = CASES.map(|case| {
            let rates = (0..options.runs).map(|run| rate(harness, guarantee, case, run));
            anyhow::Ok(
                median(rates.collect::<Result<Vec<_>>>()?.into_iter()).unwrap_or(0.0).round(),
            )
        });
        let (many, one, guarantee, limit) = (many?, one?, name(&guarantee), CASES[0].0);
        let line = json!({
            "workload": "async", "guarantee": guarantee,
            "millbeck": { "records_per_s": many }, "one_at_a_time": { "records_per_s": one },
        });
        let text = format!(
            "async, {guarantee}: {many} records/s with {limit} calls in flight, {one} with one"
        );
        options.report(&line, &text)?;
    }
    Ok(())
}
