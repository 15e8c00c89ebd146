//! Reads and writes the control topic, through which an application's instances coordinate.
//!
//! The topic is compacted and has one partition. It holds each member's latest report, the leader's latest
//! plan, and a record for each input partition that has had a committed offset. `outsider` adds the records
//! of a savepoint that is being created or restored.
//!
//! A *report* lists the tasks that a member owns or wants, and the lags of its local state. The *plan* says
//! which member should run each task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use millbeck_core::{Batch, Error, ErrorKind, RawRecord, TopicPartition};
use serde::Serialize;
use tokio::time::timeout;

use super::records::{
    self, HOLD_KEY, Hold, InputRead, PLAN_KEY, Plan, RESTORING_KEY, Report, Restoring,
};
use crate::base::blocking::thread_gone;
use crate::cluster::{Cluster, Feed, Member, Producer, ProducerSpec, Purpose, Result, read_range};
use crate::config::{Config, control_topic_of};
use crate::group::losses::offsets::ReadBefore;
use crate::topics;
use crate::topics::AppContext;

/// The current contents of the control topic, built by applying its records in order.
#[derive(Default)]
pub(super) struct ControlRecords {
    /// Each member's latest report, by member id. An unreadable report is kept as an error, which matters
    /// only while its member is alive.
    pub reports: BTreeMap<String, anyhow::Result<Arc<Report>>>,
    /// The members whose last record in the topic is an outdated report that arrived late. Compaction would
    /// keep that one, so the member must write its current report again.
    pub overtaken: BTreeSet<String>,
    pub plan: Option<Plan>,
    /// The input partitions that have had a committed offset, each with its topic's id.
    pub read_before: ReadBefore,
    /// The entries of `read_before` that have not been copied to the `GroupContext` yet.
    pub newly_read: ReadBefore,
    /// The latest request to hold writes back that has not been acted on: how long for, or zero to go on.
    pub new_hold: Option<Duration>,
    /// The savepoint whose restore has begun and not ended, if there is one.
    pub restoring: Option<String>,
}

impl ControlRecords {
    /// Applies one record. `topic_id` is the control topic's id: a record written for another id does not
    /// count.
    fn note(&mut self, record: &RawRecord<'_>, topic_id: u128) {
        let key = String::from_utf8_lossy(record.key.unwrap_or_default()).into_owned();
        if key == PLAN_KEY {
            // An unreadable plan counts as no plan, so the leader writes a new one.
            self.plan = record.value.and_then(|plan| records::decode(plan, topic_id).ok()?);
            return;
        }
        if key == HOLD_KEY {
            let hold = record.value.and_then(|it| records::decode::<Hold>(it, topic_id).ok()?);
            self.new_hold = Some(Duration::from_millis(hold.map_or(0, |it| it.at_most_ms)));
            return;
        }
        if key == RESTORING_KEY {
            // An unreadable record still says that a restore is under way.
            let read = |value| records::decode::<Restoring>(value, topic_id).ok().flatten();
            self.restoring = record.value.map(|it| read(it).map(|it| it.from).unwrap_or_default());
            return;
        }
        if let Some(at) = InputRead::partition(&key) {
            // The value may be a tombstone: an older Millbeck mistakes this record for a departed member's
            // report, and deletes it.
            let read =
                record.value.and_then(|it| records::decode::<InputRead>(it, topic_id).ok()?);
            if let Some(id) = read.and_then(|read| read.input_id()) {
                self.read_before.insert(at.clone(), id);
                self.newly_read.insert(at, id);
            }
            return;
        }
        self.overtaken.remove(&key);
        let Some(value) = record.value else { return drop(self.reports.remove(&key)) };
        match (records::decode::<Report>(value, topic_id).transpose(), self.report(&key)) {
            (Some(Ok(late)), Some(known)) if late.sequence < known.sequence => {
                self.overtaken.insert(key);
            }
            (Some(report), _) => drop(self.reports.insert(key, report.map(Arc::new))),
            (None, _) => drop(self.overtaken.insert(key)),
        }
    }

    /// Fails if the offsets and the internal topics may hold only a part of a savepoint.
    pub fn check_whole(&self, id: &str) -> Result<()> {
        let Some(from) = &self.restoring else { return Ok(()) };
        let message = format!("the restore of {id:?} from the savepoint {from:?} has not finished");
        Err(Error::new(ErrorKind::Topic, message)
            .on_topic(&control_topic_of(id))
            .advise("Wait for it, or run `millbeck savepoint restore` again"))
    }

    /// The member's latest report, unless it has none or it is unreadable.
    pub fn report(&self, member_id: &str) -> Option<&Arc<Report>> {
        self.reports.get(member_id)?.as_ref().ok()
    }
}

fn unreadable(kind: ErrorKind, id: &str) -> Error {
    Error::new(kind, "cannot read the control topic").on_topic(&control_topic_of(id))
}

/// Reads the control topic of the application `id` to its end, without joining the group. A missing topic
/// reads as empty.
pub(super) async fn read_records(
    cluster: &dyn Cluster,
    config: &Config,
    id: &str,
) -> Result<ControlRecords> {
    let (control, mut contents) =
        (TopicPartition::new(control_topic_of(id), 0), ControlRecords::default());
    let found = cluster.describe(vec![control.topic.to_string()]).await?;
    let Some((_, info)) = found.first_key_value() else { return Ok(contents) };
    let extent = cluster.extent(&control).await?;
    let consumer = cluster.consumer(Purpose::Control, 1).await?;
    let mut feed = read_range(&*consumer, &control, extent);
    while let Some(fetched) = timeout(config.request_timeout(), feed.next())
        .await
        .map_err(|_| unreadable(ErrorKind::Unavailable, id))?
    {
        fetched?.records.iter().for_each(|(record, _)| contents.note(&record, info.id));
    }
    Ok(contents)
}

