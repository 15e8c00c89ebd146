//! `placement`: the time that a leader takes over one plan for a large group.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use millbeck_runtime::placement::{Host, Rules, Situation, Tasks, place};
use serde_json::json;

use crate::Options;
use crate::measure::median;

const INSTANCES: usize = 200;
/// Sub-topologies that do not divide evenly, since those take the most work. 10,000 tasks in all.
const TASKS: [u32; 20] = {
    let (mut counts, mut index) = ([0; 20], 0);
    while index < counts.len() {
        counts[index] = 405 + 10 * index as u32;
        index += 1;
    }
    counts
};

fn host(number: usize) -> Host {
    Host { tags: [("zone".into(), (number % 3).to_string())].into(), ..Host::default() }
}

/// Follows one plan, with every copy caught up, and gives the seconds that it took to make.
fn step(situation: &mut Situation) -> Result<f64> {
    let began = Instant::now();
    let plan = place(situation);
    let seconds = began.elapsed().as_secs_f64();
    let placed: usize = plan.iter().map(|share| share.active.len() + share.standby.len()).sum();
    ensure!(placed == 2 * TASKS.iter().sum::<u32>() as usize, "the plan is wrong");
    for (host, share) in situation.hosts.iter_mut().zip(plan) {
        let copies = share.active.iter().chain(&share.standby).chain(&share.warmup);
        host.lags = copies.map(|&task| (task, 0)).collect();
        host.share = share;
    }
    Ok(seconds)
}

/// The slowest of: a first plan, one that changes nothing, and those after a tenth of the instances
/// have gone and have been replaced. Also the size of the last as JSON.
fn slowest() -> Result<(f64, usize)> {
    let mut situation = Situation {
        tasks: TASKS.map(|count| Tasks { count, stateful: true }).into(),
        short: Default::default(),
        hosts: (0..INSTANCES).map(host).collect(),
        rules: Rules { standbys: 1, acceptable_lag: 10_000, max_warmups: 2 },
    };
    let mut times = vec![step(&mut situation)?, step(&mut situation)?];
    situation.hosts.truncate(INSTANCES * 9 / 10);
    times.push(step(&mut situation)?);
    situation.hosts.extend((INSTANCES * 9 / 10..INSTANCES).map(host));
    times.push(step(&mut situation)?);
    let shares = Vec::from_iter(situation.hosts.iter().map(|host| &host.share));
    Ok((times.into_iter().fold(0.0, f64::max), serde_json::to_vec(&shares)?.len()))
}

pub fn run(options: &Options) -> Result<()> {
    let runs = (0..options.runs).map(|_| slowest()).collect::<Result<Vec<_>>>()?;
    let seconds =
        (median(runs.iter().map(|run| run.0)).context("no run")? * 1000.0).round() / 1000.0;
    let (tasks, bytes) = (TASKS.iter().sum::<u32>(), runs[0].1);
    let line = if options.json {
        json!({ "workload": "placement", "tasks": tasks, "instances": INSTANCES, "seconds": seconds, "shares_bytes": bytes })
            .to_string()
    } else {
        format!(
            "placement: {tasks} tasks on {INSTANCES} instances in {seconds} s, with {bytes} bytes of shares"
        )
    };
    Ok(writeln!(std::io::stdout(), "{line}")?)
}
