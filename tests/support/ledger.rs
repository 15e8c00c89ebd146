//! A `Database` in memory, which a test can take down, roll back, and make fail in the middle of a write.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{bail, ensure};
use millbeck::Result;
use millbeck::database::{Database, Refused, SinkBatch, SinkPartition};

/// What a backup would hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tables {
    pub rows: Vec<(String, i64)>,
    pub positions: BTreeMap<u32, String>,
}

/// What happens to one write that has records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Fails,
    /// The write commits, and then fails.
    LosesItsAnswer,
    /// The write never answers. It reaches the tables only after the next takeover.
    ArrivesLate,
    Panics,
}

#[derive(Default)]
pub struct State {
    pub tables: Tables,
    pub is_down: bool,
    pub mishaps: VecDeque<Mishap>,
    pub refused_value: Option<i64>,
    /// Makes this a faulty database, which takes a batch whatever position it expects.
    pub ignores_expected: bool,
    /// Runs when a position is next read.
    pub on_position: Option<Box<dyn FnOnce() + Send>>,
    /// For each write that has committed, the number of its connection and how many records it had.
    pub writes: Vec<(u32, usize)>,
    connections: u32,
    late: Option<SinkBatch<String, i64>>,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<State>>);

impl Ledger {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Each key's values, in the order in which they were written.
    pub fn by_key(&self) -> BTreeMap<String, Vec<i64>> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in &self.state().tables.rows {
            values.entry(key.clone()).or_default().push(*value);
        }
        values
    }
}

impl State {
    fn commit(&mut self, connection: u32, batch: SinkBatch<String, i64>) -> Result<()> {
        ensure!(!self.is_down, "it is down");
        let stored = self.tables.positions.get(&batch.partition.partition);
        ensure!(
            self.ignores_expected || stored == batch.expected.as_ref(),
            "the position has changed"
        );
        if batch.records.iter().any(|record| Some(record.value) == self.refused_value) {
            bail!(Refused::new("that value is not allowed"));
        }
        self.writes.push((connection, batch.records.len()));
        self.tables.rows.extend(batch.records.into_iter().map(|it| (it.key, it.value)));
        self.tables.positions.insert(batch.partition.partition, batch.position);
        if let Some(late) =
            self.late.take_if(|it| batch.takes_over && it.partition == batch.partition)
        {
            let _ = self.commit(connection, late);
        }
        Ok(())
    }
}

impl Database for Ledger {
    type Key = String;
    type Value = i64;
    type Connection = u32;

    async fn connect(&self) -> Result<u32> {
        let mut state = self.state();
        ensure!(!state.is_down, "it is down");
        state.connections += 1;
        Ok(state.connections)
    }

    async fn position(&self, _: &mut u32, partition: &SinkPartition) -> Result<Option<String>> {
        let mut state = self.state();
        ensure!(!state.is_down, "it is down");
        if let Some(act) = state.on_position.take() {
            act();
        }
        Ok(state.tables.positions.get(&partition.partition).cloned())
    }

    async fn write(&self, connection: &mut u32, batch: SinkBatch<String, i64>) -> Result<()> {
        let mishap = if batch.records.is_empty() { None } else { self.state().mishaps.pop_front() };
        match mishap {
            None => self.state().commit(*connection, batch),
            Some(Mishap::Fails) => bail!("the connection broke"),
            Some(Mishap::LosesItsAnswer) => {
                self.state().commit(*connection, batch)?;
                bail!("the connection broke")
            }
            Some(Mishap::ArrivesLate) => {
                self.state().late = Some(batch);
                std::future::pending().await
            }
            Some(Mishap::Panics) => panic!("a bug in the sink"),
        }
    }
}
