//! The steps on the cluster with which an instance starts: first those that only read.

use std::sync::Arc;
use std::time::Duration;

use millbeck_processor::topology::Topology;
use tokio::time::{Instant, sleep};

use crate::adoption;
use crate::cluster::{Cluster, Member, Result, is_transient};
use crate::config::Config;
use crate::layout::control_topic;
use crate::topics::Topics;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Tries again after faults that pass, for about `start.timeout.ms`.
pub(crate) async fn persist<T, F: Future<Output = Result<T>>>(
    config: &Config,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let deadline = Instant::now() + config.start_timeout;
    loop {
        match attempt().await {
            Err(error) if is_transient(&error) && Instant::now() < deadline => {
                tracing::debug!("trying again: {error}")
            }
            outcome => return outcome,
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Makes every check that can refuse a start. It writes nothing, so the next start is refused too.
pub(crate) async fn admit(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
) -> Result<Topics> {
    let topics = Topics::look(cluster, topology, config, None).await?;
    adoption::guard(cluster, topology, config, &topics).await?;
    Ok(topics)
}

/// Checks the topics, creates the internal ones that are missing, and joins the group.
pub(crate) async fn enter(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
) -> Result<(Topics, Arc<dyn Member>)> {
    let prepare = || async {
        let mut topics = admit(cluster, topology, config).await?;
        topics.create_missing(cluster).await.map(|()| topics)
    };
    let topics = persist(config, prepare).await?;
    Ok((topics, cluster.join(&control_topic(config)).await?))
}
