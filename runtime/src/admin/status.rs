//! An application's status: which instance runs which task, and the lag of each input.
//!
//! Each instance writes a *report* of its topology and tasks to the application's control topic. A `Roster`
//! is those reports, by member id.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::{TaskId, TopicPartition};
use serde::Serialize;

use super::task_time::{TaskTime, committed_time};
use super::{Operator, Progress};
use crate::clients::retry::persist;
use crate::cluster::{Cluster, Result, offsets};
use crate::group::metadata::{InstanceMetadata, Metadata};
use crate::group::{Roster, TopologySignature, read_reports};

/// An application's status, as read from its consumer group, its control topic and its committed offsets.
#[derive(Debug, Serialize)]
pub struct Status {
    /// `running`, `rebalancing`, `stopped`, or `unknown` for a kind of group that cannot be seen.
    pub state: &'static str,
    /// The members that have reported.
    pub instances: Vec<InstanceMetadata>,
    /// The ids of the members with no report, which are still starting or are not Millbeck instances.
    pub other_members: Vec<String>,
    /// The partitions that the application reads, including those of repartition topics.
    pub inputs: Vec<Input>,
    /// Each task's stream time as of its last commit. Empty until Millbeck has run and reported its
    /// topology.
    pub times: Vec<TaskTime>,
}

/// One partition that the application reads.
#[derive(Debug, Serialize)]
pub struct Input {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The group's offset, if it has one.
    pub committed: Option<i64>,
    /// The offset that the next record will get.
    pub end: i64,
    /// The number of offsets still in the log that the group has yet to commit.
    pub lag: i64,
}

impl Operator {
    /// Reads the application's status from the cluster.
    ///
    /// # Errors
    /// If the cluster has no trace of the application, is unreachable, or denies access.
    pub async fn status(&self, progress: Progress<'_>) -> Result<Status> {
        persist(&self.config, || self.try_status(progress)).await
    }

    async fn try_status(&self, progress: Progress<'_>) -> Result<Status> {
        let (cluster, id) = (&*self.cluster, self.id());
        let reports = read_reports(cluster, &self.config, id).await?.into_iter();
        let reports =
            Roster::from_iter(reports.filter_map(|(member, it)| Some((member, it.ok()?))));
        let (offsets, group) = (cluster.offsets_of(id).await?, cluster.group().await?);
        if reports.is_empty() && group.members.is_empty() && offsets.is_empty() {
            return Err(self.unknown());
        }
        let mut topics = BTreeSet::from_iter(offsets.keys().map(|at| at.topic.to_string()));
        topics.extend(reports.values().flat_map(|report| report.topology.named_inputs()));
        let (partitions, mut inputs) = (self.partitions(&topics).await?, Vec::new());
        for at in &partitions {
            let (extent, committed) = (cluster.extent(at).await?, offsets.get(at).copied());
            let lag = offsets::lag(&extent, committed.unwrap_or(0));
            let (topic, partition) = (at.topic.to_string(), at.partition);
            inputs.push(Input { topic, partition, committed, end: extent.end, lag });
            progress(inputs.len(), partitions.len());
        }
        let latest = reports.values().max_by_key(|report| report.joined);
        let times = match latest {
            Some(report) => self.task_times(&report.topology, &partitions, &inputs).await?,
            None => Vec::new(),
        };
        let roster = Roster::from_iter(reports.into_iter().filter(|(member, _)| group.has(member)));
        let state = match (group.members.is_empty(), group.stable) {
            (true, _) if !group.exists && !offsets.is_empty() => "unknown",
            (true, _) => "stopped",
            (false, true) => "running",
            (false, false) => "rebalancing",
        };
        let other_members = group.members.into_iter().filter(|it| !roster.contains_key(it));
        Ok(Status {
            state,
            instances: Metadata::from_roster(&roster, None).instances,
            other_members: other_members.collect(),
            inputs,
            times,
        })
    }

    /// Each task's stream time, from its committed offsets. `inputs` matches `partitions` by index.
    async fn task_times(
        &self,
        topology: &TopologySignature,
        partitions: &[TopicPartition],
        inputs: &[Input],
    ) -> Result<Vec<TaskTime>> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let committed = self.cluster.committed_so_far(partitions.to_vec()).await?;
        let mut tasks = BTreeMap::<_, Vec<_>>::new();
        for ((at, committed), input) in partitions.iter().zip(&committed).zip(inputs) {
            if let Some(sub) = topology.reader_of(self.id(), &at.topic) {
                let of_task = tasks.entry(TaskId::new(sub, at.partition)).or_default();
                of_task.push((at, committed.as_ref(), input.lag > 0));
            }
        }
        let now = self.config.environment.now();
        Ok(tasks.iter().map(|(&task, it)| TaskTime::new(task, committed_time(it), now)).collect())
    }
}
