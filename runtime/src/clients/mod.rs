//! The implementations of the traits in `cluster`. `kafka` uses librdkafka. `batch` moves records and offsets with
//! Millbeck's own client, and leaves the rest to `kafka`. `memory` is an in-process cluster for tests.
//!
//! `contract` runs the same tests against all three, and `retry` has helpers for retrying after transient
//! errors.

pub(crate) mod batch;
#[cfg(test)]
mod contract;
pub(crate) mod kafka;
pub(crate) mod memory;
pub(crate) mod retry;

use std::sync::Arc;

use tokio::sync::watch;

use crate::cluster::{Cluster, Producer, ProducerSpec, Result};
use crate::config::{ClientPath, Config, ConfigBuilder, Connector};

/// A connection to Kafka, unless the settings name another cluster.
pub(crate) fn connect(config: &Arc<Config>) -> Arc<dyn Cluster> {
    if let Some(connector) = &config.connector {
        return connector.connect(config);
    }
    let librdkafka = Arc::new(kafka::Connection::new(config));
    match &config.client_path {
        ClientPath::Batch => {
            tracing::info!("records take the batch path");
            Arc::new(batch::Connection::new(config, librdkafka, Arc::new(batch::start_thread)))
        }
        ClientPath::Librdkafka { because } => {
            tracing::info!("records take the librdkafka path, because of {because}");
            librdkafka
        }
    }
}

/// A producer on the configured path that belongs to no member of the group, and so cannot commit offsets.
pub(crate) async fn outside_producer(
    config: &Arc<Config>,
    librdkafka: &Arc<kafka::Connection>,
    spec: ProducerSpec,
) -> Result<Box<dyn Producer>> {
    if !matches!(config.client_path, ClientPath::Batch) {
        return librdkafka.outside_producer(spec).await;
    }
    let batch = batch::Connection::new(config, librdkafka.clone(), Arc::new(batch::start_thread));
    batch.producers(watch::channel(Default::default()).1).create(spec).await
}

impl Connector for memory::MemoryCluster {
    fn connect(&self, config: &Arc<Config>) -> Arc<dyn Cluster> {
        Arc::new(memory::Connection::new(self, config))
    }
}

impl ConfigBuilder {
    /// Runs on an in-memory cluster rather than on Kafka. Unless `state.dir` is set, the state goes
    /// to a temporary directory that is deleted on close.
    pub fn memory_cluster(self, cluster: &memory::MemoryCluster) -> Self {
        self.connector(Arc::new(cluster.clone()))
    }
}
