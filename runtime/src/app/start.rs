//! The steps that a starting instance takes on the cluster. The checks, which only read, come first.
//!
//! They look for a savepoint that is only half restored, topics that are missing or do not fit the topology (`Topics::look`), internal topics that
//! a wrong name would leave behind (`adoption`), lost offsets and deleted internal topics (`losses`),
//! new repartition topics that would send keys to the wrong task (`partitioning`), and rows that the stores'
//! serdes cannot read (`stored_rows`).

use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Error, ErrorKind};
use millbeck_processor::topology::Topology;
use tokio::time::{Instant, timeout_at};

use crate::clients::retry::persist;
use crate::cluster::{Cluster, Member, ProducerSpec, Result};
use crate::config::{Config, Guarantee, control_topic};
use crate::group::{check_not_restoring, losses};
use crate::topics::{Topics, adoption, partitioning, stored_rows};

/// For this long, a topic that was found missing is taken never to have existed. After that, another
/// instance may have created it and committed, and someone may have deleted it.
const FRESH_FOR: Duration = Duration::from_millis(500);

/// Makes the read-only checks that can refuse a start. Nothing is written, so a refused start leaves no
/// trace that would let the next one pass.
pub(crate) async fn admit(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
) -> Result<Topics> {
    if topology.optimization.zip(config.optimization).is_some_and(|(built, set)| built != set) {
        let message = "topology.optimization is not what the topology was built with";
        return Err(Error::new(ErrorKind::Config, message)
            .advise("Pass the `StreamsBuilder` itself to `start`, or `config.optimization()` to its `build`"));
    }
    let mut sinks = topology.sub_topologies().iter().filter_map(|sub| sub.database.as_ref());
    if let Some(sink) = sinks.find(|_| config.guarantee != Guarantee::ExactlyOnce) {
        let message = format!(
            "at least once, the database sink {:?} could be given a result twice",
            sink.name
        );
        return Err(Error::new(ErrorKind::Config, message)
            .advise("Set processing.guarantee=exactly_once_v2"));
    }
    let topics = Topics::look(cluster, topology, config, None).await;
    // Half a restore is also the better explanation for internal topics that do not fit.
    if topics.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Topic) {
        check_not_restoring(cluster, config).await?;
    }
    let topics = topics?;
    adoption::guard(cluster, topology, config, &topics).await?;
    losses::check(cluster, topology, config, &topics).await?;
    partitioning::check_new_repartitions(cluster, topology, config, &topics).await?;
    stored_rows::check(cluster, topology, config, &topics).await?;
    Ok(topics)
}

/// Checks the topics, adjusts or creates the internal ones, and joins the group.
pub(crate) async fn enter(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
) -> Result<(Topics, Arc<dyn Member>)> {
    let deadline = Instant::now() + config.start_timeout;
    let prepare = || async {
        let began = Instant::now();
        let mut topics = admit(cluster, topology, config).await?;
        let creates = topics.missing().next().is_some();
        let is_stale = || creates && began.elapsed() > FRESH_FOR;
        if is_stale() {
            topics = admit(cluster, topology, config).await?;
        }
        topics.lift_retention(cluster).await?;
        topics.create_missing(cluster, config).await?;
        // Kafka cannot check and create in one step, so a topic that has just been lost may now exist, empty.
        if is_stale() {
            losses::check(cluster, topology, config, &topics).await?;
        }
        // Again, because new topics may have got a size limit from the cluster's defaults.
        topics.lift_retention(cluster).await.map(|()| topics)
    };
    let topics = persist(config, prepare).await?;
    let member = cluster.join(&control_topic(config)).await?;
    if let Err(error) = check_transactions(&*member, config, deadline).await {
        member.leave(false).await;
        return Err(error);
    }
    Ok((topics, member))
}

/// Under exactly-once, checks that a transactional producer can be initialized. A broker that cannot do
/// transactions looks like a busy one, so without this check the instance would retry for ever.
async fn check_transactions(member: &dyn Member, config: &Config, deadline: Instant) -> Result<()> {
    if config.guarantee != Guarantee::ExactlyOnce {
        return Ok(());
    }
    let id = format!("{}-{}", config.application_id(), config.environment.fresh_uuid());
    let spec = ProducerSpec { transactional_id: Some(id), ..ProducerSpec::default() };
    let silent =
        || Error::new(ErrorKind::Unavailable, "the brokers have no transaction coordinator");
    let deadline = deadline.max(Instant::now() + config.request_timeout());
    let tried = timeout_at(deadline, persist(config, || member.producer(spec.clone()))).await;
    tried.unwrap_or_else(|_| Err(silent())).map(drop).map_err(|error| {
        error.advise(
            "Exactly-once needs transactions. Either allow them: on fewer than three brokers lower \
             transaction.state.log.replication.factor and transaction.state.log.min.isr, and grant Write on the \
             transactional ids that begin with the application's id. Or set processing.guarantee=at_least_once",
        )
    })
}
