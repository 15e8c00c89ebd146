//! The options of a restore.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Gives the key of the records whose task has the row with this key.
pub(super) type RecordKey = Arc<dyn Fn(&[u8]) -> anyhow::Result<Vec<u8>> + Send + Sync>;
/// Gives a new task's number for a memo, from the numbers of the tasks whose keys it takes.
pub(super) type MergeMemo = Arc<dyn Fn(&[i64]) -> anyhow::Result<i64> + Send + Sync>;

/// How to restore a savepoint. By default, every topic keeps its partition count.
#[derive(Clone, Default)]
#[must_use]
pub struct Restore {
    pub(super) partitions: Option<u32>,
    pub(super) resized: BTreeSet<String>,
    /// By store. `None` if its keys are the records' keys.
    pub(super) record_keys: BTreeMap<String, Option<RecordKey>>,
    pub(super) memos: BTreeMap<String, MergeMemo>,
}

millbeck_core::debug_by_name!(Restore);

impl Restore {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Spreads over `count` partitions the state that is fed by inputs which now have so many. Repartition topics follow
    /// their writers, as they do at a first start.
    pub fn partitions(self, count: u32) -> Self {
        Self { partitions: Some(count), ..self }
    }

    /// Gives the count of [`partitions`](Self::partitions) also to this repartition, whose count the topology fixes.
    /// The topology must then have the new count too.
    pub fn resize(mut self, repartition: &str) -> Self {
        self.resized.insert(repartition.into());
        self
    }

    /// Declares that a store of the Processor API is only ever used with the key of the record at hand. The DSL
    /// declares that for its own stores.
    pub fn keyed_by_record(mut self, store: &str) -> Self {
        self.record_keys.insert(store.into(), None);
        self
    }

    /// Tells where the rows of a store belong whose keys are not the records' keys. `record_key` gets a row's encoded
    /// key, without any window, and gives the encoded key of the records that use the row. An error or a panic
    /// refuses the restore.
    pub fn record_key(
        mut self,
        store: &str,
        record_key: impl Fn(&[u8]) -> anyhow::Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        self.record_keys.insert(store.into(), Some(Arc::new(record_key)));
        self
    }

    /// Tells what becomes of a processor's memo (`Context::memo`). For each new task, `merge` gets the numbers of the
    /// old tasks that it takes keys from, if any has one, and gives its own.
    pub fn memo(
        mut self,
        name: &str,
        merge: impl Fn(&[i64]) -> anyhow::Result<i64> + Send + Sync + 'static,
    ) -> Self {
        self.memos.insert(name.into(), Arc::new(merge));
        self
    }
}
