//! Cases as applications on a broker, which report their status on standard output.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::join_all;
use millbeck::{Application, Config, Handle, KeyValue, ReadOnly, State, Store, Topology};
use millbeck_conformance::{Case, Text, build};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

const REPORT_INTERVAL: Duration = Duration::from_millis(20);

/// Each global table's topic and store.
type Globals = Vec<(String, Store<ReadOnly<KeyValue<Text, Text>>>)>;

struct Loaded {
    topology: Topology,
    config: Config,
    globals: Globals,
}

fn load(case: &Path, config: &Path) -> Result<Loaded> {
    // The file has the id.
    let config = Config::builder("").properties_file(config)?.build()?;
    let case: Case = serde_json::from_slice(&std::fs::read(case)?)?;
    let topology = build(&case, "", config.optimization())?.topology;
    let global = |step: &Value| {
        let name = step["store"].as_str().or(step["id"].as_str()).unwrap_or_default();
        Ok((step["topic"].as_str().unwrap_or_default().into(), topology.store(name)?))
    };
    let globals = case.steps.iter().filter(|step| step["op"] == "globalTable").map(global);
    Ok(Loaded { globals: globals.collect::<Result<_>>()?, topology, config })
}

/// Runs each case until SIGTERM or its own failure, which stops no other.
#[tokio::main]
pub async fn all(cases: &[PathBuf], configs: &[PathBuf]) -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    log.with_writer(std::io::stderr).init();

    let mut terminate = signal(SignalKind::terminate())?;
    let terminated = terminate.recv().shared();
    let loaded = cases.iter().zip(configs).map(|(case, config)| {
        load(case, config).with_context(|| format!("cannot run {}", case.display()))
    });
    let runs = loaded.collect::<Result<Vec<_>>>()?.into_iter().map(async |loaded| {
        let id = loaded.config.application_id().to_owned();
        let outcome = one(&id, loaded, terminated.clone()).await;
        outcome.map_err(|error| {
            println!("{}", json!({"application": id, "error": format!("{error:#}")}));
        })
    });
    let failed = join_all(runs).await.iter().filter(|outcome| outcome.is_err()).count();
    ensure!(failed == 0, "{failed} of {} applications failed", cases.len());
    Ok(())
}

async fn one(id: &str, loaded: Loaded, terminated: impl Future) -> Result<()> {
    let application = Application::start(loaded.topology, loaded.config).await?;
    let handle = application.handle();
    tokio::select! {
        closed = application.run_until(terminated) => Ok(closed?),
        () = report(id, &handle, &loaded.globals) => unreachable!("reports have no end"),
    }
}

/// Prints the status whenever it changes.
async fn report(id: &str, handle: &Handle, globals: &Globals) {
    let mut reported = Value::Null;
    loop {
        let mut status = json!({"application": id});
        if handle.state() == State::Running
            && let Ok(rows) = rows(handle, globals).await
        {
            status["globals"] = rows;
        }
        if status != reported {
            println!("{status}");
            reported = status;
        }
        tokio::time::sleep(REPORT_INTERVAL).await;
    }
}

async fn rows(handle: &Handle, globals: &Globals) -> Result<Value> {
    let mut tables = json!({});
    for (topic, store) in globals {
        let rows = handle.store(store).range(..).await?.value.into_iter();
        let rows = rows.filter_map(|(key, value)| key.zip(value));
        tables[topic] = json!(BTreeMap::from_iter(rows));
    }
    Ok(tables)
}
