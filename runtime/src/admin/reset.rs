//! Resets a stopped application: moves its input offsets, and deletes its internal topics.
//!
//! The new offsets carry a *memo*, a named number in their metadata, with the time of the reset. From it
//! the instances learn that their stores without a changelog are out of date.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::{Error, ErrorKind, Timestamp, TopicPartition};
use millbeck_processor::task::{Position, RESET_MEMO};
use serde::Serialize;

use super::owned_topics::{OwnedTopics, Spared};
use super::{Operator, Progress};
use crate::clients::retry::persist;
use crate::cluster::{Cluster, Result, offsets};

/// Where a reset moves the input offsets. An offset outside a partition's range is clamped to that range.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The first record that is still there.
    Earliest,
    /// The end of each partition.
    Latest,
    /// This offset in each partition.
    Offset(i64),
    /// The committed offset plus this amount, which can be negative.
    Shift(i64),
    /// The first record whose timestamp is this or later.
    Time(Timestamp),
}

/// The options of a reset.
#[derive(Debug)]
pub struct Reset {
    /// Where to move the offsets.
    pub target: Target,
    /// The input topics to reset. If empty, all that the application reads.
    pub input_topics: BTreeSet<String>,
    /// The internal topics to delete. If `None`, all that the application's instances have reported as
    /// their own.
    pub internal_topics: Option<BTreeSet<String>>,
}

/// What a reset would do.
#[derive(Debug, Serialize)]
pub struct Plan {
    /// The input's new offsets.
    pub offsets: Vec<Move>,
    /// The input topics whose offsets do not change.
    pub unmoved: Vec<String>,
    /// The offsets of those topics, if all state is deleted. They are committed again without the stream
    /// time in their metadata, by which the records that are read again would be late.
    #[serde(skip)]
    recommitted: Vec<(TopicPartition, i64)>,
    /// The topics to delete, in order.
    pub delete: Vec<String>,
    /// The topics that are named like internal ones but are kept, each with the reason.
    pub keep: BTreeMap<String, Spared>,
}

/// One partition's new offset.
#[derive(Debug, Serialize)]
pub struct Move {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The committed offset, if there is one.
    pub from: Option<i64>,
    /// The new offset.
    pub to: i64,
}

impl Operator {
    /// Works out what a reset would do, without changing anything.
    ///
    /// # Errors
    /// If the group has members, the application or a listed topic is unknown, or the cluster is
    /// unreachable. Also if no internal topics are listed and the owner of one cannot be determined.
    pub async fn plan(&self, reset: &Reset, progress: Progress<'_>) -> Result<Plan> {
        persist(&self.config, || self.try_plan(reset, progress)).await
    }

    /// Commits the plan's offsets, and then deletes its topics.
    ///
    /// # Errors
    /// If the group has members, or the cluster is unreachable or refuses a request. After a failure, plan
    /// and execute again. That works because the control topic, which identifies the application's topics,
    /// is deleted last.
    pub async fn execute(&self, plan: &Plan, progress: Progress<'_>) -> Result<()> {
        let memos = vec![(RESET_MEMO.into(), Timestamp::now().as_millis())];
        let moved =
            plan.offsets.iter().map(|it| (TopicPartition::new(&*it.topic, it.partition), it.to));
        let offsets = Vec::from_iter(moved.chain(plan.recommitted.clone()).map(|(at, offset)| {
            (at, offsets::encode(Position { offset, ..Position::default() }, &memos))
        }));
        let commit = || async {
            self.check_stopped().await?;
            self.cluster.commit_from_outside(offsets.clone()).await
        };
        persist(&self.config, commit).await?;
        for (done, topic) in plan.delete.iter().enumerate() {
            progress(done, plan.delete.len());
            let delete = || async {
                self.check_stopped().await?;
                self.cluster.delete_topic(topic).await
            };
            persist(&self.config, delete).await?;
        }
        Ok(())
    }

    pub(crate) async fn check_stopped(&self) -> Result<()> {
        let members = self.cluster.group().await?.members;
        if members.is_empty() {
            return Ok(());
        }
        let message = format!("{:?} is still running: its group has {members:?}", self.id());
        Err(Error::new(ErrorKind::Config, message).advise(
            "Stop every instance. One that was killed, or has a group.instance.id, stays until its session ends",
        ))
    }

