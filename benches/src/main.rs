//! The benchmark's harness, and all its sides but Java's. `docs/performance.md` has the method.

mod calls;
mod check;
mod compare;
mod data;
mod dsl;
mod failover;
mod final_latency;
mod floor;
mod formats;
mod growth;
mod guest;
mod job;
mod large;
mod latency;
mod measure;
mod nexmark;
mod ours;
mod overhead;
mod placement;
mod point_fetch;
mod process;
mod restore;
mod savepoint;
mod scaling;
mod shadow;

use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use crate::data::Broker;
use crate::job::{Guarantee, Job, Workload};
use crate::measure::Harness;

// Millbeck and the floor are this one program, so they have the same allocator.
#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Command {
    /// Measures Millbeck on both its paths, Kafka Streams and a bare copy of batches on the same input
    #[command(override_usage = "scripts/bench [OPTIONS] [WORKLOAD]...")]
    #[command(after_help = "Nexmark has options of its own: see `scripts/bench nexmark --help`.")]
    Compare(Options),
    /// Measures the queries of Nexmark on Millbeck, Kafka Streams and Flink, and checks their answers
    #[command(override_usage = "scripts/bench nexmark [OPTIONS] [QUERY]...")]
    Nexmark(nexmark::Options),
    /// Runs one side, for `compare` or `nexmark`
    #[command(subcommand)]
    Side(Runner),
}

#[derive(Subcommand)]
enum Runner {
    Millbeck(Job),
    Floor(Job),
    Growth(growth::Run),
    Nexmark(nexmark::Job),
    Overhead(overhead::Run),
    Savepoint(savepoint::Run),
}

#[derive(clap::Args)]
struct Options {
    /// The workloads to run [default: the first seven]
    #[arg(value_name = "WORKLOAD")]
    workloads: Vec<Workload>,
    /// Print one line of JSON per workload and guarantee
    #[arg(long)]
    json: bool,
    /// Only this guarantee
    #[arg(long = "guarantee", default_values = ["at_least_once", "exactly_once_v2"], hide_default_value = true)]
    guarantees: Vec<Guarantee>,
    /// The number of input records of the first seven
    #[arg(long, default_value_t = 5_000_000, value_parser = clap::value_parser!(u64).range(100_000..))]
    records: u64,
    /// The number of their partitions
    #[arg(long, default_value_t = data::PARTITIONS, value_parser = clap::value_parser!(i32).range(1..))]
    partitions: i32,
    /// The number of runs behind each median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Leave Kafka Streams out, for a quick comparison with the floor
    #[arg(long)]
    no_java: bool,
    /// Build Millbeck and the floor with the system's allocator rather than mimalloc
    #[arg(long)]
    system_allocator: bool,
    /// Have every side speak TLS to the broker
    #[arg(long, requires = "certificate")]
    tls: bool,
    /// Compress the input, and have every side compress what it writes
    #[arg(long, default_value = "none", value_parser = ["none", "gzip", "snappy", "lz4", "zstd"])]
    compression: String,
    /// The certificate of the broker's TLS listener, whose port is two above the plain one
    #[arg(long, hide = true)]
    certificate: Option<String>,
    #[arg(long, hide = true)]
    broker: String,
    #[arg(long, hide = true)]
    classpath: String,
}

impl Options {
    /// The settings that every side is given.
    fn settings(&self) -> Result<Vec<String>> {
        let mut settings = vec![format!("compression.type={}", self.compression)];
        if let Some(certificate) = self.certificate.as_ref().filter(|_| self.tls) {
            let plain: SocketAddr = self.broker.parse()?;
            settings.extend([
                format!("bootstrap.servers={}:{}", plain.ip(), plain.port() + 2),
                "security.protocol=SSL".into(),
                "ssl.truststore.type=PEM".into(),
                format!("ssl.truststore.location={certificate}"),
            ]);
        }
        Ok(settings)
    }

    /// Prints one result, as JSON or as `text`.
    fn report(&self, line: &serde_json::Value, text: &str) -> Result<()> {
        let line = if self.json { &line.to_string() } else { text };
        Ok(writeln!(std::io::stdout(), "{line}")?)
    }
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Compare(options) => run(&options),
        Command::Nexmark(options) => nexmark::run(&options),
        Command::Side(Runner::Millbeck(job)) => ours::run(job),
        Command::Side(Runner::Floor(job)) => floor::run(&job),
        Command::Side(Runner::Growth(run)) => growth::side(run),
        Command::Side(Runner::Nexmark(job)) => job.run_on_millbeck(),
        Command::Side(Runner::Overhead(run)) => overhead::side(run),
        Command::Side(Runner::Savepoint(run)) => savepoint::side(run),
    }
}

fn ensure_allocator(is_system: bool) -> Result<()> {
    ensure!(is_system != cfg!(feature = "mimalloc"), "it was built with the other allocator");
    Ok(())
}

fn run(options: &Options) -> Result<()> {
    ensure_allocator(options.system_allocator)?;
    let settings = options.settings()?;
    let harness = |partitions| Harness {
        broker: Broker::new(&options.broker, partitions).compressing(&options.compression),
        settings: settings.clone(),
        classpath: options.classpath.clone(),
    };
    let workloads =
        if options.workloads.is_empty() { &compare::WORKLOADS[..] } else { &options.workloads };
    let compared = workloads.iter().filter(|it| compare::WORKLOADS.contains(it));
    compare::run(&harness(options.partitions), options, &Vec::from_iter(compared.copied()))?;
    let harness = harness(data::PARTITIONS);
    workloads.iter().try_for_each(|workload| match workload {
        Workload::Map
        | Workload::Count
        | Workload::Window
        | Workload::Count1m
        | Workload::TableJoin
        | Workload::StreamJoin
        | Workload::RekeyWindow => Ok(()),
        Workload::Restore => restore::run(&harness, options),
        Workload::Savepoint => savepoint::run(&harness, options),
        Workload::Latency => latency::run(&harness, options),
        Workload::FinalLatency => final_latency::run(&harness, options),
        Workload::Scaling => scaling::sizes(&harness, options),
        Workload::Cores => scaling::cores(&harness, options),
        Workload::PointFetch => point_fetch::run(options),
        Workload::Count20m => large::run(&harness, options),
        Workload::Growth => growth::run(&harness, options),
        Workload::Overhead => overhead::run(&harness, options),
        Workload::Formats => formats::run(options),
        Workload::Failover => failover::run(&harness, options),
        Workload::Shadow => shadow::run(&harness, options),
        Workload::Placement => placement::run(options),
        Workload::Async => calls::run(&harness, options),
        Workload::Timer => guest::run(&harness, options),
    })
}
