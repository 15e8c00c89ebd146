//! The standard workloads: Millbeck on both its paths, beside Kafka Streams and the floor.

use std::io::Write;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::Options;
use crate::data::{Input, KEYS};
use crate::job::{Guarantee, Workload, name};
use crate::measure::{Figures, Harness, Side};

pub const WORKLOADS: [Workload; 7] = [
    Workload::Map,
    Workload::Count,
    Workload::Window,
    Workload::Count1m,
    Workload::TableJoin,
    Workload::StreamJoin,
    Workload::RekeyWindow,
];

#[derive(Serialize)]
struct Line {
    workload: String,
    guarantee: String,
    millbeck: Figures,
    librdkafka: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    java: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    floor: Option<Figures>,
}

pub fn run(harness: &Harness, options: &Options, workloads: &[Workload]) -> Result<()> {
    if workloads.is_empty() {
        return Ok(());
    }
    let mut out = std::io::stdout();
    if !options.json {
        writeln!(
            out,
            "workload      guarantee        side        CPU µs/record   records/s  peak MB"
        )?;
    }
    for &workload in workloads {
        let input = fill(harness, workload, options.records)?;
        for &guarantee in &options.guarantees {
            let line = measure(harness, &input, options, workload, guarantee)?;
            if options.json {
                writeln!(out, "{}", serde_json::to_string(&line)?)?;
                continue;
            }
            let Line { workload, guarantee, millbeck, librdkafka, java, floor } = line;
            let ours = [("millbeck", Some(millbeck)), ("librdkafka", Some(librdkafka))];
            for (side, figures) in ours.into_iter().chain([("java", java), ("floor", floor)]) {
                let Some(it) = figures else { continue };
                let (cpu, rate, memory) = (it.cpu_us_per_record, it.records_per_s, it.peak_rss_mb);
                writeln!(
                    out,
                    "{workload:<14}{guarantee:<17}{side:<10}{cpu:>15.2}{rate:>12.0}{memory:>9.0}"
                )?;
            }
        }
        harness.broker.delete_application(&input.topic)?;
    }
    Ok(())
}

fn fill(harness: &Harness, workload: Workload, records: u64) -> Result<Input> {
    let (broker, topic) = (&harness.broker, &format!("{}.in", name(&workload)));
    match workload {
        Workload::Count1m => broker.fill(topic, 1_000_000, records),
        Workload::TableJoin => broker.fill_with_table(topic, 1_000_000, records),
        Workload::StreamJoin => broker.fill_two(topic, 200_000, records),
        _ => broker.fill(topic, KEYS, records),
    }
}

/// The sides take turns, so that a drift in the machine's speed falls on all of them.
fn measure(
    harness: &Harness,
    input: &Input,
    options: &Options,
    workload: Workload,
    guarantee: Guarantee,
) -> Result<Line> {
    let run = |side| harness.run(input, side, workload, guarantee);
    let [mut ours, mut librdkafka, mut floor] = [(); 3].map(|()| Vec::new());
    let mut java = [Vec::new(), Vec::new()];
    for _ in 0..options.runs {
        ours.push(run(Side::Millbeck)?);
        librdkafka.push(run(Side::Librdkafka)?);
        // A copy loop does the work of `map` only.
        if workload == Workload::Map {
            floor.push(run(Side::Floor)?);
        }
        if !options.no_java {
            java[0].push(run(Side::JavaDefault)?);
            java[1].push(run(Side::JavaTuned)?);
        }
    }
    let java = java.iter().filter_map(|runs| Figures::median(runs));
    Ok(Line {
        workload: name(&workload),
        guarantee: name(&guarantee),
        millbeck: Figures::median(&ours).context("no run")?,
        librdkafka: Figures::median(&librdkafka).context("no run")?,
        java: java.min_by(|a, b| a.cpu_us_per_record.total_cmp(&b.cpu_us_per_record)),
        floor: Figures::median(&floor),
    })
}
