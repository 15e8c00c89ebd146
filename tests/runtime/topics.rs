//! Topics on a real broker: how ours are made and kept, and what happens when any of them changes.

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{I64, Utf8};
use millbeck::{ConfigBuilder, ErrorKind, Optimization, Sink, Topology};

use crate::bed::*;
use crate::topologies::*;
use crate::vectors::from_vector;

fn watchful(config: ConfigBuilder) -> ConfigBuilder {
    config.set("topics.check.interval.ms", 100)
}

fn copying(input: &str, output: &str) -> Topology {
    through(input, output, run((), |(), ctx, record| ctx.forward(record)))
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn sinks_partition_as_java_does_or_as_the_user_says() {
    let (bed, scenario) = (Bed::kafka(), &vectors()["scenarios"]["partitioner"]);
    let (input, default, custom) =
        tokio::join!(bed.topic("in", 1), bed.topic("default", 7), bed.topic("custom", 3));
    let mut builder = Topology::builder();
    let source = builder.source(&*input, Utf8, Utf8);
    builder.sink(&*default, source.clone(), Utf8, Utf8);
    builder.sink(
        Sink::topic(&custom).partitioner(|_, partitions| partitions - 1),
        source,
        Utf8,
        Utf8,
    );
    let steps = scenario["steps"].as_array().unwrap();
    bed.produce(&input, steps.iter().map(|step| from_vector(&step["input"], |text| text.into())))
        .await;
    finish(bed.start(&builder.build().unwrap()).await).await;

    let mut expected = vec![Vec::new(); 7];
    for wrote in steps.iter().map(|step| &step["wrote"][0]) {
        expected[wrote["partition"].as_u64().unwrap() as usize]
            .push(from_vector(wrote, |text| hex::decode(text).unwrap()));
    }
    assert_eq!(bed.broker().partitions(&default).await, expected);
    assert_eq!(
        bed.broker().partitions(&custom).await.iter().map(Vec::len).collect::<Vec<_>>(),
        [0, 0, steps.len()]
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_repartition_matches_the_topic_that_it_joins_and_is_purged() {
    let bed = Bed::kafka();
    let (stream, table, output) =
        tokio::join!(bed.topic("stream", 2), bed.topic("table", 6), bed.topic("out", 1));
    let mut builder = Topology::builder();
    let store = builder.store(counts_store().changelog_config("segment.bytes", "3000000"));
    let source = builder.source(&*stream, Utf8, Utf8);
    let both =
        builder.repartition("moved", source, Utf8, Utf8).merge(builder.source(&*table, Utf8, Utf8));
    let counted = count(&mut builder, both, &store);
    builder.sink(&*output, counted, Utf8, I64);
    tokio::join!(bed.produce_keys(&stream, 1000, 1), bed.produce_keys(&table, 1000, 1));
    let settings = |config: ConfigBuilder| {
        config.set("repartition.purge.interval.ms", 100).set("topic.segment.bytes", 2_000_000)
    };
    let application = bed.start_with(&builder.build().unwrap(), settings).await;
    within(application.drain()).await.unwrap();
    bed.assert_counted(&output, 1000, 2).await;

    let (kafka, repartition) = (bed.broker(), bed.name("moved-repartition"));
    until(async || {
        kafka
            .watermarks(&repartition)
            .await
            .iter()
            .filter(|(start, end)| start == end && *end > 0)
            .count()
            == 6
    })
    .await;
    application.close().await.unwrap();
    let expected = serde_json::json!({"cleanup.policy": "delete", "message.timestamp.type": "CreateTime", "retention.ms": "-1", "segment.bytes": "2000000"});
    assert_eq!(serde_json::json!(kafka.topic_settings(&repartition).await), expected);
    assert_eq!(
        kafka.topic_settings(&bed.name("counts-changelog")).await["segment.bytes"],
        "3000000"
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_changelog_that_would_lose_records_is_refused() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    bed.broker()
        .create_topic(&bed.name("counts-changelog"), 1, &[("cleanup.policy", "delete")])
        .await;
    let (topology, _) = counting(&input, &output, counts_store());
    assert_mentions(
        &bed.try_start(&topology, |config| config).await.unwrap_err(),
        &["cleanup.policy=delete and needs compact", "counts-changelog"],
    );
    let error = bed
        .sibling()
        .try_start(&topology, |config| config.replication_factor(3))
        .await
        .unwrap_err();
    assert_mentions(&error, &["cannot create an internal topic", "replication.factor"]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_stateful_input_that_grows_is_an_error_while_running_and_at_the_next_start() {
    for logged in [true, false] {
        let bed = Bed::kafka();
        let (input, output) = bed.in_and_out(2).await;
        let (topology, _) = counting(
            &input,
            &output,
            if logged { counts_store() } else { counts_store().without_changelog() },
        );
        let application = bed.start_with(&topology, watchful).await;
        bed.produce_keys(&input, 10, 1).await;
        within(application.drain()).await.unwrap();
        bed.broker().grow_topic(&input, 4).await;
        assert_mentions(&within(application.failed()).await, &["from 2 to 4 partitions", &input]);

        bed.produce_keys(&input, 10, 1).await;
        let error = match bed.try_start(&topology, watchful).await {
            Ok(application) => within(application.failed()).await,
            Err(error) => error,
        };
        assert_mentions(&error, &["2 partitions", &format!("{input:?} has 4")]);
        bed.assert_counted(&output, 10, 1).await;
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_failure_that_a_grown_input_has_caused_is_reported_as_that() {
    for is_strict in [false, true] {
        let bed = Bed::kafka();
        let (accounts, payments) = tokio::join!(bed.topic("accounts", 4), bed.topic("payments", 4));
        let builder = StreamsBuilder::new();
        let table = builder.table(&*accounts, Utf8, Utf8);
        let _ = builder.stream(&*payments, Utf8, Utf8).left_join_table(
            &table,
            "paid",
            move |_, _, account| {
                anyhow::ensure!(!is_strict || account.is_some(), "there is no such account");
                Ok(())
            },
        );
        // Neither a commit nor a look at the topics comes before the failure.
        let unwatchful = |config: ConfigBuilder| {
            let config =
                config.set("commit.interval.ms", 300_000).set("topics.check.interval.ms", 300_000);
            // With no check of the keys, it is the joiner that fails.
            if is_strict {
                config.set("partitioners", format!("{payments}:custom"))
            } else {
                config
            }
        };
        bed.produce_keys(&accounts, 200, 1).await;
        let application =
            bed.start_with(&builder.build(Optimization::NONE).unwrap(), unwatchful).await;
        within(application.drain()).await.unwrap();
        bed.broker().grow_topic(&payments, 6).await;
        bed.produce_keys(&payments, 200, 1).await;
        let error = within(application.failed()).await;
        assert_mentions(&error, &["from 4 to 6 partitions", &payments, "savepoint restore"]);
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_stateless_input_that_grows_gets_more_tasks() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(2).await;
    let application = bed.start_with(&copying(&input, &output), watchful).await;
    within(application.drain()).await.unwrap();
    bed.broker().grow_topic(&input, 4).await;
    bed.produce_keys(&input, 40, 1).await;
    until(async || application.tasks().len() == 4).await;
    finish(application).await;
    assert_eq!(bed.records(&output).await.len(), 40);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_topic_that_is_deleted_while_running_is_an_error() {
    for victim in ["in", "counts-changelog"] {
        let bed = Bed::kafka();
        let (input, output) = bed.in_and_out(1).await;
        let application =
            bed.start_with(&counting(&input, &output, counts_store()).0, watchful).await;
        within(application.drain()).await.unwrap();
        bed.broker().delete_topic(&bed.name(victim)).await;
        assert_mentions(&within(application.failed()).await, &["was deleted", &bed.name(victim)]);
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_record_that_the_broker_refuses_stops_the_application_and_is_not_lost() {
    for guarantee in GUARANTEES {
        let bed = Bed::kafka();
        let (input, output) = (bed.topic("in", 1).await, bed.name("out"));
        bed.broker().create_topic(&output, 1, &[("max.message.bytes", "2000")]).await;
        bed.produce(&input, [raw("k", "x".repeat(5000), 1)]).await;
        let application =
            bed.start_with(&copying(&input, &output), |config| config.guarantee(guarantee)).await;
        let error = within(application.drain()).await.unwrap_err();
        assert_eq!((error.kind(), error.topic()), (ErrorKind::Produce, Some(&*output)));
        assert_mentions(&error, &["5001 bytes", "max.message.bytes is 2000"]);
        assert!(bed.broker().committed(&bed.id, &input).await.0 <= Some(0));
    }
}
