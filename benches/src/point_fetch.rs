//! `point-fetch`: one window from a store on disk, by point lookup and by range.
//!
//! It times reads inside a processor, so the in-memory cluster will do for its input.

use std::io::Write;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use millbeck::serdes::{Bytes, I64};
use millbeck::{
    Application, Config, Context, MemoryCluster, Processor, Record, StoreBuilder, Timestamp, Topic,
    Topology, WindowStore, Windows,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::Options;
use crate::measure::median;

const KEYS: u32 = 10_000;
const WINDOWS: u32 = 100;
const SIZE: Duration = Duration::from_secs(60);
const RETENTION: Duration = Duration::from_secs(60 * WINDOWS as u64);
const FETCHES: u32 = 100_000;

type Store<'a> = WindowStore<'a, Vec<u8>, i64>;
type Fetch = fn(&Store<'_>, &Vec<u8>, Timestamp) -> Result<Option<i64>>;

const POINT: Fetch = |store, key, start| store.fetch(key, start);
const SAME_WINDOW_RANGE: Fetch = |store, key, start| {
    Ok(store.fetch_range(key, start..=start).next().transpose()?.map(|(_, value)| value))
};
const RANGE: Fetch = |store, key, start| {
    store.fetch_range(key, ..).try_fold(None, |found, window| {
        window.map(|(other, value)| found.or((other == start).then_some(value)))
    })
};

fn key(number: u32) -> Vec<u8> {
    format!("key-{number:012}").into_bytes()
}

fn start(window: u32) -> Timestamp {
    Timestamp::from_millis(1_700_000_040_000) + SIZE * window
}

fn value(number: u32, window: u32) -> i64 {
    i64::from(number * WINDOWS + window)
}

/// A record with a window's number fills that window for every key. Any other asks for one timing.
struct Bench(Windows<Vec<u8>, i64>, mpsc::Sender<[f64; 3]>);

impl Processor for Bench {
    type In = Record<Vec<u8>, i64>;
    type Out = ();

    fn process(&mut self, ctx: &mut Context<'_, Self>, order: Self::In) -> Result<()> {
        let mut store = ctx.store(self.0);
        if let Ok(window) = u32::try_from(order.value) {
            return (0..KEYS)
                .try_for_each(|it| store.put(&key(it), start(window), &value(it, window)));
        }
        let keys = Vec::from_iter((0..KEYS).map(key));
        let micros = |fetch: Fetch| {
            let (mut random, began) =
                (StdRng::seed_from_u64(order.value.unsigned_abs()), Instant::now());
            for _ in 0..FETCHES {
                let (number, window) =
                    (random.random_range(0..KEYS), random.random_range(0..WINDOWS));
                let found = fetch(&store, &keys[number as usize], start(window))?;
                ensure!(found == Some(value(number, window)), "a fetch was wrong");
            }
            Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(FETCHES))
        };
        Ok(self.1.send([micros(POINT)?, micros(SAME_WINDOW_RANGE)?, micros(RANGE)?])?)
    }
}

async fn measure(runs: i64) -> Result<Vec<[f64; 3]>> {
    let (sender, timings) = mpsc::channel();
    let mut builder = Topology::builder();
    let store = builder.store(StoreBuilder::window("windows", Bytes, I64, SIZE, RETENTION));
    let orders = builder.source("orders", Bytes, I64);
    let mut node = builder.processor("bench", orders);
    let windows = node.attach(&store);
    let _ = node.build(move || Bench(windows, sender.clone()));
    let (topology, cluster, state) = (builder.build()?, MemoryCluster::new(), tempfile::tempdir()?);
    cluster.create_topic("orders", 1)?;
    // The close in between leaves every window in the file, and none in a layer.
    for orders in [0..i64::from(WINDOWS), -runs..0] {
        for order in orders {
            let order = Record::new(Vec::new(), order, Timestamp::now());
            cluster.produce(&Topic::new("orders", Bytes, I64), order)?;
        }
        let config =
            Config::builder("point-fetch").memory_cluster(&cluster).state_dir(state.path());
        let application = Application::start(topology.clone(), config.build()?).await?;
        application.drain().await?;
        application.close().await?;
    }
    Ok(timings.try_iter().collect())
}

pub fn run(options: &Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let runs = runtime.block_on(measure(options.runs.into()))?;
    let rounded = |number: f64| (number * 100.0).round() / 100.0;
    let figure = |index: usize| median(runs.iter().map(|run| run[index])).context("no run");
    let (point, same_window, range) = (figure(0)?, figure(1)?, figure(2)?);
    let (speedup, mut out) = (rounded(range / point), std::io::stdout());
    if options.json {
        let line = serde_json::json!({
            "workload": "point-fetch", "point_us": rounded(point), "range_us": rounded(range),
            "same_window_range_us": rounded(same_window), "speedup": speedup,
        });
        return Ok(writeln!(out, "{line}")?);
    }
    writeln!(out, "point-fetch, in µs for one of a key's {WINDOWS} windows")?;
    writeln!(
        out,
        "point lookup {point:.2}, same-window range {same_window:.2}, whole range {range:.2}"
    )?;
    Ok(writeln!(out, "speedup {speedup}")?)
}
