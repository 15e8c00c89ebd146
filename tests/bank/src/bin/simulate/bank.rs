//! One seed of the bank: its faults, the calm after them, and the checks.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use millbeck::serdes::{Bytes, Utf8};
use millbeck::{Record, Timestamp, Topic};
use millbeck_bank::audit::{Audit, Entry, Findings, Ledger};
use millbeck_bank::{ID, Shape, topology};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::faults::Fault;
use crate::losses::Losses;
use crate::run::{Run, Summary, settings};

const STORM: Duration = Duration::from_secs(10);
const TRANSFERS: u64 = 150;
/// Once the faults are over.
const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough for a request to time out, and for a rebalance after it.
const LONGEST_LAG: Duration = Duration::from_secs(15);
const INPUTS: [&str; 3] = ["accounts", "transfers", "bank-legs-repartition"];

impl Run {
    fn produce(&self, topic: &str, (key, value, time): Entry) -> Result<()> {
        let record = Record::new(key, value, Timestamp::from_millis(time));
        Ok(self.world.cluster().produce(&Topic::new(topic, Utf8, Utf8), record)?)
    }

    fn is_settled(&self, fenced: bool) -> bool {
        self.is_calm() && self.world.is_drained(ID, &INPUTS, fenced)
    }

    fn compare_stores(&self, lagging: Option<&Arc<AtomicUsize>>) {
        self.machines.iter().flat_map(|it| &it.process).for_each(|it| it.compare_stores(lagging));
    }

    /// Waits until every active store reflects its whole log. An instance that has lost the answer to its last
    /// commit lags until that request times out, and so does one that has yet to learn of its eviction.
    fn await_whole_stores(&mut self) -> Result<()> {
        let deadline = self.world.elapsed() + LONGEST_LAG;
        loop {
            let (lagging, was_settled) = (Arc::default(), self.is_settled(true));
            self.compare_stores(Some(&lagging));
            (0..10).try_for_each(|_| self.tick())?;
            if was_settled && lagging.load(Ordering::Relaxed) == 0 {
                return Ok(());
            }
            ensure!(self.world.elapsed() < deadline, "an active store stayed behind its log");
        }
    }

    fn audit(&self, ledger: Ledger) -> Result<Findings> {
        let mut audit = Audit::of(ledger);
        let read = |topic| self.world.cluster().records(&Topic::new(topic, Bytes, Bytes));
        read("postings")?.iter().for_each(|it| audit.posting(&it.key, &it.value));
        read("turnover")?.iter().for_each(|it| audit.turnover(&it.key, &it.value));
        Ok(audit.finish())
    }
}

pub fn run(seed: u64) -> Result<Summary> {
    run_with(seed, false)
}

pub fn run_with_losses(seed: u64) -> Result<Summary> {
    run_with(seed, true)
}

fn run_with(seed: u64, has_losses: bool) -> Result<Summary> {
    let mut dice = StdRng::seed_from_u64(seed);
    let ledger =
        Ledger { seed, accounts: 12, transfers: TRANSFERS, start_ms: 1_600_000_000_000, rate: 1 };
    let shape = Shape {
        grace: Duration::ZERO,
        in_memory: dice.random_bool(0.25),
        optimized: dice.random_bool(0.5),
        slow_call: Duration::from_millis(if dice.random_bool(0.3) { 400 } else { 15 }),
    };
    // A few kinds at a time go deeper than all at once, which would leave little running.
    let (exactly_once, kinds) = (dice.random_bool(0.75) || has_losses, dice.random_range(1..=6));
    let kinds = Vec::from_iter(Fault::ALL.choose_multiple(&mut dice, kinds).copied());
    // With no transaction, nothing fences a zombie's writes to a changelog, or a late commit.
    let fenced = exactly_once || !kinds.iter().any(|fault| fault.makes_zombies());
    tracing::info!("{shape:?}, exactly once: {exactly_once}, {kinds:?}");
    let config = settings(&mut dice, ID, exactly_once);
    let mut run = Run::new(seed, topology(shape)?, config, &mut dice)?;
    let partitions = dice.random_range(1..=3);
    for topic in ["accounts", "transfers", "postings", "turnover"] {
        run.world.cluster().create_topic(topic, partitions)?;
    }
    ledger.account_rows().try_for_each(|row| run.produce("accounts", row))?;

    let (mut sent, faults_a_second) = (0, dice.random_range(0.5..3.0));
    let mut losses = Losses::new(partitions);
    while run.world.elapsed() < STORM {
        run.tick()?;
        while sent < TRANSFERS && STORM * sent as u32 <= run.world.elapsed() * TRANSFERS as u32 {
            run.produce("transfers", ledger.transfer(sent))?;
            sent += 1;
        }
        run.strike_at_random(&kinds, faults_a_second, &mut dice)?;
        if has_losses {
            losses.undo_if_due(&run)?;
            losses.strike_at_random(&mut run, &mut dice)?;
        } else if fenced && dice.random_bool(0.004) {
            run.compare_stores(None);
        }
    }
    while !(losses.is_over() && run.is_settled(fenced)) {
        losses.undo_if_due(&run)?;
        ensure!(
            run.world.elapsed() < STORM + PATIENCE,
            "the input was not processed after the faults"
        );
        run.tick()?;
    }
    if fenced {
        run.await_whole_stores()?;
    }

    let mut violations = run.world.violations();
    violations.retain(|_| fenced);
    let found = run.audit(ledger)?.against(exactly_once);
    ensure!(
        found == Findings::default() && violations.is_empty(),
        "{found:?} {:?}",
        violations.first()
    );
    Ok(run.finish())
}
