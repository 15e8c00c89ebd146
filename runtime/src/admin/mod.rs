//! Inspects and resets an application from outside, without its topology. The command-line tool is built on
//! this.
//!
//! `Operator` is the entry point. `status` reports instances and lags, and `task_time` each task's stream
//! time. `reset` moves offsets and deletes the internal topics, which `owned_topics` identifies.

mod owned_topics;
mod reset;
mod status;
mod task_time;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, TopicPartition};

pub use self::owned_topics::Spared;
pub use self::reset::{Move, Plan, Reset, Target};
pub use self::status::{Input, Status};
pub use self::task_time::{Partition, TaskTime};
use crate::clients::kafka::Connection;
use crate::cluster::{Cluster, Result};
use crate::config::Config;

/// A progress callback, which gets the number of steps done and the total.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// An administrative client for one `application.id`. It does not join the group.
pub struct Operator {
    pub(crate) config: Arc<Config>,
    pub(crate) cluster: Arc<Connection>,
}

impl Operator {
    /// Creates an operator, which connects on its first request.
    pub fn new(config: Config) -> Self {
        let config = Arc::new(config.for_this_runtime());
        Self { cluster: Arc::new(Connection::new(&config)), config }
    }

    pub(crate) fn id(&self) -> &str {
        self.config.application_id()
    }

    pub(crate) fn unknown(&self) -> Error {
        let message = format!("the cluster has nothing of an application {:?}", self.id());
        Error::new(ErrorKind::Config, message).advise("Check its application.id and the broker")
    }

    /// All partitions of `topics`, skipping the topics that do not exist.
    async fn partitions(&self, topics: &BTreeSet<String>) -> Result<Vec<TopicPartition>> {
        let found = match topics.is_empty() {
            true => BTreeMap::new(),
            false => self.cluster.describe(topics.iter().cloned().collect()).await?,
        };
        let partitions = found.iter().flat_map(|(topic, info)| {
            (0..info.partitions).map(move |partition| TopicPartition::new(&**topic, partition))
        });
        Ok(partitions.collect())
    }
}
