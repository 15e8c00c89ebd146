//! How each variant fared, and the lines that say so.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::Options;
use super::queries::Query;
use super::trial::Measurement;
use super::variant::{Side, Variant};
use crate::job::{Guarantee, name};
use crate::measure::Figures;

/// From this interval on, the waits for commits are too large a part of a run for its rate to mean much.
const LONG_COMMIT_INTERVAL: Duration = Duration::from_millis(500);

/// One variant's runs of one query.
pub struct Standing {
    pub variant: &'static Variant,
    pub runs: Vec<Measurement>,
    /// Why a run gave no figures. The variant then has none.
    pub failure: Option<String>,
}

impl Standing {
    pub fn new(variant: &'static Variant) -> Self {
        Self { variant, runs: Vec::new(), failure: None }
    }

    pub fn add(&mut self, outcome: Result<Measurement>) {
        match outcome {
            Ok(run) => self.runs.push(run),
            Err(error) => self.failure = Some(format!("{error:#}")),
        }
    }

    /// The index of the side's right variant with the least CPU.
    pub fn best(standings: &[Self], side: Side) -> Option<usize> {
        let own = standings.iter().enumerate().filter(|(_, it)| it.variant.side == side);
        let cpu = own.filter_map(|(index, it)| Some((index, it.figures()?.cpu_us_per_record)));
        cpu.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }

    fn figures(&self) -> Option<Figures> {
        let runs = Vec::from_iter(self.runs.iter().map(|run| run.figures));
        Figures::median(&runs).filter(|_| self.failure.is_none())
    }

    fn to_json(&self) -> Value {
        let mut fields = match self.figures() {
            Some(figures) => json!(figures),
            None => json!({ "failure": self.failure }),
        };
        fields["variant"] = self.variant.name.into();
        fields
    }
}

pub struct Report<'a> {
    options: &'a Options,
    /// For each query and each peer with figures: the peer, Millbeck's figures, and the peer's.
    pairs: Vec<(Side, Figures, Figures)>,
}

impl<'a> Report<'a> {
    pub fn begin(options: &'a Options) -> Result<Self> {
        if options.commit_interval() >= LONG_COMMIT_INTERVAL {
            eprintln!(
                "Each rate includes a wait of up to {:?} for the last commit of every stage. Compare CPU only.",
                options.commit_interval()
            );
        }
        if !options.json {
            writeln!(stdout(), "query  variant                 CPU µs/event    events/s  peak MB")?;
        }
        Ok(Self { options, pairs: Vec::new() })
    }

    pub fn add(&mut self, query: Query, standings: &[Standing]) -> Result<()> {
        let best = |side| Standing::best(standings, side).map(|index| &standings[index]);
        let figures = |side| best(side).and_then(Standing::figures);
        for peer in [Side::Java, Side::Flink] {
            if let (Some(ours), Some(theirs)) = (figures(Side::Millbeck), figures(peer)) {
                self.pairs.push((peer, ours, theirs));
            }
        }
        let (query, winners) = (name(&query), Side::ALL.into_iter().filter_map(best));
        if self.options.json {
            let mut line = json!({
                "workload": format!("nexmark-{query}"),
                "guarantee": name(&Guarantee::ExactlyOnceV2),
                "commit_interval_ms": self.options.commit_interval_ms,
                "variants": Vec::from_iter(standings.iter().map(Standing::to_json)),
            });
            winners.for_each(|it| line[it.variant.side.name()] = it.to_json());
            return Ok(writeln!(stdout(), "{line}")?);
        }
        for (variant, it) in winners.filter_map(|it| Some((it.variant.name, it.figures()?))) {
            let (cpu, rate, memory) = (it.cpu_us_per_record, it.records_per_s, it.peak_rss_mb);
            writeln!(stdout(), "{query:<7}{variant:<24}{cpu:>12.2}{rate:>12.0}{memory:>9.0}")?;
        }
        for Standing { variant, failure, .. } in standings {
            if let Some(failure) = failure {
                writeln!(stdout(), "{query:<7}{:<24}{failure}", variant.name)?;
            }
        }
        Ok(())
    }

    /// Prints the geometric means, over the queries on which both sides have figures.
    pub fn end(self) -> Result<()> {
        for peer in Side::ALL {
            let pairs = Vec::from_iter(self.pairs.iter().filter(|it| it.0 == peer));
            if self.options.json || pairs.is_empty() {
                continue;
            }
            let mean = |figure: fn(&Figures) -> f64| {
                let logs =
                    pairs.iter().map(|(_, ours, theirs)| (figure(theirs) / figure(ours)).ln());
                (logs.sum::<f64>() / pairs.len() as f64).exp()
            };
            let (cpu, rate) = (mean(|it| it.cpu_us_per_record), 1.0 / mean(|it| it.records_per_s));
            writeln!(
                stdout(),
                "Geometric mean of {} queries: {} takes {cpu:.2} times Millbeck's CPU, and {rate:.2} times as long",
                pairs.len(),
                peer.name()
            )?;
        }
        Ok(())
    }
}
