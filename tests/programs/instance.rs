//! One instance of a counting application, for a test to start, stop, freeze and kill. Its arguments
//! are `key=value` settings, and `async` to count around a call, `group_by` to count behind a
//! repartition, `postgres:PORT` to write the counts to that server too, or `operators:MILLIS` to run those
//! operators, slowly from that time on. It prints its status as lines of JSON, and closes on SIGINT.

#[path = "../support/operators.rs"]
mod operators;
#[path = "../support/topologies.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod topologies;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use millbeck::{Application, Config, Result, Topology};
use tokio::signal::unix::{SignalKind, signal};

/// Appends every count to the table `history`, and keeps each key's latest in `latest`.
#[cfg(feature = "postgres")]
fn counting_into_postgres(input: &str, output: &str, port: &str) -> Result<Topology> {
    use millbeck::Record;
    use millbeck::serdes::{I64, Utf8};

    let url = format!("postgresql://postgres@127.0.0.1:{port}/postgres");
    let postgres = millbeck::postgres::Postgres::new(&url)?;
    let key = |record: &Record<String, i64>| Ok(record.key.clone());
    let history = postgres.append_to("history").column("key", key);
    let latest = postgres.upsert_into("latest").key("key", key);
    let mut builder = Topology::builder();
    let (store, source) =
        (builder.store(topologies::counts_store()), builder.source(input, Utf8, Utf8));
    let counts = topologies::count(&mut builder, source, &store);
    builder.sink(output, counts.clone(), Utf8, I64);
    for (name, table) in [("history", history), ("latest", latest)] {
        builder.database_sink(
            name,
            counts.clone(),
            Utf8,
            I64,
            table.column("count", |it| Ok(it.value)),
        );
    }
    Ok(builder.build()?)
}

#[cfg(not(feature = "postgres"))]
fn counting_into_postgres(_: &str, _: &str, _: &str) -> Result<Topology> {
    anyhow::bail!("build this with the feature `postgres`")
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter("info")
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let arguments: Vec<String> = std::env::args().collect();
    let settings = arguments.iter().filter_map(|argument| argument.split_once('='));
    let longest = Arc::new(AtomicU64::new(0));
    let listener = longest.clone();
    let config = settings
        .fold(Config::builder(""), |config, (key, value)| config.set(key, value))
        .restore_listener(move |restore| _ = listener.fetch_max(restore.total, Ordering::Relaxed))
        .build()?;
    let [input, output] = ["in", "out"].map(|name| format!("{}-{name}", config.application_id()));
    let topology = if arguments.iter().any(|argument| argument == "async") {
        topologies::counting_around_a_call(&input, &output)
    } else if arguments.iter().any(|argument| argument == "group_by") {
        topologies::counting_regrouped(&input, &output)
    } else if let Some(millis) = arguments.iter().find_map(|it| it.strip_prefix("operators:")) {
        let is_exactly_once = arguments.iter().any(|it| it.ends_with("=exactly_once_v2"));
        operators::topology(&input, &output, is_exactly_once, topologies::at(millis.parse()?))
    } else if let Some(port) = arguments.iter().find_map(|it| it.strip_prefix("postgres:")) {
        counting_into_postgres(&input, &output, port)?
    } else {
        topologies::counting(&input, &output, topologies::counts_store()).0
    };
    let application = Application::start(topology, config).await?;
    loop {
        let (stats, state) = (application.stats(), format!("{:?}", application.state()));
        let status = serde_json::json!({
            "state": state, "tasks": application.tasks(), "commits": stats.commits,
            "replicated": stats.replicated, "longest_restore": longest.load(Ordering::Relaxed),
        });
        println!("{status}");
        tokio::select! {
            () = tokio::time::sleep(Duration::from_millis(50)) => {}
            _ = interrupt.recv() => break,
            _ = application.failed() => break,
        }
    }
    Ok(application.close().await?)
}
