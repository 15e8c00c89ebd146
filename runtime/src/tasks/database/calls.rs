//! The calls that a database sink's task makes of the user's database: their time limit, what their errors
//! mean, and how a long wait reaches the health check.

use std::time::Duration;

use anyhow::anyhow;
use dashmap::DashMap;
use millbeck_core::{Error, TaskId};
use millbeck_processor::database::Refused;
use tokio::time::{Instant, timeout};

use super::SinkTask;

/// A task that has waited this long for its database makes the instance unready.
const STALL_PATIENCE: Duration = Duration::from_secs(5);

/// For each task that is waiting for its database, when that wait began.
#[derive(Default)]
pub(crate) struct Waits(DashMap<TaskId, Instant>);

impl Waits {
    pub fn is_any_stalled(&self) -> bool {
        self.0.iter().any(|since| since.elapsed() >= STALL_PATIENCE)
    }
}

/// Why a task has given up a connection.
pub(super) enum Interruption {
    /// The database has failed in a way that may pass.
    Outage(anyhow::Error),
    /// The database has not answered within the sink's timeout.
    Timeout(anyhow::Error),
    /// The database will give the same answer however often it is asked.
    Refusal(anyhow::Error),
    /// The task has failed for another reason, such as an error from Kafka.
    Failure(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}

/// Makes one task's calls. A wait begins with a call, and goes on through failures until `end_wait`.
pub(super) struct Caller<'a>(pub &'a SinkTask<'a>);

impl Caller<'_> {
    pub async fn call<T>(
        &self,
        call: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, Interruption> {
        let SinkTask { resources, id, plan, .. } = self.0;
        resources.context.database_waits.0.entry(*id).or_insert_with(Instant::now);
        match timeout(plan.timeout, call).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(cause)) if Refused::is_behind(&cause) => Err(Interruption::Refusal(cause)),
            Ok(Err(cause)) => Err(Interruption::Outage(cause)),
            Err(_) => Err(Interruption::Timeout(anyhow!("no answer within {:?}", plan.timeout))),
        }
    }

    pub fn end_wait(&self) {
        self.0.resources.context.database_waits.0.remove(&self.0.id);
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.end_wait();
    }
}
