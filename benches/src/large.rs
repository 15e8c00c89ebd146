//! `count-20m`: memory, time and disk with state several times the budget.

use std::io::Write;

use anyhow::{Context, Result};
use serde_json::json;

use crate::Options;
use crate::job::{Workload, name};
use crate::measure::{Figures, Harness, Side};

const KEYS: [u64; 2] = [2_000_000, 20_000_000];
const UPDATES: u64 = 10_000_000;
/// The default `memory.budget.bytes`, with which the side runs.
const BUDGET_MB: u32 = 256;

pub fn run(harness: &Harness, options: &Options) -> Result<()> {
    eprintln!("writing the input for {KEYS:?} keys");
    let (broker, mut out) = (&harness.broker, std::io::stdout());
    let cases = [
        ("2M keys", broker.fill_large(KEYS[0], UPDATES)?),
        ("20M keys", broker.fill_large(KEYS[1], UPDATES)?),
        ("20M expire", broker.fill_expiring(KEYS[1])?),
    ];
    for &guarantee in &options.guarantees {
        let mut runs = [const { Vec::new() }; 3];
        for _ in 0..options.runs {
            for ((_, input), runs) in cases.iter().zip(&mut runs) {
                runs.push(harness.run(input, Side::Millbeck, Workload::Count20m, guarantee)?);
            }
        }
        let [small, large, expiry] =
            runs.each_ref().map(|runs| Figures::median(runs).context("no run"));
        let (small, large, expiry, guarantee) = (small?, large?, expiry?, name(&guarantee));
        let growth = (100.0 * small.records_per_s / large.records_per_s).round() / 100.0;
        let highest = runs.iter().flatten().map(|run| run.peak_rss_mb).fold(0.0, f64::max).round();
        if options.json {
            let line = json!({
                "workload": "count-20m", "guarantee": guarantee, "millbeck": large,
                "keys_2m": small, "ttl_expiry": expiry, "time_growth": growth,
                "budget_mb": BUDGET_MB, "highest_rss_mb": highest, "disk_mb": large.disk_mb,
            });
            writeln!(out, "{line}")?;
            continue;
        }
        writeln!(out, "count-20m, {guarantee}, with a budget of {BUDGET_MB} MB")?;
        writeln!(out, "case          CPU µs/record   records/s  peak MB  disk MB, by halves")?;
        for ((case, _), it) in cases.iter().zip([small, large, expiry]) {
            let Figures { cpu_us_per_record: cpu, records_per_s: rate, peak_rss_mb, disk_mb } = it;
            writeln!(out, "{case:<12}{cpu:>15.2}{rate:>12.0}{peak_rss_mb:>9.0}  {disk_mb:.0?}")?;
        }
        writeln!(out, "time per record grows {growth} times; no run took more than {highest} MB")?;
    }
    Ok(())
}