    async fn try_plan(&self, reset: &Reset, progress: Progress<'_>) -> Result<Plan> {
        let found = self.owned(&self.cluster.offsets_of(self.id()).await?).await?;
        self.check_stopped().await?;
        let inputs = Some(&reset.input_topics).filter(|it| !it.is_empty()).unwrap_or(&found.inputs);
        let partitions = self.partitions(inputs).await?;
        if let Some(missing) =
            inputs.iter().find(|it| partitions.iter().all(|at| *at.topic != **it))
        {
            return Err(Error::new(ErrorKind::Topic, "there is no such input").on_topic(missing));
        }
        let mut plan = self.plan_topics(&found, reset.internal_topics.as_ref())?;
        plan.unmoved = found.inputs.difference(inputs).cloned().collect();
        if partitions.is_empty() {
            return if plan.delete.is_empty() { Err(self.unknown()) } else { Ok(plan) };
        }
        // This waits for a killed instance's transaction, which could otherwise commit over the reset.
        let committed = self.cluster.committed(partitions.clone()).await?;
        let unmoved = self.partitions(&plan.unmoved.iter().cloned().collect()).await?;
        if reset.internal_topics.is_none() && !unmoved.is_empty() {
            let offsets = self.cluster.committed(unmoved.clone()).await?;
            let known =
                unmoved.into_iter().zip(offsets).filter_map(|(at, it)| Some((at, it?.offset)));
            plan.recommitted = known.collect();
        }
        for (at, from) in partitions.iter().zip(committed) {
            let (extent, from) = (self.cluster.extent(at).await?, from.map(|it| it.offset));
            let wanted = match reset.target {
                Target::Earliest => extent.start,
                Target::Latest => extent.end,
                Target::Offset(offset) => offset,
                Target::Shift(by) => from.unwrap_or(extent.start).saturating_add(by),
                Target::Time(time) => self.cluster.offset_at(at, time).await?.unwrap_or(extent.end),
            };
            let (topic, to) = (at.topic.to_string(), wanted.min(extent.end).max(extent.start));
            plan.offsets.push(Move { topic, partition: at.partition, from, to });
            progress(plan.offsets.len(), partitions.len());
        }
        Ok(plan)
    }

    fn plan_topics(&self, found: &OwnedTopics, listed: Option<&BTreeSet<String>>) -> Result<Plan> {
        let is_foreign = |topic: &&String| {
            let verdict = found.internal.get(*topic);
            matches!(verdict, None | Some(Some(Spared::Anothers | Spared::Input)))
        };
        if let Some(topic) = listed.into_iter().flatten().find(is_foreign) {
            let message = format!("{:?} has no such changelog or repartition topic", self.id());
            return Err(Error::new(ErrorKind::Topic, message).on_topic(topic));
        }
        // Make the user decide. Deleting by name alone could hit another application's topics, and keeping
        // this one's would count records twice.
        let unreported = found.internal.iter().filter(|(_, it)| **it == Some(Spared::Unreported));
        let unreported = Vec::from_iter(unreported.map(|(topic, _)| topic));
        if listed.is_none() && !unreported.is_empty() {
            let message =
                format!("nothing tells whether {unreported:?} are topics of {:?}", self.id());
            return Err(Error::new(ErrorKind::Config, message)
                .advise("List those to delete with --internal-topics, or give it `none`"));
        }
        let (mut delete, mut keep) = (Vec::new(), BTreeMap::new());
        for (topic, &spared) in &found.internal {
            if listed.map_or(spared.is_none(), |listed| listed.contains(topic)) {
                delete.push(topic.clone());
            } else {
                keep.insert(topic.clone(), spared.unwrap_or(Spared::Unlisted));
            }
        }
        delete.extend(found.control.clone().filter(|_| listed.is_none()));
        Ok(Plan { offsets: Vec::new(), unmoved: Vec::new(), recommitted: Vec::new(), delete, keep })
    }
}
