//! Stores that get their first rows from iterators.

use std::future::pending;

use millbeck::dsl::StreamsBuilder;
use millbeck::savepoint::{Restore, Seed};
use millbeck::serdes::Utf8;
use millbeck::{KeyValue, Optimization, Timestamped, partition_for_key};

use super::*;
use crate::topologies::*;

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_application_starts_on_rows_from_iterators() {
    let bed = Bed::kafka();
    let input = bed.topic("in", 3).await;
    bed.produce_keys(&input, 30, 2).await;
    let builder = StreamsBuilder::new();
    let stream = builder.stream(&*input, Utf8, Utf8);
    let _ =
        (stream.group_by_key().count("near"), stream.group_by(|key, _| Ok(key), Utf8).count("far"));
    let (topology, config) =
        (builder.build(Optimization::NONE).unwrap(), bed.config().build().unwrap());
    let [near, far] = ["near", "far"]
        .map(|name| topology.store::<KeyValue<String, Timestamped<i64>>>(name).unwrap());
    let all = |value, millis| {
        (0..30).map(move |key| (format!("k{key}"), Timestamped { value, timestamp: at(millis) }))
    };
    let begin = async || sendable(Seed::new(&topology, &config, &folder(&bed))).await.unwrap();

    let refusal = begin().await.fill(&near, all(1, 5).chain(all(1, -5))).await.unwrap_err();
    assert_mentions(&refusal, &["row 30", "\"near\"", "negative"]);
    let foreign = counting(&input, "out", counts_store()).1;
    assert_mentions(
        &begin().await.fill(&foreign, []).await.unwrap_err(),
        &["\"counts\" is not one of"],
    );

    let seed = begin().await.fill(&near, all(7, 5).chain(all(100, 5))).await.unwrap();
    let savepoint = sendable(seed.fill(&far, all(500, 5))).await.unwrap().finish().await.unwrap();
    assert_eq!(bed.broker().topics(&bed.name("")).await, [&*input]);
    restore(&bed, &savepoint, Restore::new()).await.unwrap();
    assert!(bed.records(&bed.name("far-changelog")).await.iter().all(|it| it.timestamp == at(5)));
    finish(bed.start(&topology).await).await;
    assert_eq!(rows(&bed, "near").await, even_rows(30, 102));
    assert_eq!(rows(&bed, "far").await, even_rows(30, 502));

    // As from a producer with another partitioner.
    let elsewhere = (partition_for_key(b"k0", 3) + 1) % 3;
    bed.broker().produce_to(&input, Some(elsewhere as i32), vec![raw("k0", "", 1000)]).await;
    let run =
        async { bed.try_start(&topology, |config| config).await?.run_until(pending::<()>()).await };
    assert_mentions(&within(run).await.unwrap_err(), &["another partitioner", &input]);
}
