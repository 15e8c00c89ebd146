//! The lock that gives a task at most one owner.
//!
//! Each member of the group keeps a report in the control topic. To take tasks, it writes a report
//! that claims them, reads the topic past that record, and then asks the broker who the members are.
//! The tasks are its own if every other member has a report, and none of those names them. Of two
//! rivals, the one that wrote later is sure to see the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use millbeck_core::{Batch, Error, ErrorKind, RawRecord, TaskId, Timestamp, TopicPartition};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::cluster::{Group, Member, ProducerSpec, Purpose, Result, is_transient};
use crate::config::Guarantee;
use crate::instance::Instance;
use crate::layout::control_topic;

const FORMAT_VERSION: u32 = 1;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// The value of a control record, whose key is the member id. `docs/formats.md` describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Report {
    version: u32,
    /// A write that was given up on can still arrive, after a later one. The highest counts.
    sequence: u64,
    transactional_id: Option<String>,
    tasks: BTreeSet<(u32, u32)>,
}

impl Report {
    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(bytes)?;
        anyhow::ensure!(
            version == FORMAT_VERSION,
            "its format is version {version}, and this Millbeck reads {FORMAT_VERSION}"
        );
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// Each member's latest report. One that cannot be read matters only if its member is alive.
type Reports = BTreeMap<String, anyhow::Result<Report>>;

fn note(reports: &mut Reports, record: &RawRecord<'_>) {
    let member_id = String::from_utf8_lossy(record.key.unwrap_or_default()).into_owned();
    match (record.value.map(Report::parse), reports.get(&member_id)) {
        (Some(Ok(late)), Some(Ok(known))) if late.sequence < known.sequence => {}
        (Some(report), _) => drop(reports.insert(member_id, report)),
        (None, _) => drop(reports.remove(&member_id)),
    }
}

/// One member id's hold on tasks. Under a new id, an instance starts with none.
pub(crate) struct Ownership {
    instance: Arc<Instance>,
    member: Arc<dyn Member>,
    control: TopicPartition,
    /// The control topic's id: reports in an earlier topic of that name are void.
    control_id: u128,
    pub member_id: String,
    pub transactional_id: Option<String>,
    pub held: BTreeSet<TaskId>,
    /// What our latest report is known to say. It never names less than `held`.
    reported: Option<BTreeSet<TaskId>>,
    sequence: u64,
}

impl Ownership {
    pub fn new(instance: Arc<Instance>, member: Arc<dyn Member>, member_id: String) -> Self {
        let config = &instance.config;
        let transactional = config.guarantee == Guarantee::ExactlyOnce;
        Self {
            control: TopicPartition::new(control_topic(config), 0),
            transactional_id: transactional
                .then(|| format!("{}-{}", config.application_id(), uuid::Uuid::new_v4())),
            instance,
            member,
            control_id: 0,
            member_id,
            held: BTreeSet::new(),
            reported: None,
            sequence: 0,
        }
    }

    /// In a control topic that is new, every task must be claimed afresh.
    pub fn use_control_topic(&mut self, id: u128) {
        if std::mem::replace(&mut self.control_id, id) != id {
            (self.held, self.reported) = (BTreeSet::new(), None);
        }
    }

    /// Ends once `held` has grown by some of `wanted`. Only the leader claims, so that rivals are rare.
    pub async fn grow(&mut self, wanted: &BTreeSet<TaskId>) -> Result<()> {
        let (mut settled, mut seat) = (None, self.member.seat());
        loop {
            match self.look(wanted, &mut settled).await {
                Ok(true) => return Ok(()),
                Ok(false) if self.held.is_superset(wanted) => return std::future::pending().await,
                Ok(false) => {}
                Err(error) if is_transient(&error) => {
                    tracing::warn!("will try again to claim tasks: {error}")
                }
                Err(error) => return Err(error),
            }
            tokio::select! {
                () = sleep(LOOK_INTERVAL) => {}
                Ok(()) = seat.changed() => {}
            }
        }
    }

    /// `settled` is the group and the control topic's end when there was last nothing to gain.
    async fn look(
        &mut self,
        wanted: &BTreeSet<TaskId>,
        settled: &mut Option<(Group, i64)>,
    ) -> Result<bool> {
        // The client knows its id before the broker lists it, and a report from then could be buried.
        if self.sequence == 0 && !self.instance.cluster.group().await?.has(&self.member_id) {
            return Ok(false);
        }
        self.report(self.held.clone()).await?;
        if self.held.is_superset(wanted) || !self.member.seat().borrow().leader {
            return Ok(false);
        }
        let cluster = self.instance.cluster.clone();
        let situation = (cluster.group().await?, cluster.extent(&self.control).await?.end);
        if !situation.0.stable || settled.as_ref() == Some(&situation) {
            return Ok(false);
        }
        let Some(taken) = self.taken(&self.read().await?, &situation.0)? else { return Ok(false) };
        let claim: BTreeSet<TaskId> =
            wanted.difference(&taken).chain(&self.held).copied().collect();
        if claim == self.held {
            *settled = Some(situation);
            return Ok(false);
        }

        // The lock itself, in this order. If it fails, the next look withdraws the claim.
        self.report(claim.clone()).await?;
        let reports = self.read().await?;
        let group = cluster.group().await?;
        if !self
            .taken(&reports, &group)?
            .is_some_and(|taken| claim.difference(&self.held).all(|task| !taken.contains(task)))
        {
            return Ok(false);
        }
        self.bury(reports, &group).await?;
        self.held = claim;
        Ok(true)
    }

