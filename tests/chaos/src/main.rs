//! Three brokers, a PostgreSQL server and three instances of the bank on loopback, under load and under faults.

mod brokers;
mod clients;
mod database;
mod faults;
mod instances;
mod proxy;
mod termination;
mod usage;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use millbeck_chaos::{Findings, Ledger};

use crate::brokers::Brokers;
use crate::clients::Clients;
use crate::database::Database;
use crate::faults::Saboteur;
use crate::instances::Instances;
use crate::proxy::Proxy;
use crate::usage::Usage;

/// Of brokers, and of instances.
const NODES: usize = 3;
const STEP: Duration = Duration::from_millis(100);
/// With no fault, the application must commit something this often until it is done.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Parser)]
#[command(name = "scripts/chaos")]
struct Options {
    /// Decides the transfers and the faults, though not how they fall in time
    #[arg(long)]
    seed: u64,
    /// For how long there are transfers and faults
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Transfers a second
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u64).range(1..))]
    rate: u64,
    /// The mean time from one fault to the next, in seconds
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..))]
    gap: u64,
    /// Run at least once, with no database, and check only that every input has its output
    #[arg(long)]
    at_least_once: bool,
    /// End no instance, and check that memory, threads, descriptors and disk level off
    #[arg(long)]
    soak: bool,
    /// Have the instances speak TLS, which ends at the proxy
    #[arg(long)]
    tls: bool,
    /// The codec of the input, and of all that the instances write
    #[arg(long, default_value = "none", value_parser = ["none", "gzip", "snappy", "lz4", "zstd"])]
    compression: String,
    /// The instances' client for records
    #[arg(long, default_value = "batch", value_parser = ["batch", "librdkafka"])]
    client_path: String,
}

fn signal(name: &str, process: u32) -> Result<()> {
    let sent = Command::new("bash").args(["-c", &format!("kill -{name} {process}")]).output()?;
    ensure!(sent.status.success(), "cannot send {name} to {process}");
    Ok(())
}

fn main() -> Result<ExitCode> {
    let (options, directory) = (Options::parse(), tempfile::TempDir::with_prefix("chaos-")?);
    termination::listen()?;
    // Otherwise OpenSSL would free its state at exit, under clients that are still closing.
    openssl::init();
    let logs = directory.path().join("logs");
    std::fs::create_dir(&logs)?;
    let outcome = run(&options, directory.path(), &logs);
    if !matches!(outcome, Ok(true)) {
        let kept: PathBuf = tempfile::TempDir::with_prefix("chaos-logs-")?.keep();
        std::fs::rename(logs, &kept)?;
        eprintln!("The logs are in {}", kept.display());
    }
    Ok(if outcome? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Tells whether all was well.
fn run(options: &Options, directory: &Path, logs: &Path) -> Result<bool> {
    let mut brokers = Brokers::start(directory, logs)?;
    let proxy = Proxy::start(&brokers, options.tls.then_some(directory))?;
    let mut database = (!options.at_least_once).then(|| Database::start(logs)).transpose()?;
    let clients = Clients::new(&brokers, &options.compression, database.is_some());
    let ledger = Ledger {
        seed: options.seed,
        accounts: (options.rate * 2).min(10_000),
        transfers: options.seconds * options.rate,
        start_ms: SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as i64,
        rate: options.rate,
    };
    clients.prepare(ledger)?;
    let mut instances = Instances::new(options, &brokers, database.as_ref(), directory, logs);
    let running = supervise(&mut instances, || clients.lag().map(|_| 0))?;
    ensure!(running, "the application did not begin to commit");

    let (mut saboteur, mut usage) = (Saboteur::new(options), Usage::default());
    let (began, abandoned) = (Instant::now(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let feeder = scope.spawn(|| clients.feed(ledger, &abandoned));
        let mut sabotage = || {
            while began.elapsed().as_secs() < options.seconds || saboteur.is_active() {
                instances.restart_ended()?;
                brokers.restart_ended()?;
                let may_begin = began.elapsed().as_secs() < options.seconds;
                saboteur.step(
                    may_begin,
                    &mut instances,
                    &mut brokers,
                    &mut database,
                    &proxy,
                    &clients,
                )?;
                usage.sample(&instances);
                std::thread::sleep(STEP);
            }
            brokers.restart_ended()
        };
        sabotage().inspect_err(|_| abandoned.store(true, Ordering::Relaxed))?;
        feeder.join().ok().context("the feeder panicked")?
    })?;
    let drained = supervise(&mut instances, || clients.lag())?;
    eprintln!("{} after {:.0?}", if drained { "Drained" } else { "STUCK" }, began.elapsed());
    let unexpected = instances.stop();

    let found = clients.audit(ledger);
    if !drained || found.is_err() {
        brokers.show_transactions()?;
    }
    let mut found = found?;
    if let Some(database) = &database {
        let (rows, in_tables) = database.audit(ledger)?;
        println!("The database has {rows} postings: {in_tables:?}");
        found.lost += in_tables.lost;
        found.duplicated += in_tables.duplicated;
        found.wrong += in_tables.wrong;
    }
    let level = !options.soak || usage.report();
    println!("{}", saboteur.summary());
    if options.at_least_once {
        println!("{} postings were repeated, as the guarantee allows", found.duplicated);
    }
    let found = found.against(!options.at_least_once);
    let Findings { lost, duplicated, wrong } = found;
    println!(
        r#"{{"records": {}, "faults": {}, "lost": {lost}, "duplicated": {duplicated}, "wrong": {wrong}}}"#,
        ledger.transfers,
        saboteur.count()
    );
    Ok(found == Findings::default() && drained && level && unexpected == 0)
}

/// Keeps the instances running until `left` gives 0, and tells whether it did before it stalled.
fn supervise(instances: &mut Instances, left: impl Fn() -> Option<i64>) -> Result<bool> {
    let (mut last, mut moved) = (None, Instant::now());
    while last != Some(0) && moved.elapsed() < PATIENCE {
        instances.restart_ended()?;
        if let Some(left) = left().filter(|&left| last != Some(left)) {
            (last, moved) = (Some(left), Instant::now());
        }
        std::thread::sleep(5 * STEP);
    }
    Ok(last == Some(0))
}
