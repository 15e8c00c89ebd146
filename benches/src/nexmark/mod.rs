//! Nexmark: the same queries on Millbeck, Kafka Streams and Flink, each checked against a batch computation.
//!
//! A side has several variants, which differ in their settings. Its figures are those of the variant that gives the
//! right answer with the least CPU. `docs/performance.md` has the method.

mod check;
mod feed;
mod input;
#[path = "../../../examples/nexmark/queries/mod.rs"]
mod queries;
mod report;
mod side;
mod sql;
mod trial;
mod variant;
mod watch;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::input::Input;
use self::queries::Query;
use self::report::{Report, Standing};
pub use self::side::Job;
use self::sql::Database;
use self::trial::Trials;
use self::variant::{Side, VARIANTS, Variant};
use crate::data::{Broker, PARTITIONS};
use crate::job::name;

/// A variant is abandoned once it has used this many times the CPU of a whole run of its side's best.
const HOPELESS: f64 = 1.5;

#[derive(clap::Args)]
pub struct Options {
    /// The queries to run [default: all]
    #[arg(value_name = "QUERY")]
    queries: Vec<Query>,
    /// Print one line of JSON per query
    #[arg(long)]
    json: bool,
    /// The number of events, of which 40% are the warm-up
    #[arg(long, default_value_t = 2_000_000, value_parser = clap::value_parser!(u64).range(5_000..))]
    events: u64,
    /// The number of events in a second of event time
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(100..))]
    event_rate: u64,
    /// The number of runs behind each median. Only a side's best variant is run more than once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Only these sides or variants
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = variant::names())]
    only: Vec<String>,
    /// Leave Kafka Streams and Flink out
    #[arg(long, conflicts_with = "only")]
    no_java: bool,
    /// Every side's time between commits, or checkpoints
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    commit_interval_ms: u64,
    /// Abandon a run that takes this much longer than its commits need
    #[arg(long, default_value_t = 180)]
    time_limit_s: u64,
    /// Build Millbeck with the system's allocator rather than mimalloc
    #[arg(long)]
    system_allocator: bool,
    #[arg(long, hide = true)]
    broker: String,
    #[arg(long, hide = true, default_value = "")]
    classpath: String,
    #[arg(long, hide = true, default_value = "")]
    flink_classpath: String,
}

impl Options {
    fn commit_interval(&self) -> Duration {
        Duration::from_millis(self.commit_interval_ms)
    }

    fn wants(&self, variant: &Variant) -> bool {
        let is_named = self.only.iter().any(|it| it == variant.name || it == variant.side.name());
        (is_named || self.only.is_empty()) && (!self.no_java || variant.side == Side::Millbeck)
    }
}

impl Query {
    /// Whether a result replaces the last one with its key.
    fn is_updating(self) -> bool {
        matches!(self, Self::Q4 | Self::Q9 | Self::Q15 | Self::Q18 | Self::Q19)
    }

    /// Whether its results come when windows close.
    fn is_windowed(self) -> bool {
        matches!(self, Self::Q5 | Self::Q7 | Self::Q8 | Self::Q11)
    }
}

pub fn run(options: &Options) -> Result<()> {
    crate::ensure_allocator(options.system_allocator)?;
    let database = Database::new()?;
    let input = Input::generate(options.events, options.event_rate, |it| database.insert(it))?;
    let broker = Broker::new(&options.broker, PARTITIONS);
    let mut report = Report::begin(options)?;
    let mut failed = Vec::new();
    let queries =
        if options.queries.is_empty() { Query::value_variants() } else { &options.queries };
    for &query in queries {
        let answer = database.answer(query, input.last_tails_time())?;
        let standings = compete(&Trials { options, broker: &broker, input: &input, query, answer });
        if standings.iter().any(|it| it.variant.side == Side::Millbeck && it.failure.is_some()) {
            failed.push(name(&query));
        }
        report.add(query, &standings)?;
    }
    report.end()?;
    ensure!(failed.is_empty(), "Millbeck gave no right answer to {}", failed.join(", "));
    Ok(())
}

/// Runs every variant once, and then each side's best again.
///
/// The sides take turns, so that a drift in the machine's speed falls on all of them.
fn compete(trials: &Trials<'_>) -> Vec<Standing> {
    let mut standings: Vec<Standing> = Vec::new();
    let wanted = VARIANTS.iter().filter(|it| trials.options.wants(it) && (it.suits)(trials.query));
    for variant in wanted {
        let best = Standing::best(&standings, variant.side).map(|best| &standings[best]);
        let cpu_limit = best.map(|best| best.runs[0].whole_cpu.mul_f64(HOPELESS));
        let mut standing = Standing::new(variant);
        standing.add(trials.run(variant, cpu_limit));
        standings.push(standing);
    }
    for _ in 1..trials.options.runs {
        for side in Side::ALL {
            if let Some(best) = Standing::best(&standings, side) {
                let outcome = trials.run(standings[best].variant, None);
                standings[best].add(outcome);
            }
        }
    }
    standings
}
