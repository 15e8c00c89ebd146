//! `Handle`, through which the rest of a service uses a running instance.

use std::sync::Arc;

use millbeck_core::TaskId;
use millbeck_processor::store::Store;
use tokio::sync::watch;

use crate::group::GroupContext;
use crate::group::metadata::Metadata;
use crate::observe::{State, Stats};
use crate::query::{Query, QueryContext, Queryable};
use crate::state::StateContext;
use crate::state::live_tasks::Role;
use crate::tasks::TaskContext;
use crate::topics::AppContext;

/// Lets the rest of a service query, watch and control a running [`Application`](crate::Application). A
/// handle is cheap to clone, and does not keep the application running.
#[derive(Clone)]
pub struct Handle {
    pub(crate) app: Arc<AppContext>,
    pub(crate) stores: Arc<StateContext>,
    pub(crate) group: Arc<GroupContext>,
    pub(crate) tasks: Arc<TaskContext>,
    pub(crate) queries: Arc<QueryContext>,
    pub(super) state: watch::Sender<State>,
}

impl Handle {
    /// Builds the context of each layer of an instance, on top of the contexts of the layers below.
    pub(super) fn new(stores: StateContext, shadow: bool) -> Self {
        let (app, stores, state) = (stores.app.clone(), Arc::new(stores), watch::Sender::default());
        let group = Arc::new(GroupContext::new(stores.clone(), shadow));
        let tasks = Arc::new(TaskContext::new(group.clone()));
        let queries = Arc::new(QueryContext {
            app: app.clone(),
            stores: stores.clone(),
            group: group.clone(),
            state: state.subscribe(),
            commit_wanted: tasks.commit_wanted.clone(),
        });
        Self { app, stores, group, tasks, queries, state }
    }

    /// Returns a query that reads the partitions of `store` that are on this instance.
    pub fn store<S: Queryable>(&self, store: &Store<S>) -> Query<S::Kind> {
        Query::new(&self.queries, store)
    }

    /// What this instance is doing.
    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    /// Whether a task has been waiting for 5 s or more for a serde or for a sink's database. That happens while
    /// the schema registry or the database is down, or refuses the credentials. The cause is logged.
    pub fn is_stalled(&self) -> bool {
        self.stalled_on().is_some()
    }

    /// What a stalled task is waiting for.
    pub(crate) fn stalled_on(&self) -> Option<&'static str> {
        let serde = (Arc::strong_count(&self.tasks.stalled) > 1).then_some("a serde");
        serde.or_else(|| self.tasks.database_waits.is_any_stalled().then_some("a database"))
    }

    /// Lists every instance of the application, with its active and standby tasks.
    pub fn metadata(&self) -> Metadata {
        Metadata::of(&self.group)
    }

    /// The tasks that this instance has restored and is running now.
    pub fn tasks(&self) -> Vec<TaskId> {
        self.stores.live_tasks.live(Role::Active)
    }

    /// The counters of what this instance has done since it started.
    pub fn stats(&self) -> Stats {
        self.app.counters.update(|stats| *stats)
    }

    /// Stops this instance's tasks from taking records and from punctuating. The instance keeps its tasks
    /// and commits what they have done. Restores, standbys and queries go on.
    pub fn pause(&self) {
        self.tasks.pauses.send_modify(|pauses| pauses.by_user = true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.tasks.pauses.send_modify(|pauses| pauses.by_user = false);
    }

    /// Whether this instance is paused.
    pub fn is_paused(&self) -> bool {
        self.tasks.pauses.borrow().by_user
    }

    /// Tells the application to close, and returns without waiting. `Application::run_until` returns once
    /// it has closed.
    pub fn shut_down(&self) {
        self.app.shutdown.begin();
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle")
            .field("id", &self.app.config.application_id())
            .finish_non_exhaustive()
    }
}
