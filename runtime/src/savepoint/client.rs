//! The connection through which savepoints are created and restored. It does not join the application's group.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use millbeck_core::{Error, ErrorKind, Fetched, LogPosition, TopicPartition};
use tokio::time::timeout;

use crate::admin::Operator;
use crate::clients;
use crate::clients::retry::persist;
use crate::cluster::{Cluster, Producer, ProducerSpec, Purpose, Result, TopicInfo, read_until};
use crate::config::{Config, control_topic};
use crate::group::Outsider;

/// How many partitions are read at once.
const AT_ONCE: usize = 16;
/// A read fails if none of its partitions advances for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A partition, where to start reading it, and the offset to reach.
pub(super) type Stretch = (TopicPartition, LogPosition, i64);

pub(super) struct Client {
    pub config: Arc<Config>,
    /// For the requests that an instance never makes.
    pub operator: Operator,
    pub cluster: Arc<dyn Cluster>,
}

impl Client {
    pub fn new(config: &Config) -> Result<Self> {
        if config.connector.is_some() {
            return Err(Error::new(
                ErrorKind::Config,
                "savepoints need Kafka, not a `MemoryCluster`",
            ));
        }
        let operator = Operator::new(config.clone());
        let config = operator.config.clone();
        Ok(Self { cluster: clients::connect(&config), config, operator })
    }

    pub fn id(&self) -> &str {
        self.config.application_id()
    }

    /// Describes the topics that exist.
    pub async fn describe(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicInfo>> {
        if topics.is_empty() {
            return Ok(BTreeMap::new());
        }
        persist(&self.config, || self.cluster.describe(topics.clone())).await
    }

    pub async fn producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        let create =
            || clients::outside_producer(&self.config, &self.operator.cluster, spec.clone());
        persist(&self.config, create).await
    }

    /// A writer of the application's control topic, through which its instances coordinate.
    pub async fn outsider(&self) -> Result<Outsider<'_>> {
        let control = control_topic(&self.config);
        let Some(info) = self.describe(vec![control.clone()]).await?.remove(&control) else {
            return Err(
                Error::new(ErrorKind::Topic, "the control topic is gone").on_topic(&control)
            );
        };
        let spec = ProducerSpec { tracks: true, control: true, ..ProducerSpec::default() };
        Ok(Outsider::new(&*self.cluster, &self.config, self.producer(spec).await?, info.id))
    }

    /// A reader of several partitions at a time.
    pub async fn reader(&self, purpose: Purpose) -> Result<Reader> {
        Ok(Reader(self.cluster.consumer(purpose, AT_ONCE).await?))
    }
}

pub(super) struct Reader(Arc<dyn crate::cluster::Consumer>);

impl Reader {
    /// The batches of all `stretches`, each with its stretch's index. A stretch's last batch can go past its end.
    pub fn read(&self, stretches: Vec<Stretch>) -> BoxStream<'static, Result<(usize, Fetched)>> {
        let consumer = self.0.clone();
        let read = move |(index, (at, from, end)): (usize, Stretch)| {
            let tag = move |batch: Result<Fetched>| batch.map(|batch| (index, batch));
            read_until(&*consumer, &at, from, end).map(tag)
        };
        let batches = stream::iter(stretches).enumerate().flat_map_unordered(AT_ONCE, read).boxed();
        let next = |mut batches: BoxStream<'static, _>| async {
            let message = format!("no record has come for {STALL_TIMEOUT:?}");
            let stalled = |_| Some(Err(Error::new(ErrorKind::Unavailable, message)));
            Some((timeout(STALL_TIMEOUT, batches.next()).await.unwrap_or_else(stalled)?, batches))
        };
        stream::unfold(batches, next).boxed()
    }
}
