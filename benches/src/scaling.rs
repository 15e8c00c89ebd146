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

/// Each case takes turns with the usual one, so that a drift in the machine's speed falls on both.
pub fn sizes(harness: &Harness, options: &Options) -> Result<()> {
    let prepare = |(records, keys, partitions)| -> Result<(Harness, Input)> {
        let broker = Broker::new(&harness.broker.address, partitions);
        let input =
            broker.fill(&format!("scaling-{records}-{keys}-{partitions}"), keys, records)?;
        Ok((
            Harness { broker, classpath: String::new(), settings: harness.settings.clone() },
            input,
        ))
    };
    let records = options.records;
    let usual = prepare((records, KEYS, PARTITIONS))?;
    let cases = [
        (records / 5, KEYS, PARTITIONS),
        (records * 2, KEYS, PARTITIONS),
        (records, KEYS * 10, PARTITIONS),
        (records, KEYS * 100, PARTITIONS),
        (records, KEYS, PARTITIONS * 10),
        (records, KEYS, PARTITIONS * 100),
    ];
    for (records, keys, partitions) in cases {
        let case = prepare((records, keys, partitions))?;
        for &guarantee in &options.guarantees {
            let run = |(harness, input): &(Harness, Input)| {
                harness.run(input, Side::Millbeck, Workload::Count, guarantee)
            };
            let pairs = (0..options.runs).map(|_| Ok((run(&usual)?, run(&case)?)));
            let (of_usual, of_case): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
            let (against, figures) =
                Figures::median(&of_usual).zip(Figures::median(&of_case)).context("no run")?;
            let (guarantee, cpu, memory) =
                (name(&guarantee), figures.cpu_us_per_record, figures.peak_rss_mb);
            let line = json!({
                "workload": "scaling", "guarantee": guarantee, "millbeck": figures, "usual": against,
                "records": records, "keys": keys, "partitions": partitions,
            });
            let size = format!("{records} records, {keys} keys, {partitions} partitions");
            let times = cpu / against.cpu_us_per_record;
            options.report(
                &line,
                &format!(
                    "scaling, {guarantee}, {size}: {cpu:.2} µs a record, {times:.2} times the usual, {memory} MB"
                ),
            )?;
        }
        harness.broker.delete_topic(&case.1.topic)?;
    }
    harness.broker.delete_topic(&usual.1.topic)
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
