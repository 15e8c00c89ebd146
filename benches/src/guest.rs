//! `timer`: how late a 1 ms timer is on the current-thread runtime that an application runs on.

use std::time::Duration;

use anyhow::{Result, ensure};
use millbeck::{Application, State};
use serde_json::{Value, json};

use crate::Options;
use crate::job::{Job, Workload, name};
use crate::measure::Harness;
use crate::ours;
use crate::process::PATIENCE;

const KEYS: u64 = 2_000_000;
const UPDATES: u64 = 2_000_000;

/// The lateness of each tick, in ms, until `done`. A tick that is held up counts for each that it misses.
async fn lateness(done: impl Fn() -> bool) -> Result<Value> {
    let (mut ticks, mut late) = (tokio::time::interval(Duration::from_millis(1)), Vec::new());
    while !done() {
        late.push(ticks.tick().await.elapsed().as_secs_f64() * 1000.0);
        ensure!(late.len() < PATIENCE.as_millis() as usize, "the application did not finish");
    }
    late.sort_by(f64::total_cmp);
    let at = |share: f64| {
        late.get(((late.len() as f64 - 1.0) * share) as usize).map(|ms| (ms * 10.0).round() / 10.0)
    };
    Ok(json!({ "p50_ms": at(0.5), "p99_ms": at(0.99), "max_ms": at(1.0), "ticks": late.len() }))
}

async fn start(job: &Job) -> Result<Application> {
    Ok(Application::start(ours::topology(job, Default::default())?, ours::config(job)?).await?)
}

/// Counts flat out, and then restores the counts into an empty directory.
async fn phases(job: Job) -> Result<[Value; 2]> {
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
        let (id, state) = (format!("timer-{}", name(&guarantee)), tempfile::tempdir()?);
        harness.broker.create_topic(&id)?;
        let job = harness.job(&id, state.path(), &input, Workload::Timer, guarantee);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        // As a task of its own, the timer has no better place than the application's.
        let [counting, restoring] = runtime.block_on(runtime.spawn(phases(job)))??;
        harness.broker.observer(&id)?.check_output(&id, Workload::Timer, &input)?;
        let guarantee = name(&guarantee);
        let line = json!({ "workload": "timer", "guarantee": guarantee, "counting": counting, "restoring": restoring });
        let text = format!("timer, {guarantee}\n  counting:  {counting}\n  restoring: {restoring}");
        options.report(&line, &text)?;
    }
    harness.broker.delete_topic(&input.topic)
}
