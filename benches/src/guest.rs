//! `timer`: how late a 1 ms timer is on the current-thread runtime that an application runs on.

use std::time::Duration;

use anyhow::{Result, ensure};
use millbeck::{Application, State};
use serde_json::{Value, json};

use crate::Options;
use crate::job::{Job, Workload, name};
use crate::measure::{Harness, median};
use crate::ours;
use crate::process::PATIENCE;

const KEYS: u64 = 2_000_000;
const UPDATES: u64 = 2_000_000;

/// The median, the 99th percentile and the worst, in ms.
type Lateness = [f64; 3];

/// That of the ticks until `done`. A tick that is held up counts for each that it misses.
async fn lateness(done: impl Fn() -> bool) -> Result<Lateness> {
    let (mut ticks, mut late) = (tokio::time::interval(Duration::from_millis(1)), Vec::new());
    while !done() {
        late.push(ticks.tick().await.elapsed().as_secs_f64() * 1000.0);
        ensure!(late.len() < PATIENCE.as_millis() as usize, "the application did not finish");
    }
    late.sort_by(f64::total_cmp);
    let at = |share: f64| late.get(((late.len() as f64 - 1.0) * share) as usize).copied();
    Ok([0.5, 0.99, 1.0].map(|share| at(share).unwrap_or(f64::NAN)))
}

fn summary(runs: &[Lateness]) -> Value {
    let tenths = |ms: f64| (ms * 10.0).round() / 10.0;
    let each = |which: usize| runs.iter().map(move |run| tenths(run[which]));
    json!({
        "p50_ms": median(each(0)), "p99_ms": median(each(1)),
        "p99_ms_by_run": Vec::from_iter(each(1)), "max_ms": each(2).reduce(f64::max),
    })
}

async fn start(job: &Job) -> Result<Application> {
    Ok(Application::start(ours::topology(job, Default::default())?, ours::config(job)?).await?)
}

/// Counts flat out, and then restores the counts into an empty directory.
async fn phases(job: Job) -> Result<[Lateness; 2]> {
    let application = start(&job).await?;
    lateness(|| application.stats().processed > 0).await?;
    let counting = lateness(|| application.stats().processed >= KEYS + UPDATES).await?;
    ensure!(application.stats().checkpoints > 0, "there was no checkpoint");
    application.close().await?;

    let application = start(&Job { state_dir: job.state_dir.join("empty"), ..job }).await?;
    lateness(|| application.stats().restored > 0).await?;
    let restoring = lateness(|| application.state() == State::Running).await?;
    application.close().await?;
    Ok([counting, restoring])
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    let input = harness.broker.fill_large(KEYS, UPDATES)?;
    for &guarantee in &options.guarantees {
        let mut runs = Vec::new();
        for run in 0..options.runs {
            let (id, state) = (format!("timer-{}-{run}", name(&guarantee)), tempfile::tempdir()?);
            harness.broker.create_topic(&id)?;
            let job = harness.job(&id, state.path(), &input, Workload::Timer, guarantee);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            // As a task of its own, the timer has no better place than the application's.
            runs.push(runtime.block_on(runtime.spawn(phases(job)))??);
            harness.broker.observer(&id)?.check_output(&id, Workload::Timer, &input)?;
            harness.broker.delete_application(&id)?;
        }
        let [counting, restoring] =
            [0, 1].map(|phase| summary(&Vec::from_iter(runs.iter().map(|run| run[phase]))));
        let guarantee = name(&guarantee);
        let line = json!({ "workload": "timer", "guarantee": guarantee, "counting": counting, "restoring": restoring });
        let text = format!("timer, {guarantee}\n  counting:  {counting}\n  restoring: {restoring}");
        options.report(&line, &text)?;
    }
    harness.broker.delete_topic(&input.topic)
}
