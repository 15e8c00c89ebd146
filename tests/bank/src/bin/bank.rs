//! One instance, for a chaos run. Its arguments are the grace in seconds, `key=value` settings, and
//! `postgres:PORT` to write the results to that server too.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use millbeck::{Application, Config, ErrorKind, Result};
use millbeck_bank::{ID, Shape, topology_with};
use millbeck_postgres::Postgres;
use tokio::signal::unix::{SignalKind, signal};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Linux's signal for a write past the limit on a file's size, which stands in for a full disk.
const SIGXFSZ: i32 = 25;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let (mut interrupt, _write_fails_instead) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::from_raw(SIGXFSZ))?);
    tracing_subscriber::fmt()
        .with_env_filter("info")
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let grace = Duration::from_secs(arguments.first().context("no grace")?.parse()?);
    let shape =
        Shape { grace, in_memory: false, optimized: false, slow_call: Duration::from_millis(1) };
    let settings = arguments.iter().filter_map(|argument| argument.split_once('='));
    let config = settings.fold(Config::builder(ID), |config, (key, value)| config.set(key, value));
    let port = arguments.iter().find_map(|argument| argument.strip_prefix("postgres:"));
    let postgres =
        port.map(|port| Postgres::new(&format!("postgresql://postgres@127.0.0.1:{port}")));
    let (topology, config) =
        (topology_with(shape, postgres.transpose()?.as_ref())?, config.build()?);
    let run =
        async { Application::start(topology, config).await?.run_until(interrupt.recv()).await };
    let Err(error) = run.await else { return Ok(ExitCode::SUCCESS) };
    tracing::error!("exiting: {error}");
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::Storage => 2,
        ErrorKind::Unavailable | ErrorKind::Fenced => 3,
        _ => 1,
    }))
}
