//! One run of one variant, as a process of its own that is measured from outside.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rdkafka::Message;

use super::Options;
use super::check::Answer;
use super::feed::Feed;
use super::input::{Input, Record, Round};
use super::queries::Query;
use super::side::Job;
use super::variant::{Side, Variant};
use super::watch::Watch;
use crate::data::{Broker, Observer};
use crate::job::name;
use crate::measure::Figures;
use crate::process::{Process, cpu_micros_of};

/// Windows can close this long after a side has committed the records that close them.
const CLOSING_DELAY: Duration = Duration::from_secs(1);
/// An output counts as wrong only if it has stayed as it is for this long.
const LAST_CHANCE: Duration = Duration::from_secs(5);
/// The most commits that a run waits for, one after another: in two rounds of three parts, through three stages.
const AWAITED_COMMITS: u32 = 2 * 3 * 3;

pub struct Measurement {
    pub figures: Figures,
    /// With the start and the warm-up, and a JVM's compilers.
    pub whole_cpu: Duration,
}

/// What the runs of one query have in common.
pub struct Trials<'a> {
    pub options: &'a Options,
    pub broker: &'a Broker,
    pub input: &'a Input,
    pub query: Query,
    pub answer: Answer,
}

impl Trials<'_> {
    /// # Errors
    /// If the output is wrong, the side ends, or it passes the time limit or `cpu_limit`.
    pub fn run(&self, variant: &Variant, cpu_limit: Option<Duration>) -> Result<Measurement> {
        static RUNS: AtomicU32 = AtomicU32::new(0);
        let id = format!("nexmark{}.{}", std::process::id(), RUNS.fetch_add(1, Ordering::Relaxed));
        let began = Instant::now();
        let outcome = self.measure(&id, variant, cpu_limit);
        self.broker.delete_application(&id)?;
        let summary = match &outcome {
            Ok(Measurement { figures, .. }) => {
                format!("{:.2} µs, {:.0}/s", figures.cpu_us_per_record, figures.records_per_s)
            }
            Err(error) => format!("{error:#}"),
        };
        let (query, seconds) = (name(&self.query), began.elapsed().as_secs());
        eprintln!("{query} {} after {seconds} s: {summary}", variant.name);
        outcome
    }

    fn measure(
        &self,
        id: &str,
        variant: &Variant,
        cpu_limit: Option<Duration>,
    ) -> Result<Measurement> {
        let (state, interval) = (tempfile::tempdir()?, self.options.commit_interval());
        let job = Job {
            query: self.query,
            broker: self.broker.address.clone(),
            application_id: id.into(),
            input: format!("{id}-events"),
            state_dir: state.path().into(),
            commit_interval_ms: self.options.commit_interval_ms,
            grace_ms: self.input.grace.as_millis() as u64,
        };
        self.broker.create_topic(id)?;
        let observer = self.broker.observer(id)?;
        let time_limit =
            Duration::from_secs(self.options.time_limit_s) + interval * AWAITED_COMMITS;
        let mut trial = Trial {
            feed: Feed::create(self.broker, &job.input)?,
            watch: Watch::new(self.broker, id, &job.input)?,
            process: Process::spawn(&mut variant.command(self.options, &job)?)?,
            compilers: Vec::new(),
            deadline: Instant::now() + time_limit,
            cpu_limit,
            paces_tails: variant.side == Side::Java && self.query.is_windowed(),
            needs_waking: variant.side == Side::Flink,
        };
        let quiet =
            if self.query.is_windowed() { CLOSING_DELAY + interval * 2 } else { Duration::ZERO };

        let Input { warm_up, measured, .. } = self.input;
        trial.stage(warm_up)?;
        trial.release(warm_up)?;
        trial.await_rest(quiet)?;
        // No sooner, since Millbeck's joins and windows wait for input that is in an open transaction.
        trial.stage(measured)?;
        trial.compilers = trial.process.compiler_threads()?;
        let start = Sample::of(&trial.process, &trial.compilers)?;
        trial.release(measured)?;
        let mut end = trial.await_rest(quiet)?;
        if let Err(wrong) = self.check(&observer, id) {
            let later = trial.await_rest(quiet + LAST_CHANCE)?;
            ensure!(later.time != end.time, wrong);
            self.check(&observer, id)?;
            end = later;
        }

        let cpu = (end.cpu - start.cpu).saturating_sub(end.compiling - start.compiling);
        let events = measured.events() as f64;
        let figures = Figures {
            cpu_us_per_record: cpu.as_secs_f64() * 1e6 / events,
            records_per_s: events / (end.time - start.time).as_secs_f64(),
            peak_rss_mb: trial.process.peak_rss_mb()?,
            disk_mb: [0.0; 2],
        };
        Ok(Measurement { figures, whole_cpu: end.cpu })
    }

    fn check(&self, observer: &Observer, output: &str) -> Result<()> {
        let mut check = self.answer.check();
        observer.read(output, |record| check.add(record.key().unwrap_or(&[]), record.payload()))?;
        check.finish()
    }
}

