//! `failover`: the gap in output when one of two instances, each the other's standby, goes.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::Options;
use crate::data::{Input, PARTITIONS};
use crate::job::{Guarantee, Job, SESSION_TIMEOUT, Workload};
use crate::measure::{Harness, Side, median};
use crate::process::{PATIENCE, Process};

const KEYS: [u64; 2] = [5_000_000, 500_000];
const RECORDS_PER_SECOND: u64 = 2000;
/// A standby this close counts as ready, once it has stayed so for `CALM`.
const READY_LAG: i64 = 2000;
/// After a failover, output is watched for this long, so that the rebalance's effect is seen too.
const CALM: Duration = Duration::from_secs(4);

/// When committed output last came on each partition, and the longest wait for that so far.
struct Arrivals {
    last: [Instant; PARTITIONS as usize],
    longest: Duration,
}

struct Pair<'a> {
    harness: &'a Harness,
    side: Side,
    jobs: [Job; 2],
    processes: Vec<Process>,
    arrivals: &'a Mutex<Arrivals>,
}

impl Pair<'_> {
    fn start(&self, index: usize) -> Result<Process> {
        Process::spawn(self.harness.command(self.side)?.args(self.jobs[index].arguments()))
    }

    /// An instance's active tasks, if it has a current copy of every task.
    fn ready(&self, index: usize) -> Result<Option<i64>> {
        let line = self.processes[index].await_fresh_line("status")?;
        let numbers = line.split(' ').map(str::parse).collect::<Result<Vec<i64>, _>>()?;
        let [active, copies, lag] = numbers[..] else { anyhow::bail!("the status is {line:?}") };
        Ok((copies == i64::from(PARTITIONS) && lag <= READY_LAG).then_some(active))
    }

    /// Waits until neither has anything to catch up on, and gives the one with more tasks.
    fn busier(&self) -> Result<usize> {
        let (deadline, mut since) = (Instant::now() + PATIENCE, (Instant::now(), [None; 2]));
        loop {
            ensure!(Instant::now() < deadline, "the standbys did not catch up");
            let now = [self.ready(0)?, self.ready(1)?];
            if now != since.1 || now.into_iter().sum::<Option<i64>>() != Some(PARTITIONS.into()) {
                since = (Instant::now(), now);
            } else if since.0.elapsed() >= CALM {
                return Ok(usize::from(now[1] > now[0]));
            }
        }
    }

    /// Sends the busier instance a signal, and gives the longest gap on any partition, in seconds.
    fn gap(&mut self, signal: &str) -> Result<f64> {
        let (victim, all) = (self.busier()?, self.arrivals);
        let arrivals = || all.lock().unwrap_or_else(PoisonError::into_inner);
        arrivals().longest = Duration::ZERO;
        self.processes[victim].end(signal)?;
        let ended = Instant::now();
        while arrivals().last.iter().any(|&last| last < ended + CALM) {
            ensure!(ended.elapsed() < PATIENCE, "the output did not go on");
            std::thread::sleep(Duration::from_millis(100));
        }
        let gap = arrivals().longest.as_secs_f64();
        eprintln!("failover {:?}, SIG{signal}: {gap:.2} s", self.side);
        self.processes[victim] = self.start(victim)?;
        Ok(gap)
    }
}

/// The median gaps on a close and on a kill. Wrong output is an error, not a figure.
fn measure(harness: &Harness, side: Side, keys: u64, runs: u8) -> Result<serde_json::Value> {
    let (broker, id) = (&harness.broker, format!("failover-{side:?}-{keys}"));
    let (mut input, state): (Input, _) =
        (broker.fill_once(&format!("{id}-in"), keys)?, tempfile::tempdir()?);
    broker.create_topic(&id)?;
    let observer = broker.observer(&id)?;
    let jobs = ["a", "b"].map(|name| {
        harness.job(
            &id,
            &state.path().join(name),
            &input,
            Workload::Failover,
            Guarantee::ExactlyOnceV2,
        )
    });
    let arrivals = &Mutex::new(Arrivals { last: [Instant::now(); _], longest: Duration::ZERO });
    let mut pair = Pair { harness, side, jobs, processes: Vec::new(), arrivals };
    pair.processes = vec![pair.start(0)?, pair.start(1)?];
    observer.await_last_commit(&input, PATIENCE)?;

    let going = &AtomicBool::new(true);
    let gaps = std::thread::scope(|scope| {
        let feeder = scope.spawn(|| broker.trickle(&mut input, keys, RECORDS_PER_SECOND, going));
        let watcher = scope.spawn(|| {
            broker.observer(&id)?.watch(&id, going, |partition, _| {
                let Arrivals { last, longest } =
                    &mut *arrivals.lock().unwrap_or_else(PoisonError::into_inner);
                *longest =
                    std::mem::replace(&mut last[partition], Instant::now()).elapsed().max(*longest);
            })
        });
        let signals = ["TERM", "KILL"]
            .map(|signal| (0..runs).map(|_| pair.gap(signal)).collect::<Result<Vec<_>>>());
        going.store(false, Ordering::Relaxed);
        for thread in [feeder, watcher] {
            thread.join().ok().context("a thread of the harness panicked")??;
        }
        signals.into_iter().collect::<Result<Vec<_>>>()
    })?;
    observer.await_last_commit(&input, PATIENCE)?;
    drop(pair);
    observer.check_output(&id, Workload::Failover, &input).with_context(|| format!("{side:?}"))?;
    [&input.topic, &id, &format!("{id}-counts-changelog")]
        .iter()
        .try_for_each(|it| broker.delete_topic(it))?;
    let figure =
        |gaps: &[f64]| median(gaps.iter().copied()).map(|gap| (gap * 100.0).round() / 100.0);
    Ok(json!({ "graceful_gap_s": figure(&gaps[0]), "kill_gap_s": figure(&gaps[1]) }))
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    let sides = [("millbeck", Side::Millbeck), ("java", Side::JavaDefault)];
    let mut line = json!({
        "workload": "failover", "guarantee": "exactly_once_v2", "timeout_s": SESSION_TIMEOUT.as_secs(),
    });
    let mut table = format!(
        "failover, with a session of {SESSION_TIMEOUT:?}\nside           keys  gap on close, s  gap on SIGKILL, s\n"
    );
    for (name, side) in sides.into_iter().take(if options.no_java { 1 } else { 2 }) {
        let [large, small] = KEYS.map(|keys| measure(harness, side, keys, options.runs));
        let (large, small) = (large?, small?);
        for (keys, gaps) in KEYS.iter().zip([&large, &small]) {
            let [close, kill] = ["graceful_gap_s", "kill_gap_s"].map(|key| gaps[key].to_string());
            table += &format!("{name:<9}{keys:>10}{close:>17}{kill:>19}\n");
        }
        line[name] = large;
        line[name]["keys_500k"] = small;
    }
    for key in ["graceful_gap_s", "kill_gap_s"] {
        line[key] = line["millbeck"][key].clone();
    }
    Ok(write!(std::io::stdout(), "{}", if options.json { format!("{line}\n") } else { table })?)
}
