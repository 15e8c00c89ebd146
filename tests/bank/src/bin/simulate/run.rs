//! One seed: its settings, its faults, the calm after them, and the checks.

use std::time::Duration;

use anyhow::{Result, ensure};
use millbeck::serdes::{Bytes, Utf8};
use millbeck::{Config, ConfigBuilder, Guarantee, Record, State, Timestamp, Topic, Topology};
use millbeck_bank::audit::{Audit, Entry, Findings, Ledger};
use millbeck_bank::{ID, Shape, topology};
use millbeck_runtime::harness::{TICK, World};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::faults::{Fault, Machine};

const STORM: Duration = Duration::from_secs(10);
const TRANSFERS: u64 = 150;
/// Once the faults are over.
const PATIENCE: Duration = Duration::from_secs(60);
const INPUTS: [&str; 3] = ["accounts", "transfers", "bank-legs-repartition"];

#[derive(Debug, PartialEq, Eq)]
pub struct Summary {
    pub faults: u64,
    /// Those of the processes that were there at the end.
    pub rollbacks: u64,
    fingerprint: u64,
}

struct Run {
    machines: Vec<Machine>,
    world: World,
    topology: Topology,
}

impl Run {
    fn tick(&mut self) -> Result<()> {
        self.world.tick();
        self.machines.iter_mut().enumerate().try_for_each(|(number, machine)| {
            let _span =
                tracing::info_span!("", at = ?self.world.elapsed(), machine = number).entered();
            machine.tick(&self.world, &self.topology)
        })
    }

    fn produce(&self, topic: &str, (key, value, time): Entry) -> Result<()> {
        let record = Record::new(key, value, Timestamp::from_millis(time));
        Ok(self.world.cluster().produce(&Topic::new(topic, Utf8, Utf8), record)?)
    }

    fn is_settled(&self, fenced: bool) -> bool {
        let runs = |machine: &Machine| {
            let handle = machine.process.as_ref().and_then(|it| it.handle());
            !machine.is_troubled() && handle.is_some_and(|it| it.state() == State::Running)
        };
        self.machines.iter().all(runs) && self.world.is_drained(ID, &INPUTS, fenced)
    }

    fn compare_stores(&self, drained: bool) {
        self.machines.iter().flat_map(|it| &it.process).for_each(|it| it.compare_stores(drained));
    }

    fn audit(&self, ledger: Ledger) -> Result<Findings> {
        let mut audit = Audit::of(ledger);
        let read = |topic| self.world.cluster().records(&Topic::new(topic, Bytes, Bytes));
        read("postings")?.iter().for_each(|it| audit.posting(&it.key, &it.value));
        read("turnover")?.iter().for_each(|it| audit.turnover(&it.key, &it.value));
        Ok(audit.finish())
    }
}

fn settings(dice: &mut StdRng, exactly_once: bool) -> ConfigBuilder {
    let choices: [(&str, &[u64]); 13] = [
        ("session.timeout.ms", &[1000]),
        ("heartbeat.interval.ms", &[100, 300]),
        ("transaction.timeout.ms", &[1000, 3000, 10_000]),
        ("commit.interval.ms", &[10, 100, 400]),
        ("checkpoint.interval.ms", &[200, 60_000]),
        ("checkpoint.max.replay.records", &[8, 40, 1_000_000]),
        ("statestore.cache.max.bytes", &[0, 1]),
        ("num.standby.replicas", &[0, 1, 2]),
        ("acceptable.recovery.lag", &[0, 10, 10_000]),
        ("state.cleanup.delay.ms", &[0, 600_000]),
        ("repartition.purge.interval.ms", &[500, 30_000]),
        ("topics.check.interval.ms", &[1000, 10_000]),
        ("close.timeout.ms", &[2000, 30_000]),
    ];
    let guarantee = if exactly_once { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
    choices.into_iter().fold(Config::builder(ID).guarantee(guarantee), |config, (key, values)| {
        config.set(key, values[dice.random_range(0..values.len())])
    })
}

pub fn run(seed: u64) -> Result<Summary> {
    let (mut dice, directory) = (StdRng::seed_from_u64(seed), tempfile::tempdir()?);
    let ledger =
        Ledger { seed, accounts: 12, transfers: TRANSFERS, start_ms: 1_600_000_000_000, rate: 1 };
    let shape = Shape {
        grace: Duration::from_secs(TRANSFERS),
        in_memory: dice.random_bool(0.25),
        optimized: dice.random_bool(0.5),
        slow_call: Duration::from_millis(if dice.random_bool(0.3) { 400 } else { 15 }),
    };
    // A few kinds at a time go deeper than all at once, which would leave little running.
    let (exactly_once, kinds) = (dice.random_bool(0.75), dice.random_range(1..=6));
    let kinds = Vec::from_iter(Fault::ALL.choose_multiple(&mut dice, kinds).copied());
    // With no transaction, nothing fences a zombie's writes to a changelog, or a late commit.
    let fenced = exactly_once || !kinds.iter().any(|fault| fault.makes_zombies());
    let (config, is_static) = (settings(&mut dice, exactly_once), dice.random_bool(0.3));
    tracing::info!("{shape:?}, exactly once: {exactly_once}, static: {is_static}, {kinds:?}");
    let machines = (0..dice.random_range(1..=3)).map(|number: u8| {
        let (config, name) = (config.clone(), format!("machine-{number}"));
        Machine::new(
            if is_static { config.instance_id(&name) } else { config },
            directory.path().join(name),
        )
    });
    let mut run =
        Run { machines: machines.collect(), world: World::new(seed)?, topology: topology(shape)? };
    let partitions = dice.random_range(1..=3);
    for topic in ["accounts", "transfers", "postings", "turnover"] {
        run.world.cluster().create_topic(topic, partitions)?;
    }
    ledger.account_rows().try_for_each(|row| run.produce("accounts", row))?;

    let (mut sent, mut faults, faults_a_second) = (0, 0, dice.random_range(0.5..3.0));
    while run.world.elapsed() < STORM {
        run.tick()?;
        while sent < TRANSFERS && STORM * sent as u32 <= run.world.elapsed() * TRANSFERS as u32 {
            run.produce("transfers", ledger.transfer(sent))?;
            sent += 1;
        }
        if dice.random_bool(faults_a_second * TICK.as_secs_f64()) {
            let (machine, kind) =
                (dice.random_range(0..run.machines.len()), dice.random_range(0..kinds.len()));
            let _span = tracing::info_span!("", at = ?run.world.elapsed(), machine).entered();
            faults +=
                u64::from(run.machines[machine].strike(kinds[kind], &run.world, &mut dice)?);
        }
        if fenced && dice.random_bool(0.004) {
            run.compare_stores(false);
        }
    }
    while !run.is_settled(fenced) {
        ensure!(
            run.world.elapsed() < STORM + PATIENCE,
            "the input was not processed after the faults"
        );
        run.tick()?;
    }
    if fenced {
        // The last commit's answer may be on its way.
        (0..10).try_for_each(|_| run.tick())?;
        run.compare_stores(run.is_settled(fenced));
        run.tick()?;
    }

    let mut violations = run.world.violations();
    violations.retain(|_| fenced);
    let found = run.audit(ledger)?.against(exactly_once);
    ensure!(
        found == Findings::default() && violations.is_empty(),
        "{found:?} {:?}",
        violations.first()
    );
    let handles = run.machines.iter().filter_map(|it| it.process.as_ref()?.handle());
    let rollbacks = handles.map(|it| it.stats().rollbacks).sum();
    Ok(Summary { faults, rollbacks, fingerprint: run.world.fingerprint() })
}
