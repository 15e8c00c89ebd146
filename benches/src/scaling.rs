//! `scaling` and `cores`: what becomes of a record's cost as an application grows.

use anyhow::{Context, Result};
use serde_json::json;

use crate::Options;
use crate::data::{Broker, Input, KEYS, PARTITIONS};
use crate::job::{Guarantee, Workload, name};
use crate::measure::{Figures, Harness, Side};

const HEAVY_RECORDS: u64 = 100_000;

fn median(
    harness: &Harness,
    options: &Options,
    input: &Input,
    workers: usize,
    workload: Workload,
    guarantee: Guarantee,
) -> Result<Figures> {
    let runs = (0..options.runs)
        .map(|_| harness.run_on(workers, input, Side::Millbeck, workload, guarantee));
    Figures::median(&runs.collect::<Result<Vec<_>>>()?).context("no run")
}

pub fn sizes(harness: &Harness, options: &Options) -> Result<()> {
    let usual = options.records;
    let cases = [
        (usual / 5, KEYS, PARTITIONS),
        (usual * 2, KEYS, PARTITIONS),
        (usual, KEYS, PARTITIONS),
        (usual, KEYS * 10, PARTITIONS),
        (usual, KEYS * 100, PARTITIONS),
        (usual, KEYS, PARTITIONS * 10),
        (usual, KEYS, PARTITIONS * 100),
    ];
    for (records, keys, partitions) in cases {
        let broker = Broker::new(&harness.broker.address, partitions);
        let harness =
            Harness { broker, classpath: String::new(), settings: harness.settings.clone() };
        let input = harness.broker.fill(
            &format!("scaling-{records}-{keys}-{partitions}"),
            keys,
            records,
        )?;
        for &guarantee in &options.guarantees {
            let figures = median(&harness, options, &input, 1, Workload::Count, guarantee)?;
            let (guarantee, cpu, memory) =
                (name(&guarantee), figures.cpu_us_per_record, figures.peak_rss_mb);
            let line = json!({
                "workload": "scaling", "guarantee": guarantee, "millbeck": figures,
                "records": records, "keys": keys, "partitions": partitions,
            });
            let size = format!("{records} records, {keys} keys, {partitions} partitions");
            options.report(
                &line,
                &format!("scaling, {guarantee}, {size}: {cpu:.2} µs a record, {memory} MB"),
            )?;
        }
        harness.broker.delete_topic(&input.topic)?;
    }
    Ok(())
}

pub fn cores(harness: &Harness, options: &Options) -> Result<()> {
    let input = harness.broker.fill("cores.in", KEYS, HEAVY_RECORDS)?;
    for &guarantee in &options.guarantees {
        let [one, two] = [1, 2]
            .map(|workers| median(harness, options, &input, workers, Workload::Cores, guarantee));
        let (one, two, guarantee) = (one?, two?, name(&guarantee));
        let speedup = (100.0 * two.records_per_s / one.records_per_s).round() / 100.0;
        let line = json!({
            "workload": "cores", "guarantee": guarantee, "millbeck": two, "one_worker": one, "speedup": speedup,
        });
        options.report(
            &line,
            &format!("cores, {guarantee}: two workers are {speedup} times as fast as one"),
        )?;
    }
    harness.broker.delete_topic(&input.topic)
}
