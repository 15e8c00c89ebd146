//! Speaks the protocol in `README.md`.

use std::io::{BufRead, Write};

use anyhow::Result;
use clap::Parser;
use millbeck::Optimization;
use millbeck_conformance::{Case, Settings, Unsupported, replay};
use serde_json::{Value, json};

#[derive(Parser)]
enum Command {
    /// Reads one case per line, runs it on the test driver, and writes one result per line
    Replay {
        /// A value of `topology.optimization`
        #[arg(long, default_value = "none")]
        optimization: Optimization,
        /// Turn the record caches on
        #[arg(long)]
        cache: bool,
        /// Commit, and so empty the caches, after this many inputs
        #[arg(long, default_value_t = 1)]
        commit_every: usize,
    },
}

fn answer(line: &str, settings: Settings) -> Result<Value> {
    let case: Case = serde_json::from_str(line)?;
    Ok(serde_json::to_value(replay(&case, settings)?)?)
}

fn main() -> Result<()> {
    let Command::Replay { optimization, cache, commit_every } = Command::parse();
    let mut out = std::io::stdout().lock();
    for line in std::io::stdin().lock().lines() {
        let Some(line) = Some(line?).filter(|line| !line.trim().is_empty()) else { continue };
        let result = answer(&line, Settings { optimization, cache, commit_every });
        let problem = |error: anyhow::Error| json!({ if error.is::<Unsupported>() { "unsupported" } else { "error" }: format!("{error:#}") });
        writeln!(out, "{}", result.unwrap_or_else(problem))?;
    }
    Ok(())
}
