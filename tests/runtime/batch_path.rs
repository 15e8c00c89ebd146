//! What Millbeck's own client must get right on a real broker, beyond the contract that both paths keep.

use std::time::Duration;

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::Utf8;
use millbeck::{
    ConfigBuilder, ErrorKind, Guarantee, Optimization, Record, Sink, Source, Timestamp,
    TimestampExtractor, Topology,
};
use rdkafka::producer::{BaseProducer, Producer};

use crate::bed::*;
use crate::kafka::{Raw, blocking, send};
use crate::process::java;
use crate::topologies::*;

fn numbered(count: usize, width: usize) -> Vec<Raw> {
    Vec::from_iter((0..count).map(|number| raw("k", format!("{number:width$}"), 1 + number as i64)))
}

fn copying(input: &str, output: impl Into<Sink<String, String>>) -> Topology {
    let mut builder = Topology::builder();
    let source = builder.source(input, Utf8, Utf8);
    let moved = builder.repartition("moved", source, Utf8, Utf8);
    builder.sink(output.into(), moved, Utf8, Utf8);
    builder.build().unwrap()
}

/// These also run on older brokers.
mod on_any_broker {
    use super::*;

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn every_codec_is_written_so_that_the_broker_and_other_clients_read_it() {
        let check = async |(codec, guarantee): (&str, Guarantee)| {
            let (bed, records) = (Bed::kafka(), numbered(3000, 200));
            let (input, output) = bed.in_and_out(1).await;
            bed.produce(&input, records.clone()).await;
            let compressing =
                |config: ConfigBuilder| config.set("compression.type", codec).guarantee(guarantee);
            let stats = finish(bed.start_with(&copying(&input, &*output), compressing).await).await;
            assert!(stats.rollbacks == 0 && bed.records(&output).await == records, "{codec}");
        };
        let cases =
            ["gzip", "snappy", "lz4", "zstd"].into_iter().zip(GUARANTEES.into_iter().cycle());
        futures::future::join_all(cases.map(check)).await;
    }

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn a_batch_over_the_topics_limit_is_split() {
        for guarantee in GUARANTEES {
            let (bed, records) = (Bed::kafka(), numbered(2000, 200));
            let (input, output) = (bed.topic("in", 1).await, bed.name("out"));
            bed.broker().create_topic(&output, 1, &[("max.message.bytes", "3000")]).await;
            bed.produce(&input, records.clone()).await;
            // The limit of a topic that is chosen for each record cannot be known in advance.
            let chosen = output.clone();
            let topology =
                copying(&input, Sink::dynamic(move |_: &Record<String, String>| chosen.clone()));
            let stats =
                finish(bed.start_with(&topology, |config| config.guarantee(guarantee)).await).await;
            assert!(stats.rollbacks == 0 && bed.records(&output).await == records);
        }
    }

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn a_brokers_append_time_replaces_the_records_own() {
        let (bed, before) = (Bed::kafka(), Timestamp::now());
        let (input, output) = (bed.name("in"), bed.topic("out", 1).await);
        bed.broker().create_topic(&input, 1, &[("message.timestamp.type", "LogAppendTime")]).await;
        bed.produce(&input, numbered(10, 1)).await;
        finish(bed.start(&copying(&input, &*output)).await).await;
        let copies = bed.records(&output).await;
        assert!(copies == bed.records(&input).await && copies[9].timestamp >= before);
    }

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn counts_stay_exact_while_instances_come_and_go() {
        let bed = Bed::kafka();
        let (input, output) = bed.in_and_out(4).await;
        let (topology, _) = counting(&input, &output, counts_store());
        let first = bed.start_in("first", &topology, |config| config).await;
        bed.produce_keys(&input, 20, 50).await;
        let second = bed.start_in("second", &topology, |config| config).await;
        await_sharing(&[&first, &second], 4).await;
        bed.produce_keys(&input, 20, 50).await;
        first.close().await.unwrap();
        bed.produce_keys(&input, 20, 50).await;
        finish(second).await;
        bed.assert_counted(&output, 20, 150).await;
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_batch_that_inflates_past_the_limit_is_refused_until_the_limit_is_raised() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    let settings = [
        ("compression.type", "zstd"),
        ("batch.size", "5000000"),
        ("message.max.bytes", "5000000"),
        ("linger.ms", "2000"),
    ];
    let (config, topic) = (bed.broker().config(&settings), input.clone());
    blocking(move || {
        let producer: BaseProducer = config.create().unwrap();
        let record = raw("k", "x".repeat(100_000), 1);
        (0..30).for_each(|_| send(&producer, &topic, &record));
        producer.flush(PATIENCE).unwrap();
    })
    .await;
    let topology = copying(&input, &*output);
    let application =
        bed.start_with(&topology, |config| config.set("fetch.max.batch.bytes", 1 << 20)).await;
    let error = within(application.failed()).await;
    assert_eq!(
        (error.kind(), error.topic(), error.offset()),
        (ErrorKind::Config, Some(&*input), Some(0))
    );
    assert_mentions(&error, &["more than 1048576 bytes", "fetch.max.batch.bytes"]);
    drop(application);

    // The batch is larger than this whole budget, so it is read in parts.
    finish(bed.start_in("second", &topology, |config| config.memory_budget(2 << 20)).await).await;
    assert_eq!(bed.records(&output).await.len(), 30);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_quota_slows_an_application_and_fails_nothing() {
    let (bed, records) = (Bed::kafka(), numbered(700, 1000));
    let (input, output) = bed.in_and_out(1).await;
    // A broker never sends a batch that is larger than the quota's whole window.
    for batch in records.chunks(100) {
        bed.produce(&input, batch.to_vec()).await;
    }
    // A broker lets ten seconds' worth through at once, and then throttles for longer than a request may take.
    for (client, quota) in
        [("producer", "producer_byte_rate=50000"), ("input", "consumer_byte_rate=50000")]
    {
        let mut command = java("org.apache.kafka.tools.ConfigCommand");
        command.args([
            "--bootstrap-server",
            &bed.broker().address,
            "--alter",
            "--add-config",
            quota,
        ]);
        command.args(["--client", &bed.name(client)]);
        assert!(blocking(move || command.output().unwrap()).await.status.success());
    }
    let impatient = |config: ConfigBuilder| {
        config
            .set("producer.request.timeout.ms", 3000)
            .set("consumer.request.timeout.ms", 3000)
            .transaction_timeout(Duration::from_secs(60))
    };
    let topology = through(&input, &output, run((), |(), ctx, record| ctx.forward(record)));
    let stats = finish(bed.start_with(&topology, impatient).await).await;
    assert!(stats.rollbacks == 0 && bed.records(&output).await == records);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_timestamp_of_0_that_librdkafka_has_written_is_read_by_the_batch_path() {
    let mut bed = Bed::kafka();
    let (input, changelog) = (bed.topic("in", 1).await, bed.name("counts-changelog"));
    let builder = StreamsBuilder::new();
    let at_zero = Source::topic(&input).timestamps(TimestampExtractor::new(|_, _| Ok(Some(at(0)))));
    builder
        .stream(at_zero, Utf8, Utf8)
        .group_by_key()
        .count("counts")
        .to_stream()
        .to(&*bed.topic("out", 1).await);
    let topology = builder.build(Optimization::NONE).unwrap();
    for path in ["librdkafka", "batch"] {
        bed.produce_keys(&input, 1, 1).await;
        finish(bed.start_with(&topology, |config| config.set("client.path", path)).await).await;
        bed.lose_state();
    }
    // A count's time is the highest of its records', so the second shows what was restored.
    let logged = bed.records(&changelog).await;
    let logged =
        logged.iter().map(|it| (long(&it.value), it.timestamp.as_millis(), it.headers.len()));
    assert_eq!(Vec::from_iter(logged), [(1, 1, 1), (2, 0, 0)]);
}
