//! The JSON records of the control topic, through which an application's instances coordinate.
//! `docs/formats.md` describes them.
//!
//! Each member writes a `Report` about itself, and an `InputRead` once an input partition has a committed
//! offset. The group's leader writes the `Plan`, which says which member should run each task. A member
//! runs a task only once it has *locked* it, by naming it in a report while no other member does.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::{TaskId, TopicPartition, read_versioned};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::signature::TopologySignature;
use super::wiring::Wiring;
use crate::group::placement::Share;

const FORMAT_VERSION: u32 = 1;
/// The key of the plan's record. Reports are keyed by member id, which ends in a UUID, so they cannot
/// collide.
pub(super) const PLAN_KEY: &str = "plan";

pub(super) const HOLD_KEY: &str = "hold";
pub(super) const RESTORING_KEY: &str = "restoring";

/// Asks the members to commit, and then to write nothing until this record is deleted. A savepoint takes its cut
/// meanwhile.
#[derive(Serialize, Deserialize)]
pub(super) struct Hold {
    /// How long to wait for the deletion, since the record's writer may have been killed.
    pub at_most_ms: u64,
}

/// Says that a savepoint is being restored. No instance starts until this record is deleted.
#[derive(Serialize, Deserialize)]
pub(super) struct Restoring {
    /// Where the savepoint is.
    pub from: String,
}

/// Records that an input partition has had a committed offset. If the offset is missing later, it was lost.
#[derive(Serialize, Deserialize)]
pub(super) struct InputRead {
    /// The id of the partition's topic, in hex.
    input_id: String,
}

impl InputRead {
    const KEY_PREFIX: &str = "read ";

    pub fn key(at: &TopicPartition) -> String {
        format!("{}{} {}", Self::KEY_PREFIX, at.topic, at.partition)
    }

    /// Parses a key that `key` made, and returns `None` for any other. A member id cannot match, because it
    /// does not end in a space and a number.
    pub fn partition(key: &str) -> Option<TopicPartition> {
        let (topic, partition) = key.strip_prefix(Self::KEY_PREFIX)?.split_once(' ')?;
        Some(TopicPartition::new(topic, partition.parse().ok()?))
    }

    pub fn new(input_id: u128) -> Self {
        Self { input_id: text(input_id) }
    }

    pub fn input_id(&self) -> Option<u128> {
        u128::from_str_radix(&self.input_id, 16).ok()
    }
}

/// The secret that authenticates queries between instances. Only readers of the control topic know it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct QueryToken(pub String);

millbeck_core::debug_by_name!(QueryToken);

/// A member's description of itself and its tasks. The record's key is the member id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Orders a member's reports: the highest counts. A write that timed out can still arrive after a later
    /// one.
    pub sequence: u64,
    /// The control topic's end offset when the member joined, which tells who joined first.
    pub joined: i64,
    /// The member's `group.instance.id`, if it is a static member.
    pub instance_id: Option<String>,
    /// The id with which the others fence this member once it has gone. `None` under at-least-once.
    pub transactional_id: Option<String>,
    /// The member's `application.server`.
    pub server: Option<String>,
    /// The token that a query routed to `server` must carry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query_token: Option<QueryToken>,
    pub tags: BTreeMap<String, String>,
    pub topology: TopologySignature,
    /// `None` in the reports of a Millbeck that has no savepoints and no watermarks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wiring: Option<Wiring>,
    /// Whether the member is closing, so that its tasks should go to others.
    pub leaving: bool,
    /// The tasks that the member has locked.
    pub tasks: BTreeSet<TaskId>,
    /// The tasks that the member is trying to lock.
    pub claims: BTreeSet<TaskId>,
    pub standbys: BTreeSet<TaskId>,
    /// For each task whose state the member has, the number of changelog offsets that it has yet to read.
    pub lags: BTreeMap<TaskId, u64>,
    /// The tasks whose whole changelogs are within the acceptable lag.
    pub short: BTreeSet<TaskId>,
    /// The stores that have had a key in a different partition from the one that Java's partitioner picks.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub irregular_stores: BTreeSet<String>,
}

impl Report {
    /// The member's name in plans. A static member uses its `group.instance.id`, which survives a restart.
    pub fn name<'a>(&'a self, member_id: &'a str) -> &'a str {
        self.instance_id.as_deref().unwrap_or(member_id)
    }
}

/// The leader's advice on which member should have each active task, standby and warm-up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// Each member's share, by its `Report::name`.
    pub shares: BTreeMap<String, Share>,
}

/// The fields that every record has around its body.
#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    /// The control topic's id. A record that was meant for an earlier topic of the same name is ignored.
    topic_id: String,
    #[serde(flatten)]
    body: T,
}

fn text(topic_id: u128) -> String {
    format!("{topic_id:032x}")
}

pub(super) fn encode(body: &impl Serialize, topic_id: u128) -> Vec<u8> {
    let envelope = Envelope { version: FORMAT_VERSION, topic_id: text(topic_id), body };
    serde_json::to_vec(&envelope).expect("a control record is plain data")
}

/// Decodes a record, or returns `None` if it was written for another topic id. Fields that a later Millbeck
/// has added are ignored.
pub(super) fn decode<T: DeserializeOwned>(
    bytes: &[u8],
    topic_id: u128,
) -> anyhow::Result<Option<T>> {
    let envelope: Envelope<T> = read_versioned(bytes, FORMAT_VERSION)?;
    Ok((envelope.topic_id == text(topic_id)).then_some(envelope.body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formats_are_pinned() {
        let [report, plan] = include_str!("../../../tests/data/control-1.jsonl")
            .lines()
            .map(str::as_bytes)
            .collect::<Vec<_>>()[..]
        else {
            panic!("the fixture has two lines")
        };
        let read: Report = decode(report, 7).unwrap().unwrap();
        assert_eq!((read.name("m"), read.lags[&TaskId::new(0, 1)]), ("orders-0", 250));
        assert_eq!(encode(&read, 7), report);
        let read: Plan = decode(plan, 7).unwrap().unwrap();
        assert_eq!(read.shares["orders-0"].warmup, [TaskId::new(0, 2)].into());
        assert_eq!(encode(&read, 7), plan);

        let (at, read) = (TopicPartition::new("orders", 3), encode(&InputRead::new(255), 7));
        assert_eq!(
            (InputRead::key(&at), InputRead::partition("read orders 3")),
            ("read orders 3".into(), Some(at))
        );
        let ids = format!(r#""topic_id":"{:032}","input_id":"{:030}ff""#, 7, 0);
        assert_eq!(read, format!(r#"{{"version":1,{ids}}}"#).into_bytes());

        assert_eq!(decode::<Report>(report, 8).unwrap(), None);
        let newer = decode::<Report>(br#"{"version":2,"tasks":"anything"}"#, 7).unwrap_err();
        assert!(newer.to_string().contains("version 2"), "{newer}");
    }
}
