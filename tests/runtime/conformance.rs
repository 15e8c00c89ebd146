//! The conformance cases through whole applications.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use millbeck::{Application, Optimization, Record, Topology};
use millbeck_conformance::{Case, Input, Text, build, committed_cases};

use crate::bed::{Bed, finish, within};
use crate::topologies::at;

/// Values and timestamps, by topic and key.
type PerKey = BTreeMap<(String, Text), Vec<(Text, i64)>>;

fn expected(case: &Case) -> PerKey {
    let mut expected = PerKey::new();
    for (topic, outputs) in &case.expect.as_ref().unwrap().outputs {
        for (key, value, millis, _) in outputs.iter().cloned() {
            expected.entry((topic.clone(), key)).or_default().push((value, millis));
        }
    }
    expected
}

async fn produce(bed: &Bed, (topic, key, value, millis): &Input) {
    let bytes = |text: &Text| text.clone().map(String::into_bytes);
    bed.produce(&bed.name(topic), [Record::new(bytes(key), bytes(value), at(*millis))]).await;
}

async fn start(bed: &Bed, topology: &Topology) -> Application {
    bed.start_with(topology, |config| config.record_cache(false)).await
}

/// With `restart`, the middle input is produced while nothing runs and no state is on disk.
async fn run(mut bed: Bed, case: &Case, optimization: Optimization, restart: bool) {
    let built = build(case, &bed.name(""), optimization).unwrap();
    for topic in case.steps.iter().filter_map(|step| step["topic"].as_str()) {
        bed.topic(topic, 1).await;
    }
    let mut application = start(&bed, &built.topology).await;
    for (index, input) in case.inputs.iter().enumerate() {
        if restart && index == case.inputs.len() / 2 {
            finish(application).await;
            bed.lose_state();
            produce(&bed, input).await;
            application = start(&bed, &built.topology).await;
        } else {
            produce(&bed, input).await;
        }
        within(application.drain()).await.unwrap_or_else(|error| panic!("{}: {error}", case.name));
    }
    finish(application).await;

    let (mut found, text) =
        (PerKey::new(), |bytes: Option<_>| bytes.map(|it| String::from_utf8(it).unwrap()));
    for sink in built.sinks {
        for Record { key, value, timestamp, .. } in bed.records(&bed.name(&sink)).await {
            found
                .entry((sink.clone(), text(key)))
                .or_default()
                .push((text(value), timestamp.as_millis()));
        }
    }
    assert_eq!(found, expected(case), "{}", case.name);
}

async fn all_in_memory(optimization: Optimization, restart: bool) {
    let runs = stream::iter(committed_cases().unwrap());
    runs.for_each_concurrent(64, async |case| {
        run(Bed::memory(), &case, optimization, restart).await
    })
    .await;
}

#[tokio::test]
async fn in_memory() {
    all_in_memory(Optimization::NONE, false).await;
}

#[tokio::test]
async fn in_memory_optimized() {
    all_in_memory(Optimization::ALL, false).await;
}

#[tokio::test]
async fn in_memory_with_a_restart() {
    all_in_memory(Optimization::NONE, true).await;
}

#[tokio::test]
async fn in_memory_optimized_with_a_restart() {
    all_in_memory(Optimization::ALL, true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn two_of_each_family_on_kafka_with_a_restart() {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    // librdkafka cannot produce an input with a timestamp of 0.
    let usable =
        |case: &Case| case.inputs.iter().all(|input| input.3 > 0) && !expected(case).is_empty();
    for case in committed_cases().unwrap().into_iter().filter(usable) {
        families.entry(case.family.clone()).or_default().push(case);
    }
    assert_eq!(families.len(), 13);
    let optimizations = [Optimization::NONE, Optimization::ALL];
    let runs = families.values().flat_map(|cases| cases[..2].iter().zip(optimizations));
    let each = async |(case, optimization)| run(Bed::kafka(), case, optimization, true).await;
    stream::iter(runs).for_each_concurrent(8, each).await;
}
