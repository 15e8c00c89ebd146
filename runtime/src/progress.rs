//! Telling the listener and the log how far a restore has got.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{TaskId, catch_panic};
use serde::Serialize;
use tokio::time::Instant;

use crate::instance::Instance;

const LISTENER_INTERVAL: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) type RestoreListener = Arc<dyn Fn(&RestoreProgress) + Send + Sync>;

/// How far one store, or one task's part of it, has been restored.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RestoreProgress {
    /// The store's name.
    pub store: String,
    /// The task, unless the store is global.
    pub task: Option<TaskId>,
    /// The offsets that have been read. The restore is over when this is `total`.
    pub done: u64,
    /// The offsets to read. Compaction and transactions leave some of them without a record.
    pub total: u64,
    /// The records that have been replayed.
    pub records: u64,
    /// The mean rate of those.
    pub records_per_second: f64,
}

/// Those that are under way, by task and store.
pub(crate) type Restores = BTreeMap<(Option<TaskId>, String), RestoreProgress>;

pub(crate) struct Reporter<'a> {
    instance: &'a Instance,
    progress: RestoreProgress,
    began: Instant,
    told: Instant,
    logged: Instant,
}

impl<'a> Reporter<'a> {
    pub fn begin(instance: &'a Instance, store: &str, task: Option<TaskId>, total: u64) -> Self {
        let (store, now) = (store.to_owned(), Instant::now());
        let progress =
            RestoreProgress { store, task, done: 0, total, records: 0, records_per_second: 0.0 };
        let mut reporter = Self { instance, progress, began: now, told: now, logged: now };
        reporter.report(true);
        reporter
    }

    pub fn advance(&mut self, offsets: u64, records: u64) {
        self.progress.done += offsets;
        self.progress.records += records;
        let over = offsets > 0 && self.progress.done == self.progress.total;
        if over || self.told.elapsed() >= LISTENER_INTERVAL {
            let seconds = self.began.elapsed().as_secs_f64().max(1e-6);
            self.progress.records_per_second = self.progress.records as f64 / seconds;
            self.report(over || self.logged.elapsed() >= LOG_INTERVAL);
        }
    }

    fn key(&self) -> (Option<TaskId>, String) {
        (self.progress.task, self.progress.store.clone())
    }

    fn report(&mut self, log: bool) {
        self.told = Instant::now();
        let RestoreProgress { store, done, total, records, records_per_second, .. } =
            &self.progress;
        if log {
            self.logged = self.told;
            let (state, per_second) =
                (if done == total { "restored" } else { "restoring" }, *records_per_second as u64);
            tracing::info!(store, done, total, per_second, replayed = records, "{state}");
        }
        self.instance
            .restores
            .send_modify(|all| drop(all.insert(self.key(), self.progress.clone())));
        let Some(listener) = &self.instance.config.restore_listener else { return };
        let tell = || {
            listener(&self.progress);
            Ok(())
        };
        if let Err(cause) = catch_panic(tell) {
            tracing::warn!("the restore listener failed: {cause:#}");
        }
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        self.instance.restores.send_modify(|all| drop(all.remove(&self.key())));
    }
}
