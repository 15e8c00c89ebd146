//! Makes a task the only writer of its partition of a database sink, and finds where it goes on.
//!
//! Every write replaces the position that the database has stored, and fails if that is not the one which its
//! writer expects. A *claim* is such a write with no records and a new random writer id. It takes three steps:
//!
//! 1. Read the position.
//! 2. Ask the broker whether this instance is still the member of the group that was given the task.
//! 3. Replace the position that step 1 has read.
//!
//! An instance that was evicted before step 2 stops there. If it is evicted later, its successor's claim
//! comes after step 1. That claim makes step 3 fail, or else every write that follows it. So an instance
//! can freeze at any point, and never writes after its successor has claimed.

use std::ops::Range;

use millbeck_core::{Error, ErrorKind, LogPosition};
use millbeck_processor::database::{Connection, PositionChange, SinkPartition, StoredPosition};

use super::SinkTask;
use super::calls::{Caller, Interruption};
use super::restored::Fit;
use crate::cluster::{Result, TopicInfo};
use crate::group::losses::accepting;

/// Claims the partition, and returns the position that the database then has.
pub(super) async fn claim(
    caller: &Caller<'_>,
    connection: &mut dyn Connection,
    partition: &SinkPartition,
) -> std::result::Result<StoredPosition, Interruption> {
    let task = caller.0;
    let app = &task.resources.context.app;
    let found = caller.call(connection.position(partition)).await?;
    let stored = found.as_deref().map(|text| parse(task, text)).transpose()?;
    let log = Log::look(task, stored).await?;
    let restored = task
        .progress
        .borrow()
        .restored
        .filter(|_| stored.is_none_or(|it| it.topic_id != log.topic_id));
    let mut fit = None;
    if let Some(restored) = restored {
        let mut all = Vec::new();
        for number in 0..restored.partitions {
            let other = task.plan.partition(app.config.application_id(), number);
            let found = caller.call(connection.position(&other)).await?;
            all.push(found.as_deref().map(|text| parse(task, text)).transpose()?);
        }
        fit = Some(restored.fit(&all, log.topic_id));
    }
    // After the look at the log, which a successor may have purged if this instance was frozen.
    app.cluster.confirm_member(&task.resources.member_id).await?;
    let position = StoredPosition {
        topic_id: log.topic_id,
        next: log.resume(task, stored.filter(|_| fit.is_none()), fit)?,
        writer: app.config.environment.fresh_uuid().as_u128(),
    };
    let claim = PositionChange {
        partition: partition.clone(),
        expected: found,
        position: position.to_string(),
        takes_over: true,
    };
    caller.call(connection.write(claim)).await?;
    Ok(position)
}

fn parse(task: &SinkTask<'_>, text: &str) -> Result<StoredPosition> {
    StoredPosition::parse(text).ok_or_else(|| {
        let name = &task.plan.name;
        Error::new(ErrorKind::Config, format!("the sink {name:?} cannot read its position, {text:?}"))
            .on_partition(&task.input)
            .advise("The database must give a position back as it was stored, by this Millbeck or an older one")
    })
}

/// What Kafka has of the sink's partition.
struct Log {
    topic_id: u128,
    /// From the first offset to the high watermark.
    extent: Range<i64>,
    /// Where the log was cut short, if it has lost records that the database has.
    truncation: Option<i64>,
}

impl Log {
    async fn look(task: &SinkTask<'_>, stored: Option<StoredPosition>) -> Result<Self> {
        let (cluster, input) = (&task.resources.context.app.cluster, &task.input);
        let Some(topic) = task.resources.topics.info(&input.topic).filter(TopicInfo::has_id) else {
            let message =
                "a database sink needs topic ids, to tell a topic from one that replaces it";
            return Err(Error::new(ErrorKind::Config, message)
                .on_partition(input)
                .advise("Use brokers of Kafka 2.8 or later"));
        };
        let next =
            stored.filter(|it| it.topic_id == topic.id).map(|it| it.next).unwrap_or_default();
        let (extent, truncation) = cluster.extent_since(input, next).await?;
        let truncation = truncation.or((next.offset > extent.end).then_some(extent.end));
        Ok(Self { topic_id: topic.id, extent, truncation })
    }

    /// Where to go on. Fails if that would lose results or could write them twice, unless the user has accepted
    /// the loss. At the first claim after a restore, the database's `fit` takes the place of a `stored` position.
    fn resume(
        &self,
        task: &SinkTask<'_>,
        stored: Option<StoredPosition>,
        fit: Option<Fit>,
    ) -> Result<LogPosition> {
        let (start, progress) = (self.extent.start, *task.progress.borrow());
        let known = progress.next;
        let is_first = fit == Some(Fit::Fits) || !progress.has_earlier_results;
        let advised = StoredPosition { topic_id: self.topic_id, next: known, writer: 0 };
        let (problem, remedy) = match (stored, self.truncation) {
            _ if fit == Some(Fit::Empty) => (
                "has no position, though the sink had written results by the savepoint".into(),
                format!(
                    "Check that this is the right database. If it has exactly the results that it had then, store \
                     the position {advised} for partition 0"
                ),
            ),
            _ if fit == Some(Fit::Elsewhere) => (
                "has results from an earlier topic of this name, and is not where it was at the savepoint".into(),
                format!(
                    "Take it back to that moment. Or remove the results that will be produced again, and store the \
                     position {advised} for partition 0"
                ),
            ),
            (None, _) if is_first && known.offset == 0 && start == 0 => return Ok(known),
            (None, _) => (
                format!("has no position, though it had one at offset {}", known.offset),
                format!(
                    "Check that this is the right database. If it has exactly the results before that offset, \
                     store the position {advised}"
                ),
            ),
            (Some(stored), _) if stored.topic_id != self.topic_id => (
                "has results from an earlier topic of this name, as after a reset or a restore"
                    .into(),
                "Remove the results that will be produced again, and delete the sink's positions"
                    .into(),
            ),
            (Some(stored), Some(cut)) => (
                format!(
                    "is at offset {}, but the log has been cut short at {cut}",
                    stored.next.offset
                ),
                "Look for an unclean leader election".into(),
            ),
            (Some(stored), None) if stored.next.offset < start => (
                format!(
                    "has gone back to offset {}, and Kafka has purged all before {start}",
                    stored.next.offset
                ),
                "Restore a later backup".into(),
            ),
            (Some(stored), None) => {
                if stored.next.offset < known.offset {
                    tracing::warn!(
                        "the database has gone back from offset {} to {}, and is given those results again",
                        known.offset,
                        stored.next.offset
                    );
                }
                return Ok(stored.next);
            }
        };
        let (app, name) = (&task.resources.context.app, &task.plan.name);
        let offset = self.truncation.map_or(start, |cut| cut.min(self.extent.end).max(start));
        let loss =
            Error::new(ErrorKind::Topic, format!("the database of the sink {name:?} {problem}"))
                .on_partition(&task.input);
        if !app.config.accepted_losses.contains(&*task.input.topic) {
            let accept = accepting(&app.config, [&*task.input.topic]);
            return Err(loss.advise(remedy).advise(format!(
                "To write the results from offset {offset} on to the database as it is, set {accept}"
            )));
        }
        tracing::error!(
            "{loss}. Going on from {offset}: results may be missing, or be written twice"
        );
        app.counters.update(|stats| stats.offset_resets += 1);
        Ok(offset.into())
    }
}
