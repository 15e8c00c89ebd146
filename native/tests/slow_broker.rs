//! Requests that are given up before a slow broker is ready for them.

use std::time::Duration;

use millbeck_native::describe_group;
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;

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
