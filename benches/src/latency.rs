//! `latency`: from input to committed output of `map` at a steady rate, and the CPU of an idle side.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use millbeck::Timestamp;
use serde_json::json;

use crate::Options;
use crate::data::{Broker, Input, KEYS, TIMEOUT};
use crate::job::{Guarantee, Workload, name};
use crate::measure::{Harness, Side, median};
use crate::process::Process;

const RECORDS_PER_SECOND: u64 = 10_000;
/// What a side gets at once to begin with, to warm a JIT.
const FIRST_RECORDS: u64 = 500_000;
const SETTLING: Duration = Duration::from_secs(3);
const MEASURED: Duration = Duration::from_secs(10);

/// Feeds `input` at a steady rate. Gives the median and the 99th percentile, in ms, of how long after its
/// time a record arrives in `output`. `due` tells that time from the record's timestamp.
pub fn live_delays(
    broker: &Broker,
    input: &mut Input,
    keys: u64,
    output: &str,
    due: impl Fn(i64) -> i64 + Sync,
) -> Result<[f64; 2]> {
    let ([feeding, watching], mut delays) = (&[true; 2].map(AtomicBool::new), Vec::new());
    let from = (Timestamp::now() + SETTLING).as_millis();
    std::thread::scope(|scope| {
        let feeder = scope.spawn(|| broker.trickle(input, keys, RECORDS_PER_SECOND, feeding));
        let watcher = scope.spawn(|| {
            broker.observer(output)?.watch(output, watching, |_, sent| {
                delays.extend((sent >= from).then(|| Timestamp::now().as_millis() - due(sent)));
            })
        });
        for (going, after) in [(feeding, SETTLING + MEASURED), (watching, SETTLING)] {
            sleep(after);
            going.store(false, Ordering::Relaxed);
        }
        [feeder, watcher]
            .into_iter()
            .try_for_each(|it| it.join().ok().context("a thread of the harness panicked")?)
    })?;
    delays.sort_unstable();
    let at = |percent: usize| delays.get(delays.len() * percent / 100).context("no output came");
    Ok([*at(50)? as f64, *at(99)? as f64])
}

/// The median and the 99th percentile in ms, and the percentage of a core that it takes when idle.
fn measure(harness: &Harness, side: Side, guarantee: Guarantee, run: u8) -> Result<[f64; 3]> {
    let (broker, state) = (&harness.broker, tempfile::tempdir()?);
    let id = format!("latency-{side:?}-{}-{run}", name(&guarantee));
    let mut input = broker.fill(&format!("{id}-in"), KEYS, FIRST_RECORDS)?;
    broker.create_topic(&id)?;
    let (observer, job) = (
        broker.observer(&id)?,
        harness.job(&id, state.path(), &input, Workload::Latency, guarantee),
    );
    let process = Process::spawn(harness.command(side)?.args(job.arguments()))?;
    observer.await_last_commit(&input, TIMEOUT)?;

    let [p50, p99] = live_delays(broker, &mut input, KEYS, &id, |sent| sent)?;
    let before = process.cpu_micros()?;
    sleep(MEASURED);
    let idle = 100.0 * (process.cpu_micros()? - before) / MEASURED.as_micros() as f64;
    drop(process);
    observer.check_output(&id, Workload::Latency, &input).with_context(|| format!("{side:?}"))?;
    broker.delete_application(&id)?;
    Ok([p50, p99, idle])
}

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    let sides = [
        ("millbeck", Side::Millbeck),
        ("librdkafka", Side::Librdkafka),
        ("java", Side::JavaDefault),
    ];
    for &guarantee in &options.guarantees {
        let mut line = json!({ "workload": "latency", "guarantee": name(&guarantee) });
        let mut text = format!("latency, {}", name(&guarantee));
        for (name, side) in sides.into_iter().take(if options.no_java { 2 } else { 3 }) {
            let runs = (0..options.runs)
                .map(|run| measure(harness, side, guarantee, run))
                .collect::<Result<Vec<_>>>()?;
            let [p50, p99, idle] = [0, 1, 2]
                .map(|which| median(runs.iter().map(|run| run[which])).unwrap_or(f64::NAN));
            line[name] = json!({ "p50_ms": p50, "p99_ms": p99, "idle_percent_of_core": idle });
            text += &format!(
                "\n  {name:<10} median {p50} ms, 99th percentile {p99} ms, idle {idle:.1}% of a core"
            );
        }
        options.report(&line, &text)?;
    }
    Ok(())
}
