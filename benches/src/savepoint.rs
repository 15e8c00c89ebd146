//! `savepoint`: whether the time to create, restore and rescale a savepoint grows with its keys and no faster,
//! and its memory not at all.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use millbeck::dsl::StreamsBuilder;
use millbeck::savepoint::{Location, Restore, Savepoint, Seed};
use millbeck::serdes::Bytes;
use millbeck::{Config, KeyValue, Optimization, Repartition, Timestamp, Timestamped, Topology};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use serde_json::json;

use crate::Options;
use crate::data::{PARTITIONS, key};
use crate::job::name;
use crate::measure::{Harness, median};
use crate::process::Process;

const MOST_GROWTH: f64 = 12.0;
/// The default `memory.budget.bytes`.
const MOST_MB: f64 = 256.0;
const VALUE_BYTES: usize = 100;
const STORE: &str = "rows";
const REPARTITION: &str = "spread";

/// Each step works on what the one before it has left.
#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// Makes a savepoint from an iterator.
    Seed,
    Restore,
    Create,
    /// Restores with half as many partitions again.
    Rescale,
}

#[derive(clap::Args)]
pub struct Run {
    step: Step,
    broker: String,
    /// Also the input's name.
    application_id: String,
    keys: u64,
    directory: PathBuf,
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    let (steps, sizes) = (Step::value_variants(), [options.records / 10, options.records]);
    // By size and step: each run's seconds and peak memory.
    let mut figures = sizes.map(|_| vec![Vec::new(); steps.len()]);
    for run in 0..options.runs {
        for (keys, figures) in sizes.into_iter().zip(&mut figures) {
            let (id, directory) = (format!("savepoint-{keys}-{run}"), tempfile::tempdir()?);
            harness.broker.create_topic(&id)?;
            for (step, figures) in steps.iter().zip(figures) {
                figures.push(measure(*step, &harness.broker.address, &id, keys, directory.path())?);
            }
            harness.broker.delete_application(&id)?;
        }
    }
    let mut beyond = Vec::new();
    for (index, step) in steps.iter().map(name).enumerate() {
        let seconds =
            |size: usize| median(figures[size][index].iter().map(|it| it.0)).context("no run");
        let (small, large, keys) = (seconds(0)?, seconds(1)?, sizes[1]);
        let peak_mb = figures.iter().flat_map(|it| &it[index]).map(|it| it.1).fold(0.0, f64::max);
        let growth = (100.0 * large / small).round() / 100.0;
        let line = json!({
            "workload": format!("savepoint-{step}"), "guarantee": "exactly_once_v2", "records": keys,
            "millbeck": { "seconds": large, "time_growth": growth, "peak_rss_mb": peak_mb.round() },
        });
        let text = format!(
            "{step:<9}{keys} keys in {large:>6.1} s{growth:>6.1} times a tenth's{peak_mb:>6.0} MB"
        );
        options.report(&line, &text)?;
        beyond.extend((growth > MOST_GROWTH || peak_mb > MOST_MB).then_some(step));
    }
    ensure!(
        beyond.is_empty(),
        "{beyond:?} grow more than {MOST_GROWTH} times, or take over {MOST_MB} MB"
    );
    Ok(())
}

/// The seconds and the peak memory of one step, in a process of its own.
fn measure(step: Step, broker: &str, id: &str, keys: u64, directory: &Path) -> Result<(f64, f64)> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["side", "savepoint", &name(&step), broker, id, &keys.to_string()]).arg(directory);
    let process = Process::spawn(&mut command)?;
    Ok((process.await_line("done")?.parse()?, process.peak_rss_mb()?))
}

fn topology(input: &str) -> Result<Topology> {
    let builder = StreamsBuilder::new();
    let spread = Repartition::named(REPARTITION).partitions(PARTITIONS as u32);
    let _ = builder
        .stream(input, Bytes, Bytes)
        .repartition(spread)
        .to_table("table")
        .materialize(STORE);
    Ok(builder.build(Optimization::NONE)?)
}

async fn take_step(Run { step, broker, application_id: id, keys, directory }: &Run) -> Result<()> {
    let config = Config::builder(id).bootstrap_servers(broker).build()?;
    let (parent, quietly) = (Location::directory(directory), &|_, _| {});
    let options = match step {
        Step::Seed => {
            let (topology, mut random) = (topology(id)?, SmallRng::seed_from_u64(0));
            let store = topology.store::<KeyValue<Vec<u8>, Timestamped<Vec<u8>>>>(STORE)?;
            let (seed, timestamp) =
                (Seed::new(&topology, &config, &parent).await?, Timestamp::now());
            let rows = (0..*keys).map(|number| {
                let mut value = vec![0; VALUE_BYTES];
                random.fill_bytes(&mut value);
                (key(number), Timestamped { value, timestamp })
            });
            return Ok(seed.fill(&store, rows).await?.finish().await.map(drop)?);
        }
        Step::Create => return Ok(Savepoint::create(&config, &parent, quietly).await.map(drop)?),
        Step::Restore => Restore::new(),
        Step::Rescale => Restore::new().partitions(PARTITIONS as u32 * 3 / 2).resize(REPARTITION),
    };
    let latest = Savepoint::list(&parent).await?.pop().context("no savepoint")?.savepoint?;
    let plan = latest.plan_restore(&config, options, quietly).await?;
    let records: u64 = plan.create.iter().map(|topic| topic.records).sum();
    ensure!(records == *keys, "the savepoint has {records} records, and {keys} are due");
    Ok(plan.execute(quietly).await?)
}

/// Takes one step, and then stays, so that its memory can be read.
pub fn side(run: Run) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let began = Instant::now();
    runtime.block_on(take_step(&run))?;
    println!("done {}", began.elapsed().as_secs_f64());
    loop {
        std::thread::park();
    }
}
