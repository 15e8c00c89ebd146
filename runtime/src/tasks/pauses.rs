//! Which of an instance's tasks may take no input at present.

use std::collections::BTreeSet;

use millbeck_core::TaskId;

#[derive(Default)]
pub(crate) struct Pauses {
    /// Set by `Handle::pause`, for every task.
    pub by_user: bool,
    /// The sub-topologies upstream of a database sink for which too many results are waiting.
    pub by_backlog: BTreeSet<usize>,
}

impl Pauses {
    pub fn covers(&self, task: TaskId) -> bool {
        self.by_user || self.by_backlog.contains(&(task.sub_topology as usize))
    }
}
