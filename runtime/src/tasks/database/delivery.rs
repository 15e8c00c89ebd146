//! The loop that writes a database sink's partition to the database.
//!
//! Every trouble has the same cure: drop the connection, open another, *claim* the partition, and read on from
//! the position that the database has. So it does not matter whether a write whose answer was lost has
//! happened, or whether the database has gone back meanwhile.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use millbeck_core::serdes::Pending;
use millbeck_core::{Backoff, Causes, Error, ErrorKind, LogPosition};
use millbeck_processor::database::{Connection, PositionChange, SinkPartition, StoredPosition};
use tokio::time::{Instant, sleep};

use super::SinkTask;
use super::calls::{Caller, Interruption};
use super::claim::claim;
use super::records::{Filled, Records};
use crate::cluster::Result;

/// How often a task with nothing to write reads its position, to notice an outage or a database that has gone
/// back.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
/// How long a record waits for its serde before the task counts as stalled.
const SERDE_PATIENCE: Duration = Duration::from_secs(5);

type Step<T = ()> = std::result::Result<T, Interruption>;

/// A batch whose write has not succeeded.
#[derive(Clone, Copy)]
struct Attempt {
    records: usize,
    first_offset: Option<i64>,
    end: i64,
}

pub(super) struct Delivery<'a> {
    task: &'a SinkTask<'a>,
    caller: Caller<'a>,
    partition: SinkPartition,
    backoff: Backoff,
    /// The write in flight, or the one that ended the last connection.
    attempt: Option<Attempt>,
    /// A batch that was refused or took too long. Until the position has passed it, batches have half its
    /// records. That narrows a refusal down to one record, and lets a slow database make progress.
    suspect: Option<Attempt>,
}

impl<'a> Delivery<'a> {
    pub fn new(task: &'a SinkTask<'a>) -> Self {
        let application_id = task.resources.context.app.config.application_id();
        let partition = task.plan.partition(application_id, task.input.partition);
        let (caller, backoff) = (Caller(task), FIRST_PAUSE);
        Self { task, caller, partition, backoff, attempt: None, suspect: None }
    }

    /// Writes batches until the task is to stop, or fails for good.
    pub async fn run(mut self) -> Result<()> {
        loop {
            let Err(interruption) = self.use_one_connection().await else { return Ok(()) };
            let divisible = self.attempt.filter(|it| it.records > 1);
            let cause = match interruption {
                Interruption::Failure(error) => return Err(error),
                Interruption::Refusal(cause) if divisible.is_none() => {
                    return Err(self.refusal(cause));
                }
                Interruption::Refusal(_) => {
                    self.suspect = divisible;
                    continue;
                }
                Interruption::Timeout(cause) => {
                    self.suspect = divisible.or(self.suspect);
                    cause
                }
                Interruption::Outage(cause) => cause,
            };
            let name = &self.task.plan.name;
            tracing::warn!("the sink {name:?} is waiting for its database: {}", Causes(&cause));
            tokio::select! {
                biased;
                () = self.task.stop_requested() => return Ok(()),
                () = sleep(self.backoff.next_pause()) => {}
            }
        }
    }

    fn refusal(&self, cause: anyhow::Error) -> Error {
        let SinkTask { plan, input, .. } = self.task;
        let error = match self.attempt.and_then(|it| it.first_offset) {
            Some(offset) => Error::new(
                ErrorKind::Produce,
                format!("the sink {:?} cannot write a result", plan.name),
            )
            .at_offset(offset),
            None => Error::new(
                ErrorKind::Config,
                format!("the sink {:?} cannot use its database", plan.name),
            ),
        };
        error
            .on_partition(input)
            .caused_by(cause)
            .advise("Nothing is lost. Change the database or the sink's code, and start again")
    }

    /// Connects, claims the partition, and writes. Returns `Ok` when the task is to stop.
    async fn use_one_connection(&mut self) -> Step {
        let (task, has_write_failed) = (self.task, self.attempt.take().is_some());
        let mut connection = self.caller.call(task.plan.connector.connect()).await?;
        let mut position = claim(&self.caller, &mut *connection, &self.partition).await?;
        self.note_progress(position.next, 0);
        // A database that takes claims but no records, as when its disk is full, has not recovered.
        if !has_write_failed {
            self.caller.end_wait();
        }
        let mut records = Records::read(task, position.next);
        let mut pauses = task.resources.context.pauses.subscribe();
        let mut check_at = Instant::now() + CHECK_INTERVAL;
        loop {
            let is_paused = pauses.borrow_and_update().covers(task.id);
            tokio::select! {
                biased;
                () = task.stop_requested() => return Ok(()),
                _ = pauses.changed() => continue,
                available = records.available(), if !is_paused => {
                    available?;
                    self.write(&mut *connection, &mut records, &mut position).await?;
                }
                () = tokio::time::sleep_until(check_at) => self.check(&mut *connection, position).await?,
            }
            (self.backoff, check_at) = (FIRST_PAUSE, Instant::now() + CHECK_INTERVAL);
            self.caller.end_wait();
            // A database that answers at once would otherwise keep the worker for a whole backlog.
            tokio::task::yield_now().await;
        }
    }

    /// Writes one batch, and moves `position` past it.
    async fn write(
        &mut self,
        connection: &mut dyn Connection,
        records: &mut Records<'_>,
        position: &mut StoredPosition,
    ) -> Step {
        let Filled { records: count, first_offset, .. } = self.fill(connection, records).await?;
        let reached = StoredPosition { next: records.next, ..*position };
        self.attempt = Some(Attempt { records: count, first_offset, end: reached.next.offset });
        let change = PositionChange {
            partition: self.partition.clone(),
            expected: Some(position.to_string()),
            position: reached.to_string(),
            takes_over: false,
        };
        self.caller.call(connection.write(change)).await?;
        (*position, self.attempt) = (reached, None);
        self.suspect.take_if(|it| it.end <= reached.next.offset);
        self.note_progress(reached.next, count as u64);
        Ok(())
    }

    /// Decodes the next batch. If its first record's serde is not ready, this waits for that.
    async fn fill(
        &mut self,
        connection: &mut dyn Connection,
        records: &mut Records<'_>,
    ) -> Result<Filled> {
        let limit = self.suspect.map_or(self.task.plan.max_batch_records, |it| it.records / 2);
        let (began, mut stalled) = (Instant::now(), None::<Arc<()>>);
        loop {
            let filled = records.fill(connection, limit)?;
            if filled.records > 0 || !filled.awaits_serde {
                return Ok(filled);
            }
            if began.elapsed() >= SERDE_PATIENCE {
                stalled.get_or_insert_with(|| self.task.resources.context.stalled.clone());
            }
            sleep(Pending::RETRY_PAUSE).await;
        }
    }

    /// Fails if the database does not answer, or no longer has `position`.
    async fn check(&mut self, connection: &mut dyn Connection, position: StoredPosition) -> Step {
        let stored = self.caller.call(connection.position(&self.partition)).await?;
        if stored != Some(position.to_string()) {
            return Err(Interruption::Outage(anyhow!("its position has changed")));
        }
        self.note_progress(position.next, 0);
        Ok(())
    }

    fn note_progress(&self, next: LogPosition, records: u64) {
        let SinkTask { resources, plan, progress, .. } = self.task;
        let app = &resources.context.app;
        progress.send_modify(|progress| {
            progress.confirm(next, app.now(), plan.keep_for);
            progress.records += records;
        });
        app.counters.update(|stats| stats.processed += records);
    }
}
