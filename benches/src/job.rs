//! What the harness tells a side, and what a side tells the harness.

use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// Copy each value to an output topic
    Map,
    /// Count 10,000 keys, and write the updates out
    Count,
    /// The same, over a million keys
    #[value(name = "count-1m")]
    Count1m,
    /// Count 10,000 keys in one-minute windows
    Window,
    /// Join a stream to a table of a million rows
    TableJoin,
    /// Join two streams of 200,000 keys within 10 s
    StreamJoin,
    /// Give the records other keys, and then count as `window` does
    RekeyWindow,
    /// Restore 5 million keys, and restart with them after SIGKILL
    Restore,
    /// Create, restore and rescale savepoints of a tenth of --records keys, and of all
    Savepoint,
    /// From input to committed output at 10,000 records a second, and the CPU of an idle application
    Latency,
    /// From the end of a window to its final result, after a re-key, at 10,000 records a second
    FinalLatency,
    /// `count` with ten times the records, the keys and the partitions
    Scaling,
    /// A processor that takes much CPU, on one and on two workers
    Cores,
    /// Fetch one window by point lookup and by range
    PointFetch,
    /// Count 2 and 20 million keys, and expire them by TTL
    #[value(name = "count-20m")]
    Count20m,
    /// The gap in output when an instance with a standby is closed or killed
    Failover,
    /// How soon a shadow with 5 million keys takes the place of Kafka Streams
    Shadow,
    /// Place 10,000 tasks on 200 instances
    Placement,
    /// Make a call of 10 ms for each record of one partition
    Async,
    /// How late a 1 ms timer is beside an application on one thread
    Timer,
    /// Each stateful operator on ten times the input: the growth of CPU time, and the memory
    Growth,
    /// Hopping windows in panes against tumbling ones, and a million pending timers against none
    Overhead,
    /// Encode and decode a record of 20 fields in Avro, Protobuf and JSON
    Formats,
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

/// Of the keys that expire. The records that make them do so are dated twice this later.
pub const TTL: Duration = Duration::from_secs(86_400);

/// Of both sides of `failover`.
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(10);

/// Of `window`, and how far apart the partners of `stream-join` may be. Both have this grace too.
pub const WINDOW: Duration = Duration::from_secs(60);
pub const REACH: Duration = Duration::from_secs(10);

/// The name of the repartition topic after a re-key.
pub const REPARTITION: &str = "moved";

/// Of `final-latency`, which has no grace.
pub const SHORT_WINDOW: Duration = Duration::from_secs(1);

/// For how long the shadow wants the group empty.
pub const QUIET: Duration = Duration::from_secs(1);

/// The arguments of every side, in this order.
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
    #[arg(long)]
    pub input: String,
    /// A join's second topic.
    #[arg(long, default_value = "")]
    pub other: String,
    /// The records that are metered besides the input's: those of that topic, or of the repartition topic.
    #[arg(long, default_value_t = 0)]
    pub other_records: i64,
    #[arg(long, default_value_t = 1)]
    pub workers: usize,
    /// The number of records before the measurement begins [default: 40%]
    #[arg(long)]
    pub warm: Option<i64>,
    /// The number of keys that a TTL will delete. The side then says `closed` after `done`.
    #[arg(long, default_value_t = 0)]
    pub expiring: i64,
    /// A setting as `key=value`, under Kafka Streams' name for it
    #[arg(long = "set")]
    pub settings: Vec<String>,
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
        let options = [
            format!("--input={}", self.input),
            format!("--expiring={}", self.expiring),
            format!("--other={}", self.other),
            format!("--other-records={}", self.other_records),
            format!("--workers={}", self.workers),
        ];
        let warm = self.warm.map(|warm| format!("--warm={warm}"));
        let ends = self.ends.iter().map(i64::to_string);
        let settings = self.settings.iter().map(|setting| format!("--set={setting}"));
        fixed.into_iter().chain(ends).chain(options).chain(warm).chain(settings).collect()
    }

    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings.iter().filter_map(|setting| setting.split_once('='))
    }

    /// The input records, and the keys that expire.
    pub fn total(&self) -> i64 {
        self.ends.iter().sum::<i64>() + self.other_records + self.expiring
    }
}

/// Prints `warm N` once the measurement is to begin, and `done` at its end.
pub struct Progress {
    seen: AtomicI64,
    warm: i64,
    total: i64,
}

impl Progress {
    pub fn new(job: &Job) -> Self {
        let total = job.total();
        Self { seen: AtomicI64::new(0), warm: job.warm.unwrap_or(total * 2 / 5), total }
    }

    /// Tells whether these were the last records.
    pub fn add(&self, records: i64) -> bool {
        let before = self.seen.fetch_add(records, Ordering::Relaxed);
        let (seen, warm) = (before + records, self.warm);
        if before < warm && seen >= warm {
            println!("warm {seen}");
        }
        if seen == self.total {
            println!("done");
        }
        seen == self.total
    }
}
