//! Writes the control topic from outside the group, while a savepoint is created or restored.
//!
//! The *control topic* is where an application's instances coordinate. Each keeps a *report* there, with its
//! topology.

use std::time::Duration;

use millbeck_core::{Batch, Error, ErrorKind, RawRecord, Timestamp, TopicPartition};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::control_topic::read_records;
use super::records::{self, HOLD_KEY, Hold, InputRead, PLAN_KEY, RESTORING_KEY, Report, Restoring};
use super::signature::TopologySignature;
use super::wiring::Wiring;
use crate::cluster::{Cluster, Producer, Result};
use crate::config::{Config, control_topic};

/// The key of the report that a restore leaves. The first instance to start takes it for a departed member's, and
/// deletes it.
const RESTORED_REPORT_KEY: &str = "restored";

/// A record's key, and its value unless it is a tombstone.
type Post = (String, Option<Vec<u8>>);

/// A producer for the control topic. After an error, make a new one.
pub(crate) struct Outsider<'a> {
    cluster: &'a dyn Cluster,
    config: &'a Config,
    /// The mutex is never locked. It only lets a future that borrows this be `Send`.
    producer: Mutex<Box<dyn Producer>>,
    control: TopicPartition,
    topic_id: u128,
    /// The offset after the last record that this has written.
    end: i64,
}

impl<'a> Outsider<'a> {
    /// `producer` must be able to track offsets, and `topic_id` is the control topic's id.
    pub fn new(
        cluster: &'a dyn Cluster,
        config: &'a Config,
        producer: Box<dyn Producer>,
        topic_id: u128,
    ) -> Self {
        let control = TopicPartition::new(control_topic(config), 0);
        Self { cluster, config, producer: Mutex::new(producer), control, topic_id, end: 0 }
    }

    /// Asks the instances to commit, and then to write nothing until `release` or for `span`.
    pub async fn hold(&mut self, span: Duration) -> Result<()> {
        let hold = Hold { at_most_ms: span.as_millis() as u64 };
        self.post(vec![(HOLD_KEY.into(), Some(records::encode(&hold, self.topic_id)))]).await
    }

    pub async fn release(&mut self) -> Result<()> {
        self.post(vec![(HOLD_KEY.into(), None)]).await
    }

    /// Keeps instances from starting until `admit_instances`. Returns whether they were barred already.
    pub async fn bar_instances(&mut self, from: String) -> Result<bool> {
        let before = read_records(self.cluster, self.config, self.config.application_id()).await?;
        let restoring = records::encode(&Restoring { from }, self.topic_id);
        self.post(vec![(RESTORING_KEY.into(), Some(restoring))]).await?;
        Ok(before.restoring.is_some())
    }

    pub async fn admit_instances(&mut self) -> Result<()> {
        self.post(vec![(RESTORING_KEY.into(), None)]).await
    }

    /// Replaces all that earlier instances have written with one report of this topology. By that report the
    /// command-line tool knows the application's topics.
    pub async fn start_afresh(
        &mut self,
        topology: TopologySignature,
        wiring: Option<Wiring>,
    ) -> Result<()> {
        let old = read_records(self.cluster, self.config, self.config.application_id()).await?;
        let report = Report { topology, wiring, ..Report::default() };
        let report = (RESTORED_REPORT_KEY.into(), Some(records::encode(&report, self.topic_id)));
        let members = old.reports.into_keys().filter(|key| key != RESTORED_REPORT_KEY);
        let stale = members.chain(old.read_before.keys().map(InputRead::key));
        let tombstones = stale.chain([PLAN_KEY.into()]).map(|key| (key, None));
        self.post([report].into_iter().chain(tombstones).collect()).await
    }

    /// Fails if anyone else has written the control topic since this last did. With the instances barred, that
    /// is another restore, or a reset that has deleted the topic.
    pub async fn check_alone(&self) -> Result<()> {
        if self.cluster.extent_reaching(&self.control, self.end).await?.end == self.end {
            return Ok(());
        }
        let message = "something else has written the control topic during this restore";
        Err(Error::new(ErrorKind::Topic, message)
            .on_topic(&self.control.topic)
            .advise("Run one restore at a time"))
    }

    async fn post(&mut self, posts: Vec<Post>) -> Result<()> {
        let (mut batch, timestamp) = (Batch::default(), Timestamp::now());
        for (key, value) in &posts {
            let (key, value) = (Some(key.as_bytes()), value.as_deref());
            batch.push(RawRecord { key, value, timestamp, ..Default::default() }, 0);
        }
        let write = async {
            self.producer.get_mut().send(self.control.topic.clone(), batch, true).await?;
            self.producer.get_mut().flush().await
        };
        let ends = timeout(self.config.request_timeout(), write).await.unwrap_or(Ok([].into()))?;
        let failed = || Error::new(ErrorKind::Unavailable, "cannot write to the control topic");
        self.end =
            ends.get(&self.control).ok_or_else(|| failed().on_partition(&self.control))?.offset;
        Ok(())
    }
}
