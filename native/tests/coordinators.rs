//! Requests to a coordinator that is slow or has moved, on which librdkafka can end the process.

use std::time::Duration;

use millbeck_native::{describe_group, group_offsets};
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaErrorCode, RDKafkaRespErr};

/// The process aborts if the coordinator comes within reach just after librdkafka's own timeout.
#[test]
fn a_coordinator_that_is_found_too_late_ends_only_the_request() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.broker_round_trip_time(1, Duration::from_millis(100)).unwrap();
    let mut config = ClientConfig::new();
    let consumer: BaseConsumer =
        config.set("bootstrap.servers", cluster.bootstrap_servers()).create().unwrap();
    for attempt in 0..50 {
        let group = format!("group-{attempt}");
        drop(describe_group(consumer.client(), &group, Duration::from_millis(20)));
    }
}

#[test]
fn a_coordinator_that_has_moved_ends_only_the_request() {
    let (cluster, mut config) = (MockCluster::new(1).unwrap(), ClientConfig::new());
    let moved = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_COORDINATOR;
    cluster.request_errors(RDKafkaApiKey::OffsetFetch, &[moved]);
    let ask = |config: &ClientConfig| {
        let consumer: BaseConsumer = config.create().unwrap();
        group_offsets(&consumer, "other", Duration::from_secs(60)).unwrap_err().0
    };
    let groupless = ask(config.set("bootstrap.servers", cluster.bootstrap_servers()));
    assert_eq!(groupless, RDKafkaErrorCode::InvalidArgument);
    assert_eq!(ask(config.set("group.id", "own")), RDKafkaErrorCode::NotCoordinator);
}
