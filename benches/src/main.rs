//! The benchmark's harness, and two of its three sides. `docs/performance.md` has the method.

mod data;
mod floor;
mod job;
mod measure;
mod ours;

use std::io::Write;

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde::Serialize;

use crate::data::Broker;
use crate::job::{Guarantee, Job, Workload};
use crate::measure::{Figures, Harness, Side};

// Millbeck and the floor are this one program, so they have the same allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Command {
    /// Measures Millbeck, Kafka Streams and a bare rdkafka loop on the same input
    #[command(override_usage = "scripts/bench [OPTIONS] [WORKLOAD]...")]
    Compare(Options),
    /// Runs one side, for `compare`
    #[command(subcommand)]
    Side(Runner),
}

#[derive(Subcommand)]
enum Runner {
    Millbeck(Job),
    Floor(Job),
}

#[derive(clap::Args)]
struct Options {
    /// The workloads to run [default: all]
    #[arg(value_name = "WORKLOAD")]
    workloads: Vec<Workload>,
    /// Print one line of JSON per workload and guarantee
    #[arg(long)]
    json: bool,
    /// The number of input records
    #[arg(long, default_value_t = 5_000_000, value_parser = clap::value_parser!(u64).range(100_000..))]
    records: u64,
    /// The number of runs behind each median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Leave Kafka Streams out, for a quick comparison with the floor
    #[arg(long)]
    no_java: bool,
    #[arg(long, hide = true)]
    broker: String,
    #[arg(long, hide = true)]
    classpath: String,
}

#[derive(Serialize)]
struct Line {
    workload: String,
    guarantee: String,
    millbeck: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    java: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    floor: Option<Figures>,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Compare(options) => compare(&options),
        Command::Side(Runner::Millbeck(job)) => ours::run(job),
        Command::Side(Runner::Floor(job)) => floor::run(&job),
    }
}

fn compare(options: &Options) -> Result<()> {
    let broker = Broker::new(&options.broker);
    eprintln!("writing {} input records", options.records);
    let input = broker.fill(options.records)?;
    let harness = Harness { broker, input, classpath: options.classpath.clone() };
    let all = [Workload::Map, Workload::Count];
    let mut out = std::io::stdout();
    if !options.json {
        writeln!(
            out,
            "{:<9}{:<17}{:<10}{:>15}{:>12}{:>9}",
            "workload", "guarantee", "side", "CPU µs/record", "records/s", "peak MB"
        )?;
    }
    for &workload in if options.workloads.is_empty() { &all[..] } else { &options.workloads } {
        for guarantee in [Guarantee::AtLeastOnce, Guarantee::ExactlyOnceV2] {
            let line = measure_case(&harness, options, workload, guarantee)?;
            if options.json {
                writeln!(out, "{}", serde_json::to_string(&line)?)?;
                continue;
            }
            for (side, figures) in
                [("millbeck", Some(line.millbeck)), ("java", line.java), ("floor", line.floor)]
            {
                if let Some(Figures {
                    cpu_us_per_record: cpu,
                    records_per_s: rate,
                    peak_rss_mb: memory,
                }) = figures
                {
                    writeln!(
                        out,
                        "{:<9}{:<17}{side:<10}{cpu:>15.2}{rate:>12.0}{memory:>9.0}",
                        line.workload, line.guarantee
                    )?;
                }
            }
        }
    }
    Ok(())
}

/// The sides take turns, so that a drift in the machine's speed falls on all of them.
fn measure_case(
    harness: &Harness,
    options: &Options,
    workload: Workload,
    guarantee: Guarantee,
) -> Result<Line> {
    let run = |side| harness.run(side, workload, guarantee);
    let (mut ours, mut floor, mut java) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    for _ in 0..options.runs {
        ours.push(run(Side::Millbeck)?);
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
        workload: job::name(&workload),
        guarantee: job::name(&guarantee),
        millbeck: Figures::median(&ours).ok_or_else(|| anyhow::anyhow!("no run"))?,
        java: java.min_by(|a, b| a.cpu_us_per_record.total_cmp(&b.cpu_us_per_record)),
        floor: Figures::median(&floor),
    })
}
