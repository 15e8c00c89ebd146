//! One run of one side, as a process of its own that is measured from outside.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::data::{Broker, Input, TIMEOUT};
use crate::job::{Guarantee, Job, REPARTITION, Workload, name};
use crate::process::Process;

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Millbeck,
    /// Millbeck with `client.path=librdkafka`.
    Librdkafka,
    Floor,
    JavaDefault,
    JavaTuned,
    /// With `enable.transactional.statestores`.
    JavaTransactional,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub cpu_us_per_record: f64,
    pub records_per_s: f64,
    pub peak_rss_mb: f64,
    /// The most that the state directory took in the first and in the second half of the measurement.
    #[serde(skip)]
    pub disk_mb: [f64; 2],
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

impl Figures {
    pub fn median(runs: &[Self]) -> Option<Self> {
        let median = |figure: fn(&Self) -> f64| median(runs.iter().map(figure));
        Some(Self {
            cpu_us_per_record: (median(|run| run.cpu_us_per_record)? * 1000.0).round() / 1000.0,
            records_per_s: median(|run| run.records_per_s)?.round(),
            peak_rss_mb: median(|run| run.peak_rss_mb)?.round(),
            disk_mb: [median(|run| run.disk_mb[0])?.round(), median(|run| run.disk_mb[1])?.round()],
        })
    }
}

pub struct Harness {
    pub broker: Broker,
    pub classpath: String,
    /// What every side is given, as `key=value`.
    pub settings: Vec<String>,
}

impl Harness {
    /// From the end of the warm-up to the commit of its last offset. Wrong output is an error, not a figure.
    pub fn run(
        &self,
        input: &Input,
        side: Side,
        workload: Workload,
        guarantee: Guarantee,
    ) -> Result<Figures> {
        self.run_on(1, input, side, workload, guarantee)
    }

    /// The same with so many tokio workers. One matches Java's one stream thread.
    pub fn run_on(
        &self,
        workers: usize,
        input: &Input,
        side: Side,
        workload: Workload,
        guarantee: Guarantee,
    ) -> Result<Figures> {
        static RUNS: AtomicU32 = AtomicU32::new(0);
        let state = tempfile::tempdir()?;
        let id = format!("run-{}", RUNS.fetch_add(1, Ordering::Relaxed));
        let job = Job { workers, ..self.job(&id, state.path(), input, workload, guarantee) };
        self.broker.create_topic(&id)?;
        let observer = self.broker.observer(&id)?;

        let process = Process::spawn(self.command(side)?.args(job.arguments()))?;
        let warm: i64 = process.await_line("warm")?.parse()?;
        let (began, cpu_before) = (Instant::now(), process.cpu_micros()?);
        let mut disk = Vec::new();
        process.await_line_while("done", || disk.push(disk_mb(state.path())))?;
        observer.await_last_commit(input, TIMEOUT)?;
        if input.expiring > 0 {
            process.await_line("closed")?;
        }
        let mut records = (job.total() - warm) as f64;
        if workload == Workload::RekeyWindow {
            observer.await_consumed(&format!("{id}-{REPARTITION}-repartition"), guarantee)?;
            // Each record was metered before the repartition topic, and behind it.
            records /= 2.0;
        }
        let (first, second) = disk.split_at(disk.len() / 2);
        let figures = Figures {
            cpu_us_per_record: (process.cpu_micros()? - cpu_before) / records,
            records_per_s: records / began.elapsed().as_secs_f64(),
            peak_rss_mb: process.peak_rss_mb()?,
            disk_mb: [first, second].map(|half| half.iter().copied().fold(0.0, f64::max)),
        };
        drop(process);

        observer.check_output(&id, workload, input).with_context(|| format!("{side:?}"))?;
        self.broker.delete_application(&id)?;
        eprintln!("{} {} {side:?}: {figures:.2?}", name(&workload), name(&guarantee));
        Ok(figures)
    }

    pub fn job(
        &self,
        id: &str,
        state_dir: &Path,
        input: &Input,
        workload: Workload,
        guarantee: Guarantee,
    ) -> Job {
        Job {
            workload,
            guarantee,
            broker: self.broker.address.clone(),
            application_id: id.to_owned(),
            state_dir: state_dir.to_owned(),
            ends: input.ends.clone(),
            input: input.topic.clone(),
            other: input.other.as_ref().map(|it| it.topic.clone()).unwrap_or_default(),
            // A table is loaded before the measurement begins.
            other_records: match workload {
                Workload::StreamJoin => input.other.iter().flat_map(|it| &it.ends).sum(),
                Workload::RekeyWindow => input.ends.iter().sum(),
                _ => 0,
            },
            workers: 1,
            warm: input.warm,
            expiring: input.expiring,
            settings: self.settings.clone(),
        }
    }

    pub fn command(&self, side: Side) -> Result<Command> {
        let java = ["-cp", &self.classpath, "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"];
        let (program, arguments) = match side {
            Side::Millbeck => (std::env::current_exe()?, vec!["side", "millbeck"]),
            Side::Librdkafka => {
                (std::env::current_exe()?, vec!["side", "millbeck", "--set=client.path=librdkafka"])
            }
            Side::Floor => (std::env::current_exe()?, vec!["side", "floor"]),
            Side::JavaDefault => ("java".into(), [&java[..], &["StreamsSide"]].concat()),
            Side::JavaTransactional => {
                ("java".into(), [&java[..], &["-Dtransactional=true", "StreamsSide"]].concat())
            }
            Side::JavaTuned => (
                "java".into(),
                [&java[..], &["-XX:+UseParallelGC", "-Xmx1g", "-Dtuned=true", "StreamsSide"]]
                    .concat(),
            ),
        };
        let mut command = Command::new(program);
        command.args(arguments);
        Ok(command)
    }
}

/// The blocks that are in use: redb's files are sparse. What vanishes meanwhile counts for nothing.
fn disk_mb(path: &Path) -> f64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_mb(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0.0, |file| file.blocks() as f64 / 2048.0),
    }
}
