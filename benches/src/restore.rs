//! `restore`: 5 million keys into an empty directory, and a restart with them after SIGKILL.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;

use crate::Options;
use crate::data::Input;
use crate::job::{Guarantee, Workload};
use crate::measure::{Harness, Side, median};
use crate::process::{PATIENCE, Process};

const ID: &str = "restore";
const KEYS: u64 = 5_000_000;
/// What each process counts before it is killed.
const UPDATES: u64 = 20_000;

/// In seconds: from the start of the restore to its end, and from the start of the next process
/// until all its tasks run. Each process starts once the group is empty.
fn measure(harness: &Harness, input: &mut Input, side: Side) -> Result<[f64; 2]> {
    let (state, observer) = (tempfile::tempdir()?, harness.broker.observer(ID)?);
    let job = harness.job(ID, state.path(), input, Workload::Restore, Guarantee::ExactlyOnceV2);
    let mut live = || {
        let (spawned, mut process) =
            (Instant::now(), Process::spawn(harness.command(side)?.args(job.arguments()))?);
        process.await_line("restoring")?;
        let restoring = Instant::now();
        process.await_line("running")?;
        let seconds = [restoring, spawned].map(|since| since.elapsed().as_secs_f64());
        harness.broker.update(input, KEYS, UPDATES)?;
        observer.await_last_commit(input, PATIENCE)?;
        process.end("KILL")?;
        observer.await_empty(ID)?;
        anyhow::Ok(seconds)
    };
    let seconds = [live()?[0], live()?[1]];
    eprintln!("restore {side:?}: {seconds:.2?}");
    Ok(seconds)
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    let mut input = harness.broker.fill_once("restore.in", KEYS)?;
    harness.broker.create_topic(ID)?;
    // This writes the changelog that every side then restores.
    measure(harness, &mut input, Side::Millbeck)?;
    let sides = [
        ("millbeck", Side::Millbeck),
        ("java", Side::JavaDefault),
        ("java_transactional", Side::JavaTransactional),
    ];
    let mut line = json!({ "workload": "restore", "guarantee": "exactly_once_v2" });
    let mut text = format!("{:<20}restore, s  restart, s", "restore");
    for (name, side) in sides.into_iter().take(if options.no_java { 1 } else { 3 }) {
        let runs = (0..options.runs)
            .map(|_| measure(harness, &mut input, side))
            .collect::<Result<Vec<_>>>()?;
        let figure = |which: usize| median(runs.iter().map(|run| run[which])).context("no run");
        let [restore, restart] = [figure(0)?, figure(1)?].map(|it| (it * 100.0).round() / 100.0);
        line[name] = json!({ "restore_s": restore, "restart_s": restart });
        text += &format!("\n{name:<20}{restore:>10}{restart:>12}");
    }
    harness.broker.observer(ID)?.check_output(ID, Workload::Restore, &input)?;
    harness.broker.delete_application(ID)?;
    harness.broker.delete_topic(&input.topic)?;
    options.report(&line, &text)
}
