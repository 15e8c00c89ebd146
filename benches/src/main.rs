//! The benchmark's harness, and two of its three sides. `docs/performance.md` has the method.

mod calls;
mod compare;
mod data;
mod failover;
mod floor;
mod guest;
mod job;
mod large;
mod measure;
mod ours;
mod placement;
mod point_fetch;
mod process;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::data::Broker;
use crate::job::{Guarantee, Job, Workload};
use crate::measure::Harness;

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
    /// The workloads to run [default: all but count-20m and failover, which are slow]
    #[arg(value_name = "WORKLOAD")]
    workloads: Vec<Workload>,
    /// Print one line of JSON per workload and guarantee
    #[arg(long)]
    json: bool,
    /// Only this guarantee
    #[arg(long = "guarantee", default_values = ["at_least_once", "exactly_once_v2"], hide_default_value = true)]
    guarantees: Vec<Guarantee>,
    /// The number of input records of map and count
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

fn main() -> Result<()> {
    match Command::parse() {
        Command::Compare(options) => run(&options),
        Command::Side(Runner::Millbeck(job)) => ours::run(job),
        Command::Side(Runner::Floor(job)) => floor::run(&job),
    }
}

fn run(options: &Options) -> Result<()> {
    let harness =
        Harness { broker: Broker::new(&options.broker), classpath: options.classpath.clone() };
    let usual = [
        Workload::Map,
        Workload::Count,
        Workload::PointFetch,
        Workload::Placement,
        Workload::Async,
        Workload::Timer,
    ];
    let workloads = if options.workloads.is_empty() { &usual[..] } else { &options.workloads };
    let compared = workloads.iter().filter(|it| matches!(it, Workload::Map | Workload::Count));
    compare::run(&harness, options, &Vec::from_iter(compared.copied()))?;
    workloads.iter().try_for_each(|workload| match workload {
        Workload::Map | Workload::Count => Ok(()),
        Workload::PointFetch => point_fetch::run(options),
        Workload::Count20m => large::run(&harness, options),
        Workload::Failover => failover::run(&harness, options),
        Workload::Placement => placement::run(options),
        Workload::Async => calls::run(&harness, options),
        Workload::Timer => guest::run(&harness, options),
    })
}