    /// The tasks that other members hold or claim, unless that cannot be known now.
    fn taken(&self, reports: &Reports, group: &Group) -> Result<Option<BTreeSet<TaskId>>> {
        if !group.stable || !group.has(&self.member_id) || !reports.contains_key(&self.member_id) {
            return Ok(None);
        }
        let mut taken = BTreeSet::new();
        for other in group.members.iter().filter(|member| **member != self.member_id) {
            match reports.get(other) {
                None => return Ok(None),
                Some(Ok(report)) => taken.extend(
                    report.tasks.iter().map(|&(sub, partition)| TaskId::new(sub, partition)),
                ),
                Some(Err(cause)) => {
                    let error = Error::new(
                        ErrorKind::Topic,
                        format!("cannot read the report of the member {other:?}: {cause:#}"),
                    );
                    return Err(error
                        .on_partition(&self.control)
                        .advise("Run the same version of Millbeck on every instance"));
                }
            }
        }
        Ok(Some(taken))
    }

    /// Ends the transactions of members that are gone, and only then deletes their reports.
    async fn bury(&self, reports: Reports, group: &Group) -> Result<()> {
        let mut tombstones = Vec::new();
        for (member_id, report) in
            reports.into_iter().filter(|(member_id, _)| !group.has(member_id))
        {
            if let Ok(Report { transactional_id: Some(id), tasks, .. }) = report
                && !tasks.is_empty()
            {
                self.member
                    .producer(ProducerSpec { transactional_id: Some(id), tracks: false })
                    .await?;
            }
            tombstones.push((member_id, None));
        }
        if tombstones.is_empty() { Ok(()) } else { self.write(tombstones).await }
    }

    async fn report(&mut self, tasks: BTreeSet<TaskId>) -> Result<()> {
        if self.reported.as_ref() != Some(&tasks) {
            self.sequence += 1;
            let report = Report {
                version: FORMAT_VERSION,
                sequence: self.sequence,
                transactional_id: self.transactional_id.clone(),
                tasks: tasks.iter().map(|task| (task.sub_topology, task.partition)).collect(),
            };
            self.reported = None;
            self.write(vec![(self.member_id.clone(), Some(report))]).await?;
            self.reported = Some(tasks);
        }
        Ok(())
    }

    /// Gives every task up. Their last commit must be over, with its outcome known.
    pub async fn release(self) -> Result<()> {
        self.write(vec![(self.member_id.clone(), None)]).await
    }

    async fn write(&self, reports: Vec<(String, Option<Report>)>) -> Result<()> {
        let mut records = Batch::default();
        for (member_id, report) in reports {
            let value =
                report.map(|report| serde_json::to_vec(&report).expect("a report is plain data"));
            let (key, value) = (Some(member_id.as_bytes()), value.as_deref());
            records.push(
                RawRecord { key, value, timestamp: Timestamp::now(), ..RawRecord::default() },
                0,
            );
        }
        let mut producer = self.member.producer(ProducerSpec::default()).await?;
        producer.send(self.control.topic.clone(), records, false).await?;
        producer.flush().await.map(drop)
    }

    /// Reads the control topic from its start to its present end.
    async fn read(&self) -> Result<Reports> {
        let (cluster, mut reports) = (&self.instance.cluster, Reports::new());
        let stalled = || {
            Error::new(ErrorKind::Unavailable, "cannot read the control topic")
                .on_partition(&self.control)
        };
        let extent = cluster.extent(&self.control).await?;
        let mut feed =
            cluster.consumer(Purpose::Restore, 1).await?.read(self.control.clone(), extent.start);
        let mut position = extent.start;
        while position < extent.end {
            let next = timeout(self.instance.config.request_timeout(), feed.next()).await;
            let fetched = next.ok().flatten().ok_or_else(stalled)??;
            fetched.records.iter().for_each(|(record, _)| note(&mut reports, &record));
            position = fetched.next_offset;
        }
        let described = cluster.describe(vec![self.control.topic.to_string()]).await?;
        if described.values().any(|info| info.id == self.control_id) {
            Ok(reports)
        } else {
            Err(stalled())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_pinned() {
        let text = r#"{"version":1,"sequence":2,"transactional_id":"app-1","tasks":[[0,3],[1,0]]}"#;
        let report = Report {
            version: 1,
            sequence: 2,
            transactional_id: Some("app-1".into()),
            tasks: [(0, 3), (1, 0)].into(),
        };
        assert_eq!(serde_json::to_string(&report).unwrap(), text);
        assert_eq!(Report::parse(text.as_bytes()).unwrap(), report);
        let newer = Report::parse(br#"{"version":2,"tasks":"anything"}"#).unwrap_err();
        assert!(newer.to_string().contains("version 2"), "{newer}");
    }

    #[test]
    fn a_report_that_arrives_late_does_not_undo_a_claim() {
        let mut reports = Reports::new();
        for (sequence, tasks) in [(2, "[[0,0]]"), (1, "[]")] {
            let value = format!(
                r#"{{"version":1,"sequence":{sequence},"transactional_id":null,"tasks":{tasks}}}"#
            );
            note(
                &mut reports,
                &RawRecord {
                    key: Some(b"m"),
                    value: Some(value.as_bytes()),
                    ..RawRecord::default()
                },
            );
        }
        assert_eq!(reports["m"].as_ref().unwrap().tasks, [(0, 0)].into());
    }
}