#[derive(Clone, Copy)]
struct Sample {
    time: Instant,
    /// The whole process's.
    cpu: Duration,
    /// The part of `cpu` that the compiler threads have taken.
    compiling: Duration,
}

impl Sample {
    fn of(process: &Process, compilers: &[PathBuf]) -> Result<Self> {
        let compiling = compilers.iter().map(|it| cpu_micros_of(it)).sum::<Result<f64>>()?;
        let [cpu, compiling] =
            [process.cpu_micros()?, compiling].map(|it| Duration::from_micros(it as u64));
        Ok(Self { time: Instant::now(), cpu, compiling })
    }
}

/// A side that is running, and its input.
struct Trial {
    feed: Feed,
    watch: Watch<Sample>,
    process: Process,
    /// A JVM's compiler threads, whose CPU is not counted. They are still busy after the warm-up, but would not be
    /// in an application that had run for long.
    compilers: Vec<PathBuf>,
    deadline: Instant,
    cpu_limit: Option<Duration>,
    /// Whether each tail is held back until the side has committed all before it. In Kafka Streams, one partition's
    /// tail would otherwise make the other partitions' backlog late, whatever the grace.
    paces_tails: bool,
    /// Flink's source passes a checkpoint's offsets on to the broker only between two polls, and a poll at the end of
    /// the input lasts 10 s. That wait is no part of its work.
    needs_waking: bool,
}

impl Trial {
    /// Writes as much of a round as the side may see at once.
    fn stage(&self, round: &Round) -> Result<()> {
        let tails: &[Vec<Record>] = if self.paces_tails { &[] } else { &round.tails };
        self.feed.stage(round.body.iter().chain(tails.iter().flatten()))
    }

    /// Lets the side read the staged round, to its end.
    fn release(&mut self, round: &Round) -> Result<()> {
        self.watch.expect_all_input()?;
        self.feed.release()?;
        for tail in if self.paces_tails { &round.tails[..] } else { &[] } {
            self.feed.stage(tail)?;
            self.await_rest(Duration::ZERO)?;
            self.watch.expect_all_input()?;
            self.feed.release()?;
        }
        Ok(())
    }

    fn await_rest(&mut self, quiet: Duration) -> Result<Sample> {
        let sample = || {
            ensure!(!self.process.has_ended()?, "failed");
            let sample = Sample::of(&self.process, &self.compilers)?;
            ensure!(sample.time < self.deadline, "abandoned at the time limit");
            let is_in_the_race = self.cpu_limit.is_none_or(|limit| sample.cpu < limit);
            ensure!(is_in_the_race, "abandoned, far behind its side's best");
            Ok(sample)
        };
        let wait = || self.watch.await_rest(quiet, sample);
        if self.needs_waking { self.feed.waking_consumers(wait) } else { wait() }
    }
}
