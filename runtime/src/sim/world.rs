//! What all processes of a simulation share: the cluster, the clock, the seeded random numbers (the
//! *dice*), and the list of violations, which are broken guarantees that a run has shown.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millbeck_core::{Timestamp, TopicPartition};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::runtime::{Builder, Handle, Runtime};

use super::broker::Brokers;
use super::lock;
use crate::MemoryCluster;

/// The step in which simulated time passes.
pub const TICK: Duration = Duration::from_millis(10);

/// The wall clock at the start of every simulation.
pub const START: Timestamp = Timestamp::from_millis(1_700_000_000_000);

const ELECTIONS_A_SECOND: f64 = 2.0;

/// A simulated cluster.
pub struct World {
    pub(super) shared: Arc<Shared>,
    runtime: Runtime,
}

pub(super) struct Shared {
    pub cluster: MemoryCluster,
    pub brokers: Mutex<Brokers>,
    /// The cluster's runtime. Requests run on it, and so outlive their senders.
    pub broker: Handle,
    pub elapsed: Mutex<Duration>,
    dice: Mutex<SmallRng>,
    /// For each input, the process that last committed it and those that have begun to read it since. A
    /// commit by any other process is a violation.
    readers: Mutex<BTreeMap<TopicPartition, BTreeSet<u64>>>,
    /// The highest offset of each input that was ever committed.
    furthest: Mutex<BTreeMap<TopicPartition, i64>>,
    violations: Mutex<Vec<String>>,
}

pub(super) fn paused_runtime(seed: u64) -> std::io::Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    // `.cargo/config.toml` sets this. Without it a simulation runs, but cannot be replayed.
    #[cfg(tokio_unstable)]
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_be_bytes()));
    let _ = seed;
    builder.enable_time().start_paused(true).build()
}

pub(super) fn run_for_a_tick(runtime: &Runtime) {
    runtime.block_on(async { tokio::time::sleep(TICK).await });
}

impl World {
    /// Creates a cluster with no topics. `seed` decides every random choice.
    pub fn new(seed: u64) -> std::io::Result<Self> {
        let runtime = paused_runtime(seed)?;
        let (elapsed, readers, furthest, violations) = Default::default();
        let mut dice = SmallRng::seed_from_u64(!seed);
        let shared = Shared {
            brokers: Mutex::new(Brokers::new(&mut dice)),
            cluster: MemoryCluster::with_id(seed),
            broker: runtime.handle().clone(),
            dice: Mutex::new(dice),
            elapsed,
            readers,
            furthest,
            violations,
        };
        Ok(Self { shared: Arc::new(shared), runtime })
    }

    /// Direct access to the cluster, with no delay and no loss.
    pub fn cluster(&self) -> &MemoryCluster {
        &self.shared.cluster
    }

    /// Moves the clock on, and lets the cluster work.
    pub fn tick(&mut self) {
        *lock(&self.shared.elapsed) += TICK;
        if self.shared.chance(ELECTIONS_A_SECOND * TICK.as_secs_f64()) {
            Brokers::hold_election(&self.shared);
        }
        run_for_a_tick(&self.runtime);
    }

    /// The simulated time so far.
    pub fn elapsed(&self) -> Duration {
        *lock(&self.shared.elapsed)
    }

    /// Whether the application has committed these topics to their ends, and no transaction is open.
    /// Where writes are not `fenced`, a late commit may have set an offset back since.
    pub fn is_drained(&self, application_id: &str, topics: &[&str], fenced: bool) -> bool {
        let earlier = if fenced { BTreeMap::new() } else { lock(&self.shared.furthest).clone() };
        self.shared.cluster.is_drained(application_id, topics, &earlier)
    }

    /// Describes each violation so far: a task with two committing owners, or a store that differed from
    /// its log.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.shared.violations).clone()
    }

    /// A number that identifies the run. Every request and every slice of work draws a random number, so
    /// only a run that went the same way gives the same result.
    pub fn fingerprint(self) -> u64 {
        self.shared.roll(0..u64::MAX)
    }
}

impl Shared {
    pub fn roll(&self, range: Range<u64>) -> u64 {
        lock(&self.dice).random_range(range)
    }

    pub fn chance(&self, probability: f64) -> bool {
        lock(&self.dice).random_bool(probability)
    }

    pub fn up_to(&self, longest: Duration) -> Duration {
        Duration::from_millis(self.roll(0..longest.as_millis() as u64 + 1))
    }

    pub fn note_violation(&self, what: String) {
        lock(&self.violations).push(format!("at {:?}, {what}", lock(&self.elapsed)));
    }

    pub fn note_reader(&self, process: u64, input: &TopicPartition) {
        lock(&self.readers).entry(input.clone()).or_default().insert(process);
    }

    pub fn note_commit(&self, process: u64, inputs: &[(TopicPartition, i64)]) {
        for (input, offset) in inputs {
            let mut furthest = lock(&self.furthest);
            let highest = furthest.entry(input.clone()).or_default();
            *highest = *offset.max(highest);
            let readers = lock(&self.readers).insert(input.clone(), [process].into());
            if readers.is_none_or(|readers| !readers.contains(&process)) {
                self.note_violation(format!("{input:?} had two committing owners"));
            }
        }
    }
}
