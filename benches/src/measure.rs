//! One run of one side, as a process of its own that is measured from outside. Linux only.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::data::{Broker, Input};
use crate::job::{Guarantee, Job, Workload, name};

/// `/proc` counts CPU time in hundredths of a second, whatever the kernel's own tick.
const MICROS_PER_TICK: f64 = 10_000.0;
const PATIENCE: Duration = Duration::from_secs(1200);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Millbeck,
    Floor,
    JavaDefault,
    JavaTuned,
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
        static RUNS: AtomicU32 = AtomicU32::new(0);
        let state = tempfile::tempdir()?;
        let id = format!("run-{}", RUNS.fetch_add(1, Ordering::Relaxed));
        let job = Job {
            workload,
            guarantee,
            broker: self.broker.address.clone(),
            application_id: id.clone(),
            state_dir: state.path().to_owned(),
            ends: input.ends.clone(),
            input: input.topic.clone(),
            warm: input.warm,
            expiring: input.expiring,
        };
        self.broker.create_topic(&id)?;
        let observer = self.broker.observer(&id)?;

        let process = Process::spawn(self.command(side)?.args(job.arguments()))?;
        let warm: i64 = process.await_line("warm")?.parse()?;
        let (began, cpu_before) = (Instant::now(), process.cpu_micros()?);
        let mut disk = Vec::new();
        process.await_line_while("done", || disk.push(disk_mb(state.path())))?;
        observer.await_last_commit(input)?;
        if input.expiring > 0 {
            process.await_line("closed")?;
        }
        let records = (job.total() - warm) as f64;
        let (first, second) = disk.split_at(disk.len() / 2);
        let figures = Figures {
            cpu_us_per_record: (process.cpu_micros()? - cpu_before) / records,
            records_per_s: records / began.elapsed().as_secs_f64(),
            peak_rss_mb: process.peak_rss_mb()?,
            disk_mb: [first, second].map(|half| half.iter().copied().fold(0.0, f64::max)),
        };
        drop(process);

        observer.check_output(&id, workload, input).with_context(|| format!("{side:?}"))?;
        self.broker.delete_topic(&id)?;
        self.broker.delete_topic(&format!("{id}-counts-changelog"))?;
        eprintln!("{} {} {side:?}: {figures:.2?}", name(&workload), name(&guarantee));
        Ok(figures)
    }

    fn command(&self, side: Side) -> Result<Command> {
        let java = ["-cp", &self.classpath, "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"];
        let (program, arguments) = match side {
            Side::Millbeck => (std::env::current_exe()?, vec!["side", "millbeck"]),
            Side::Floor => (std::env::current_exe()?, vec!["side", "floor"]),
            Side::JavaDefault => ("java".into(), [&java[..], &["StreamsSide"]].concat()),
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

/// A child that is killed when this is dropped.
struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Process {
    fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        let (sender, lines) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines })
    }

    /// What follows `word` on the next line.
    fn await_line(&self, word: &str) -> Result<String> {
        self.await_line_while(word, || ())
    }

    /// The same, with a call to `sample` now and then.
    fn await_line_while(&self, word: &str, mut sample: impl FnMut()) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        let line = loop {
            match self.lines.recv_timeout(SAMPLE_INTERVAL) {
                Err(mpsc::RecvTimeoutError::Timeout) if Instant::now() < deadline => sample(),
                line => break line.with_context(|| format!("the side never said {word:?}"))?,
            }
        };
        ensure!(line.starts_with(word), "the side said {line:?} instead of {word:?}");
        Ok(line[word.len()..].trim().to_owned())
    }

    fn cpu_micros(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let (_, after_name) = stat.rsplit_once(')').context("unknown /proc format")?;
        let user_and_system = after_name.split_whitespace().skip(11).take(2);
        Ok(user_and_system.map(str::parse::<f64>).sum::<Result<f64, _>>()? * MICROS_PER_TICK)
    }

    fn peak_rss_mb(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .context("unknown /proc format")?;
        Ok(peak.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
