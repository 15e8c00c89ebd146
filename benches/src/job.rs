//! What the harness tells a side, and what a side tells the harness.

use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering};

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// Copy each value to an output topic
    Map,
    /// Count 10,000 keys, and write the updates out
    Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Guarantee {
    AtLeastOnce,
    ExactlyOnceV2,
}

pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub const INPUT: &str = "input";

/// The arguments of every side, Java's too, in this order.
#[derive(Clone, clap::Args)]
pub struct Job {
    pub workload: Workload,
    pub guarantee: Guarantee,
    pub broker: String,
    /// Also the name of the output topic.
    pub application_id: String,
    pub state_dir: PathBuf,
    /// Each input partition's end.
    pub ends: Vec<i64>,
}

impl Job {
    pub fn arguments(&self) -> Vec<String> {
        let state_dir = self.state_dir.display().to_string();
        let fixed = [
            name(&self.workload),
            name(&self.guarantee),
            self.broker.clone(),
            self.application_id.clone(),
            state_dir,
        ];
        fixed.into_iter().chain(self.ends.iter().map(i64::to_string)).collect()
    }
}

/// Prints `warm N` once 40% of the input is processed, and `done` at its end.
pub struct Progress {
    seen: AtomicI64,
    total: i64,
}

impl Progress {
    pub fn new(job: &Job) -> Self {
        Self { seen: AtomicI64::new(0), total: job.ends.iter().sum() }
    }

    /// Tells whether these were the last records.
    pub fn add(&self, records: i64) -> bool {
        let before = self.seen.fetch_add(records, Ordering::Relaxed);
        let (seen, warm) = (before + records, self.total * 2 / 5);
        if before < warm && seen >= warm {
            println!("warm {seen}");
        }
        if seen == self.total {
            println!("done");
        }
        seen == self.total
    }
}
