//! Runs the tasks that are assigned to this instance.
//!
//! The `TaskManager` works in *rounds*. A round has fresh Kafka clients, one *committer*, which owns the
//! producer, and for each task either a standby or an *actor*: the tokio task that feeds it records. A
//! fault ends the round, and the next one takes each task over from its last commit. That is the only way
//! in which a commit is retried.
//!
//! - `manager` runs one round after another, and starts and stops tasks to match the assignment.
//! - `round` holds one round's clients and the tokio tasks that it has spawned.
//! - `takeover` finds a task's start offsets and restores its stores.
//! - `moved_stores` finds an operator's committed numbers after a new topology has moved its store.
//! - `rescaled` checks the input's keys after a savepoint has placed state by its keys.
//! - `actor` runs an active task.
//! - `database` runs the task of a database sink, in place of an actor.
//! - `pauses` says which tasks may take no input.
//! - `standby` keeps the stores of a standby task up to date.
//! - `event_time` tells tasks how far in event time the writers of their inputs have got.

mod actor;
pub(crate) mod database;
pub(crate) mod event_time;
pub(crate) mod manager;
pub(crate) mod moved_stores;
mod pauses;
pub(crate) mod rescaled;
mod round;
mod standby;
mod takeover;

use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, watch};

use self::event_time::Outages;
use self::moved_stores::MovedStores;
use self::pauses::Pauses;
use crate::group::GroupContext;
use crate::state::StateContext;
use crate::topics::AppContext;

/// What an instance's tasks share with each other and with its handle, through all rounds.
pub(crate) struct TaskContext {
    pub app: Arc<AppContext>,
    pub stores: Arc<StateContext>,
    pub group: Arc<GroupContext>,
    pub pauses: watch::Sender<Pauses>,
    /// Asks the committer for a commit, from outside the tasks.
    pub commit_wanted: Arc<Notify>,
    /// A counter, read with `Arc::strong_count`. A task holds a clone while it has deferred work (a
    /// callback or an unfinished punctuator) that is not committed. Offsets do not show such work, and
    /// `drain` must wait for it.
    pub unfinished: Arc<()>,
    /// A counter like `unfinished`. A task holds a clone while its input is stalled, waiting for a serde.
    pub stalled: Arc<()>,
    pub database_waits: database::Waits,
    outages: Mutex<Outages>,
    moved_stores: MovedStores,
}

impl TaskContext {
    pub fn new(group: Arc<GroupContext>) -> Self {
        let (pauses, commit_wanted, unfinished, stalled, outages) = Default::default();
        Self {
            app: group.app.clone(),
            stores: group.stores.clone(),
            group,
            pauses,
            commit_wanted,
            unfinished,
            stalled,
            database_waits: Default::default(),
            outages,
            moved_stores: MovedStores::default(),
        }
    }
}