/// Reads the latest reports of the application `id`, by member id. The last members to leave have nobody to
/// delete their reports, so a stopped application still has some.
pub(crate) async fn read_reports(
    cluster: &dyn Cluster,
    config: &Config,
    id: &str,
) -> Result<BTreeMap<String, Result<Arc<Report>>>> {
    let readable = |(member, report): (_, anyhow::Result<_>)| {
        (member, report.map_err(|cause| unreadable(ErrorKind::Topic, id).caused_by(cause)))
    };
    Ok(read_records(cluster, config, id).await?.reports.into_iter().map(readable).collect())
}

/// The input partitions that, as the control topic records, have had a committed offset.
pub(crate) async fn inputs_read(cluster: &dyn Cluster, config: &Config) -> Result<ReadBefore> {
    Ok(read_records(cluster, config, config.application_id()).await?.read_before)
}

/// Fails if the restore of a savepoint has begun and not ended.
pub(crate) async fn check_not_restoring(cluster: &dyn Cluster, config: &Config) -> Result<()> {
    let id = config.application_id();
    read_records(cluster, config, id).await?.check_whole(id)
}

/// A member's consumer and producer for the control topic. After an error, open a new one.
pub(super) struct ControlTopic {
    app: Arc<AppContext>,
    pub control: TopicPartition,
    topic_id: u128,
    producer: Box<dyn Producer>,
    /// The stream of records that are fetched from the topic.
    feed: Feed,
    /// The offset of the first record that is not yet applied to `contents`.
    pub position: i64,
    pub contents: ControlRecords,
}

impl ControlTopic {
    /// Creates the topic if it is missing, and reads it.
    pub async fn open(app: &Arc<AppContext>, member: &dyn Member) -> Result<Self> {
        let (control, topic_id) = topics::ensure_control(app).await?;
        let start = app.cluster.extent(&control).await?.start;
        let consumer = app.cluster.consumer(Purpose::Control, 1).await?;
        let mut topic = Self {
            app: app.clone(),
            feed: consumer.read(control.clone(), start.into()),
            producer: member.producer(ProducerSpec { control: true, ..Default::default() }).await?,
            control,
            topic_id,
            position: start,
            contents: ControlRecords::default(),
        };
        topic.catch_up().await?;
        // A hold in the topic's history may be long over.
        topic.contents.new_hold = None;
        Ok(topic)
    }

    fn failed(&self, what: &str) -> Error {
        Error::new(ErrorKind::Unavailable, what).on_partition(&self.control)
    }

    /// Waits for the next batch of records and applies it to `contents`. Cancel safe.
    pub async fn follow(&mut self) -> Result<()> {
        let fetched = self.feed.next().await.ok_or_else(thread_gone)??;
        fetched.records.iter().for_each(|(record, _)| self.contents.note(&record, self.topic_id));
        self.position = fetched.next_offset;
        Ok(())
    }

    /// Reads to the topic's present end.
    pub async fn catch_up(&mut self) -> Result<()> {
        let end = self.app.cluster.extent(&self.control).await?.end;
        while self.position < end {
            let followed = timeout(self.app.config.request_timeout(), self.follow()).await;
            followed.map_err(|_| self.failed("cannot read the control topic"))??;
        }
        self.confirm_topic().await
    }

    /// Fails if the topic has been deleted since it was opened. It may have been created again, so
    /// `contents` could mix the records of two topics.
    pub async fn confirm_topic(&mut self) -> Result<()> {
        let found = self.app.cluster.describe(vec![self.control.topic.to_string()]).await?;
        let same = found.values().any(|info| info.id == self.topic_id);
        if same { Ok(()) } else { Err(self.failed("the control topic has been deleted")) }
    }

    /// Writes one record for each key, or a tombstone for `None`, and then reads the topic to its end.
    pub async fn post(
        &mut self,
        records: &[(&str, Option<&(impl Serialize + Sync)>)],
    ) -> Result<()> {
        let mut batch = Batch::default();
        for (key, body) in records {
            let value = body.map(|body| records::encode(body, self.topic_id));
            let (key, value) = (Some(key.as_bytes()), value.as_deref());
            batch
                .push(RawRecord { key, value, timestamp: self.app.now(), ..Default::default() }, 0);
        }
        let write = async {
            self.producer.send(self.control.topic.clone(), batch, false).await?;
            self.producer.flush().await
        };
        let written = timeout(self.app.config.request_timeout(), write).await;
        written.map_err(|_| self.failed("cannot write to the control topic"))??;
        self.catch_up().await
    }
}

#[cfg(test)]
mod tests {
    use millbeck_core::TaskId;

    use super::*;

    #[test]
    fn a_report_that_arrives_late_does_not_undo_a_claim() {
        let (mut contents, claimed) =
            (ControlRecords::default(), BTreeSet::from([TaskId::new(0, 0)]));
        let writes = [(2, 7, false), (1, 7, true), (2, 7, false), (3, 6, true)];
        for (sequence, topic_id, late) in writes {
            let tasks = if late { BTreeSet::new() } else { claimed.clone() };
            let value = records::encode(&Report { sequence, tasks, ..Report::default() }, topic_id);
            let record = RawRecord { key: Some(b"m"), value: Some(&value), ..RawRecord::default() };
            contents.note(&record, 7);
            assert_eq!(contents.report("m").unwrap().tasks, claimed);
            assert_eq!(contents.overtaken.contains("m"), late);
        }
    }
}
