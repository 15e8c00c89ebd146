//! `shadow`: how soon output goes on when Kafka Streams leaves its group to a shadow.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::Options;
use crate::data::Observer;
use crate::job::{Guarantee, QUIET, Workload};
use crate::measure::{Harness, Side};
use crate::process::{PATIENCE, Process};

const ID: &str = "shadow";
const INPUT: &str = "shadow-in";
const KEYS: u64 = 5_000_000;
const RECORDS_PER_SECOND: u64 = 2000;
const TARGET: Duration = Duration::from_secs(5);

/// Closes Java, and gives the time from its leaving the group to a commit on every partition, which
/// is in one transaction with the output.
fn switch(observer: &Observer, java: &mut Process) -> Result<Duration> {
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| java.end("TERM"));
        observer.await_empty(ID)?;
        let (left, last) = (Instant::now(), observer.committed(INPUT)?);
        while observer.committed(INPUT)?.iter().zip(&last).any(|(now, then)| now == then) {
            ensure!(left.elapsed() < PATIENCE, "the output did not go on");
            std::thread::sleep(Duration::from_millis(10));
        }
        let gap = left.elapsed();
        closing.join().ok().context("a thread of the harness panicked")??;
        Ok(gap)
    })
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    eprintln!("writing {KEYS} keys, for Kafka Streams to count");
    let (broker, state) = (&harness.broker, tempfile::tempdir()?);
    let mut input = broker.fill_once(INPUT, KEYS)?;
    broker.create_topic(ID)?;
    let observer = broker.observer(ID)?;
    // Java runs as it does for `failover`, and both have the same `state.dir`.
    let [javas, ours] = [Workload::Failover, Workload::Shadow]
        .map(|workload| harness.job(ID, state.path(), &input, workload, Guarantee::ExactlyOnceV2));
    let mut java = Process::spawn(harness.command(Side::JavaDefault)?.args(javas.arguments()))?;
    observer.await_last_commit(&input, PATIENCE)?;

    let going = &AtomicBool::new(true);
    let (shadow, copying, gap, restored) = std::thread::scope(|scope| {
        let feeder = scope.spawn(|| broker.trickle(&mut input, KEYS, RECORDS_PER_SECOND, going));
        let measured = (|| {
            let began = Instant::now();
            let shadow = Process::spawn(harness.command(Side::Millbeck)?.args(ours.arguments()))?;
            shadow.await_line("ready")?;
            let copying = began.elapsed();
            let gap = switch(&observer, &mut java)?;
            let restored: u64 = shadow.await_line("restored")?.parse()?;
            Ok::<_, anyhow::Error>((shadow, copying, gap, restored))
        })();
        going.store(false, Ordering::Relaxed);
        feeder.join().ok().context("a thread of the harness panicked")??;
        measured
    })?;
    observer.await_last_commit(&input, PATIENCE)?;
    drop(shadow);
    observer.check_output(ID, Workload::Shadow, &input)?;

    let [copying, gap_s, quiet] = [copying, gap, QUIET].map(|it| it.as_millis() as f64 / 1000.0);
    let line = json!({
        "workload": "shadow", "guarantee": "exactly_once_v2", "keys": KEYS, "catch_up_s": copying,
        "quiet_s": quiet, "gap_s": gap_s, "replayed": restored,
    });
    let text = format!(
        "shadow, {KEYS} keys: caught up in {copying:.1} s; output went on {gap_s:.2} s after Java \
         left the group, with a quiet time of {quiet} s and {restored} records replayed; the counts are right"
    );
    options.report(&line, &text)?;
    ensure!(gap <= TARGET, "that is more than {TARGET:?}");
    Ok(())
}
