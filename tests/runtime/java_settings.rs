//! What Kafka's built-in classes do, when a configuration names them.

use millbeck::serdes::Utf8;
use millbeck::{
    ConfigBuilder, ErrorKind, ErrorPolicy, Source, Timestamp, TimestampExtractor, Topology,
};

use crate::bed::*;
use crate::topologies::*;

const CONTINUE: &str = "org.apache.kafka.streams.errors.LogAndContinueExceptionHandler";
const FAIL: &str = "org.apache.kafka.streams.errors.LogAndFailExceptionHandler";

/// On a record that does not decode and then one that fails: the dead letters, or what stopped it.
async fn outcome(
    adjust: impl FnOnce(ConfigBuilder, &str) -> ConfigBuilder,
) -> Result<usize, ErrorKind> {
    let bed = Bed::memory();
    let ((input, output), dead) = (bed.in_and_out(1).await, bed.topic("dead", 1).await);
    bed.produce(&input, [raw("k", [0xff], 1), raw("k", "bad", 2), raw("k", "good", 3)]).await;
    let picky = run((), |(), ctx, record: Text| {
        anyhow::ensure!(record.value == "good", "no good");
        ctx.forward(record)
    });
    let application =
        bed.start_with(&through(&input, &output, picky), |it| adjust(it, &dead)).await;
    within(application.drain()).await.map_err(|error| error.kind())?;
    assert_eq!(bed.values(&output).await, ["good"]);
    Ok(bed.records(&dead).await.len())
}

#[tokio::test]
async fn each_handler_decides_about_its_own_kind_of_error() {
    let decode = |it: ConfigBuilder| it.set("default.deserialization.exception.handler", CONTINUE);
    let both = |it| {
        let class = "org.apache.kafka.streams.errors.LogAndContinueProcessingExceptionHandler";
        decode(it).set("processing.exception.handler", class)
    };
    assert_eq!(outcome(|it, dead| it.dead_letter_topic(dead)).await, Err(ErrorKind::Decode));
    assert_eq!(outcome(|it, _| decode(it)).await, Err(ErrorKind::Processing));
    assert_eq!(outcome(|it, _| both(it)).await, Ok(0));
    assert_eq!(outcome(|it, dead| both(it).dead_letter_topic(dead)).await, Ok(2));
    let newer = |it: ConfigBuilder| it.set("deserialization.exception.handler", FAIL);
    assert_eq!(outcome(|it, _| both(newer(it))).await, Err(ErrorKind::Decode));
    assert_eq!(outcome(|it, _| newer(it).error_policy(ErrorPolicy::skip())).await, Ok(0));
    let overridden = outcome(|it, _| newer(it.error_policy(ErrorPolicy::skip()))).await;
    assert_eq!(overridden, Err(ErrorKind::Decode));
}

#[tokio::test]
async fn the_default_extractor_is_for_sources_that_have_none_and_not_for_repartitions() {
    let bed = Bed::memory();
    let ((input, output), own) = (bed.in_and_out(1).await, bed.topic("own", 1).await);
    let mut builder = Topology::builder();
    let with_own = Source::topic(&own).timestamps(TimestampExtractor::record_time());
    for (name, source) in [("plain", Source::topic(&input)), ("own", with_own)] {
        let records = builder.source(source, Utf8, Utf8);
        let moved = builder.repartition(name, records, Utf8, Utf8);
        builder.sink(&*output, moved, Utf8, Utf8);
    }
    bed.produce(&input, [raw("plain", "", 5)]).await;
    bed.produce(&own, [raw("own", "", 5)]).await;
    let (began, class) =
        (Timestamp::now(), "org.apache.kafka.streams.processor.WallclockTimestampExtractor");
    let topology = builder.build().unwrap();
    finish(bed.start_with(&topology, |it| it.set("default.timestamp.extractor", class)).await)
        .await;
    let mut records = bed.records(&output).await;
    records.sort_by_key(|record| record.key.clone());
    assert_eq!(records[0].timestamp, at(5));
    assert!(records[1].timestamp >= began);
}
