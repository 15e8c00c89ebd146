//! Detects that an input's committed offset is lost or out of range, and decides where its task starts.
//!
//! A missing offset looks like a first start. To tell the two apart, each input partition's first commit is
//! *announced*: recorded in the control topic, through which the application's instances coordinate. The
//! user can *accept* the loss in a topic with a setting, and the task then starts anyway.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use millbeck_core::{Error, ErrorKind, TopicPartition};
use millbeck_processor::topology::{OffsetReset, Topology};

use super::{accepting, ways_back};
use crate::cluster::{Cluster, Result};
use crate::config::Config;
use crate::group::{GroupContext, inputs_read};
use crate::topics::Topics;
use crate::topics::adoption::{has_unread, is_written};

/// The input partitions that have ever had a committed offset, each with its topic's id. They are recorded
/// in the control topic.
pub(crate) type ReadBefore = BTreeMap<TopicPartition, u128>;

/// Records that `inputs` now have committed offsets. Returns whether their tasks may have processed any
/// input, which they do only after [`announced`].
pub(crate) fn note_commit(context: &GroupContext, inputs: &[TopicPartition]) -> bool {
    let topics = context.app.topics.borrow().clone();
    let is_announced = |at| was_read(&context.read_announced.borrow(), &topics, at);
    let has_taken_input = inputs.iter().any(is_announced);
    context.read_before.send_if_modified(|known| {
        let ids = inputs.iter().filter_map(|at| Some((at, topics.info(&at.topic)?.id)));
        let news = Vec::from_iter(ids.filter(|(at, id)| known.get(at) != Some(id)));
        known.extend(news.iter().map(|&(at, id)| (at.clone(), id)));
        !news.is_empty()
    });
    has_taken_input
}

/// Waits until the control topic records that `inputs` have had committed offsets. Their task processes
/// nothing before then, so it never commits work whose offset could be lost unnoticed.
pub(crate) async fn announced(
    context: &GroupContext,
    topics: &Topics,
    inputs: Vec<TopicPartition>,
) {
    let has_all = |known: &ReadBefore| inputs.iter().all(|at| was_read(known, topics, at));
    let _ = context.read_announced.subscribe().wait_for(has_all).await;
}

fn was_read(known: &ReadBefore, topics: &Topics, at: &TopicPartition) -> bool {
    known.get(at).zip(topics.info(&at.topic)).is_some_and(|(&id, topic)| topic.may_be(id))
}

/// For a group with no committed offsets: fails if a changelog has records, which means that the offsets
/// were lost. This covers the cases that the control topic cannot: Kafka Streams or an older Millbeck ran
/// last, or the control topic is gone too.
pub(super) async fn check_first_start(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
    topics: &Topics,
) -> Result<()> {
    let (id, mut filled) = (config.application_id(), None);
    let changelogs = topology.all_stores().filter_map(|store| store.changelog_topic(id));
    for changelog in changelogs.filter(|name| topics.info(name).is_some()) {
        if has_unread(cluster, config, &changelog, &BTreeMap::new()).await? {
            filled = Some(changelog);
            break;
        }
    }
    let Some(changelog) = filled else { return Ok(()) };
    let mut inputs = BTreeSet::new();
    for input in topics.plan.inputs.iter().flatten() {
        let name = &input.name;
        if !config.accepted_losses.contains(name) && is_written(cluster, topics, name).await? {
            inputs.insert(name.as_str());
        }
    }
    // Check this last, since another instance may have made its first commit meanwhile.
    if inputs.is_empty() || !inputs_read(cluster, config).await?.is_empty() {
        return Ok(());
    }
    let message = "a changelog has records, but the group's every committed offset has expired or has been deleted";
    Err(Error::new(ErrorKind::Topic, message).on_topic(&changelog).advise(format!(
        "Commit the right ones. {}. To go on with the state as it is, set {}",
        ways_back(config),
        accepting(config, inputs)
    )))
}

/// An input partition whose committed offset is missing, out of range, or in a part of the log that was lost.
pub(crate) struct Unplaced<'a> {
    pub partition: &'a TopicPartition,
    /// The range from the partition's first offset to its high watermark.
    pub extent: Range<i64>,
    /// The committed offset, if there is one. It lies outside `extent`, or beyond `truncation`.
    pub committed: Option<i64>,
    /// The offset at which the log was cut short, if that is known.
    pub truncation: Option<i64>,
    /// The reset policy that the user has set, on the source or with `auto.offset.reset`.
    pub policy: Option<OffsetReset>,
}

impl Unplaced<'_> {
    /// Returns the offset to start at. Fails if data has been lost and the user has not accepted that, or
    /// if the reset policy says to fail.
    pub fn start(self, context: &GroupContext, topics: &Topics) -> Result<i64> {
        let Self { partition, extent: Range { start, end }, committed, truncation, policy } = self;
        let config = &*context.app.config;
        let problem = |text: &str| Error::new(ErrorKind::Topic, text).on_partition(partition);
        let (is_accepted, accept) = (
            config.accepted_losses.contains(&*partition.topic),
            accepting(config, [&*partition.topic]),
        );
        let was_read = was_read(&context.read_before.borrow(), topics, partition);
        let by_policy = if policy == Some(OffsetReset::Latest) { end } else { start };
        let offset = truncation.map_or(by_policy, |cut| cut.min(end).max(start));
        let loss = match committed {
            Some(committed) => {
                let text = match truncation {
                    Some(cut) => format!(
                        "the partition has been cut short at {cut}, before the committed offset"
                    ),
                    None => format!(
                        "the committed offset is outside the partition, which runs from {start} to {end}"
                    ),
                };
                let gap = problem(&text).at_offset(committed);
                if !is_accepted && policy.is_none_or(|policy| policy == OffsetReset::Fail) {
                    return Err(gap.advise(format!(
                        "Records were deleted before they were read, or the log was cut short. To go on \
                         from {offset} without them, set {accept}"
                    )));
                }
                gap
            }
            None if was_read => {
                let lost = problem("the group's committed offset has expired or has been deleted");
                if !is_accepted {
                    return Err(lost.advise(format!(
                        "Commit the right one. {}. To go on from {offset} with the \
                         state as it is, set {accept}",
                        ways_back(config)
                    )));
                }
                lost
            }
            None if policy == Some(OffsetReset::Fail) => {
                return Err(problem("there is no committed offset").advise(
                    "Commit an offset for the group, or set auto.offset.reset to earliest or latest",
                ));
            }
            None => return Ok(offset),
        };
        tracing::error!(
            "{loss}. Going on from {offset}: records may have been missed, or be processed again"
        );
        context.app.counters.update(|stats| stats.offset_resets += 1);
        Ok(offset)
    }
}
