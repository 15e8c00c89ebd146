//! What other clients write keeps its meaning.

use std::time::Duration;

use millbeck::dsl::{StreamsBuilder, TimeWindows};
use millbeck::serdes::{Bytes, Json, Nullable, Utf8};
use millbeck::{
    ErrorKind, Headers, Optimization, Record, Serde, Source, TimestampExtractor, Timestamped,
    Topology, Windows,
};
use rdkafka::producer::{BaseProducer, Producer};

use crate::bed::*;
use crate::kafka::{Raw, blocking, send};
use crate::topologies::*;

on_both_clusters!(
    time_0_stays_in_the_first_window_through_a_repartition_and_a_restore,
    json_with_the_wrong_framing_is_an_error_that_names_its_place,
);

async fn time_0_stays_in_the_first_window_through_a_repartition_and_a_restore(mut bed: Bed) {
    let ((input, output), builder) = (bed.in_and_out(1).await, StreamsBuilder::new());
    let at_zero = TimestampExtractor::new(|_, _| Ok(Some(at(0))));
    builder
        .stream(Source::topic(&input).timestamps(at_zero), Utf8, Utf8)
        .repartition("moved")
        .group_by_key()
        .windowed_by(TimeWindows::tumbling(Duration::from_secs(1)))
        .count("counts")
        .updates()
        .to(&*output);
    let topology = builder.build(Optimization::NONE).unwrap();
    let store = topology.store::<Windows<String, Timestamped<i64>>>("counts").unwrap();
    for value in 1..=2 {
        bed.produce_keys(&input, 1, 1).await;
        let application = bed.start(&topology).await;
        within(application.drain()).await.unwrap();
        let windows = application.store(&store);
        assert_eq!(
            windows.fetch(&"k0".into(), at(0)).await.unwrap().value,
            Some(Timestamped { value, timestamp: at(0) })
        );
        finish(application).await;
        bed.lose_state();
    }
    // The key ends in the window's start. librdkafka cannot write the time 0, and writes 1.
    let time = i64::from(matches!(bed.cluster, Cluster::Kafka(_)) && client_path() == "librdkafka");
    let results = [1_i64, 2].map(|count| raw("k0\0\0\0\0\0\0\0\0", count.to_be_bytes(), time));
    assert_eq!(bed.records(&output).await, results);
}

async fn json_with_the_wrong_framing_is_an_error_that_names_its_place(bed: Bed) {
    const PLAIN: &[u8] = b"[1,2,3]";
    const FRAMED: &[u8] = b"\0\0\0\0\x07[1,2,3]";
    decodes_only(bed.sibling(), Json::<Vec<i64>>::new(), PLAIN, FRAMED).await;
    #[cfg(feature = "schema-registry")]
    decodes_only(bed, millbeck::registry::JsonSchema::<Vec<i64>>::reader(), FRAMED, PLAIN).await;
}

async fn decodes_only(bed: Bed, serde: impl Serde<Item = Vec<i64>>, right: &[u8], wrong: &[u8]) {
    let (input, builder) = (bed.topic("in", 2).await, StreamsBuilder::new());
    builder.stream(&*input, Utf8, serde).for_each(|_, numbers| {
        anyhow::ensure!(numbers == [1, 2, 3], "it was decoded as {numbers:?}");
        Ok(())
    });
    // Of two partitions, "abc" goes to the second.
    bed.produce(&input, [right, right, wrong].map(|value| raw("abc", value, 1))).await;
    let application = bed.start(&builder.build(Optimization::NONE).unwrap()).await;
    let error = within(application.failed()).await;
    assert_eq!(error.kind(), ErrorKind::Decode);
    assert_mentions(&error, &["Confluent framing", &format!("{input:?}, partition 1, offset 2")]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn null_keys_and_repeated_headers_come_through_under_every_compression() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    let headers: Headers =
        [("h", None), ("h", Some(vec![])), ("h", Some(vec![0xff]))].into_iter().collect();
    let mut written: Vec<Raw> = Vec::new();
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        // librdkafka compresses only a batch that gets smaller by it.
        let value = Some(codec.repeat(500).into_bytes());
        let records: [Raw; 2] = [None, Some(Vec::new())]
            .map(|key| Record::new(key, value.clone(), at(1)).with_headers(headers.clone()));
        written.extend(records.clone());
        let (config, topic) = (bed.broker().config(&[("compression.type", codec)]), input.clone());
        blocking(move || {
            let producer: BaseProducer = config.create().unwrap();
            records.iter().for_each(|record| send(&producer, &topic, record));
            producer.flush(PATIENCE).unwrap();
        })
        .await;
    }
    let mut builder = Topology::builder();
    let source = builder.source(&*input, Nullable(Bytes), Nullable(Bytes));
    let moved = builder.repartition("moved", source, Nullable(Bytes), Nullable(Bytes));
    builder.sink(&*output, moved, Nullable(Bytes), Nullable(Bytes));
    finish(bed.start(&builder.build().unwrap()).await).await;
    assert_eq!(bed.records(&output).await, written);
}
