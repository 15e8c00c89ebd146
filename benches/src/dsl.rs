//! The workloads that are written in the DSL, as `benches/java/StreamsSide.java` has them.

use std::hint::black_box;
use std::sync::{Arc, Once};
use std::time::Duration;

use millbeck::dsl::{JoinWindows, Stream, StreamsBuilder, TimeWindows};
use millbeck::serdes::Bytes;
use millbeck::{Application, Config, ConfigBuilder, Optimization, Result, State, Topology};
use tokio::sync::Notify;

use crate::check::digest;
use crate::job::{Job, Progress, REACH, REPARTITION, SHORT_WINDOW, WINDOW, Workload};

/// They take 50 to 100 µs together, depending on the CPU.
const HEAVY_ROUNDS: usize = 2500;

pub fn has(workload: Workload) -> bool {
    crate::compare::WORKLOADS.contains(&workload)
        || matches!(
            workload,
            Workload::Restore | Workload::Latency | Workload::FinalLatency | Workload::Cores
        )
}

/// Swaps the last two digits, which sends each task's records to all the others.
fn other_key(mut key: Vec<u8>) -> Vec<u8> {
    key.rchunks_mut(2).take(1).for_each(<[u8]>::reverse);
    key
}

fn topology(job: &Job, done: &Arc<Notify>) -> Result<Topology> {
    let (builder, output) = (StreamsBuilder::new(), &*job.application_id);
    let progress = Arc::new(Progress::new(job));
    let meter = |stream: Stream<Vec<u8>, Vec<u8>>| {
        let (progress, done) = (progress.clone(), done.clone());
        let measured = !matches!(job.workload, Workload::Restore | Workload::FinalLatency);
        stream.peek(move |_, _| {
            if measured && progress.add(1) {
                done.notify_one();
            }
            Ok(())
        })
    };
    let metered = |topic: &str| meter(builder.stream(topic, Bytes, Bytes));
    let input = metered(&job.input);
    let rekeyed = || {
        input.select_key(|key, _| Ok(other_key(key))).with_key_serde(Bytes).repartition(REPARTITION)
    };
    match job.workload {
        Workload::Map | Workload::Latency => {
            let copies = input.map_values(|_, value| Ok(black_box(&value).clone()));
            copies.with_value_serde(Bytes).to(output);
        }
        Workload::Cores => {
            let work = |value: &[u8]| {
                (0..HEAVY_ROUNDS).for_each(|_| _ = black_box(digest(black_box(value))))
            };
            input
                .peek(move |_, value| {
                    work(value);
                    Ok(())
                })
                .to(output);
        }
        Workload::FinalLatency => {
            let windows = rekeyed().group_by_key().windowed_by(TimeWindows::tumbling(SHORT_WINDOW));
            windows.emit_on_close().count("counts").to_stream().to(output);
        }
        Workload::Window | Workload::RekeyWindow => {
            let input =
                if job.workload == Workload::Window { input.clone() } else { meter(rekeyed()) };
            let windows =
                input.group_by_key().windowed_by(TimeWindows::tumbling(WINDOW).grace(REACH));
            windows.count("counts").to_stream().to(output);
        }
        Workload::TableJoin => {
            let rows = builder.table(&*job.other, Bytes, Bytes);
            input.join_table(&rows, "join", |_, _, row| Ok(row)).with_value_serde(Bytes).to(output);
        }
        Workload::StreamJoin => {
            let near = JoinWindows::within(REACH).grace(REACH);
            let joined =
                input.join(&metered(&job.other), near, "join", |_, _, right| Ok(right.clone()));
            joined.with_value_serde(Bytes).to(output);
        }
        _ => input.group_by_key().count("counts").to_stream().to(output),
    }
    Ok(builder.build(Optimization::NONE)?)
}

/// Prints `restoring` when the first store begins to, and `running` when all tasks do.
pub fn reporting_restores(config: ConfigBuilder) -> ConfigBuilder {
    static BEGUN: Once = Once::new();
    let begin = || BEGUN.call_once(|| println!("restoring"));
    let config = config.session_timeout(Duration::from_secs(6)).restore_listener(move |_| begin());
    config.state_listener(move |_, now| {
        if now == State::Running {
            begin();
            println!("running");
        }
    })
}

pub async fn run(job: &Job, config: Config) -> Result<()> {
    let done = Arc::new(Notify::new());
    let application = Application::start(topology(job, &done)?, config).await?;
    tokio::select! {
        // This asks for the last commit, rather than idle until its interval is over.
        () = done.notified() => application.drain().await?,
        error = application.failed() => return Err(error.into()),
    }
    Err(application.failed().await.into())
}
