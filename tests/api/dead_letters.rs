use std::time::Duration;

use anyhow::ensure;
use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{Bytes, I32, Nullable, Utf8};
use millbeck::{
    Calls, ErrorKind, ErrorPolicy, Optimization, Reaction, Record, TestDriver, Topic, Topology,
};

use crate::topologies::*;

type Raw = Record<Option<Vec<u8>>, Option<Vec<u8>>>;

fn raw(name: &str) -> Topic<Option<Vec<u8>>, Option<Vec<u8>>> {
    Topic::new(name, Nullable(Bytes), Nullable(Bytes))
}

/// Re-keys numbers, and then fails on all but 1 and 2, and cannot write 2.
fn failing(topic: &str) -> Topology {
    let builder = StreamsBuilder::new();
    let rekeyed =
        builder.stream(topic, Utf8, Nullable(I32)).select_key(|key, _| Ok(key + "-moved"));
    let checked = rekeyed.map_values_async(Calls::up_to(4), async |_, number| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        ensure!(matches!(number, Some(1 | 2)), "boom");
        Ok("x".repeat(if number == Some(2) { 2 << 20 } else { 1 }))
    });
    checked.with_key_serde(Utf8).with_value_serde(Utf8).to("out");
    builder.build(Optimization::default()).unwrap()
}

fn driver(topic: &str, policy: ErrorPolicy) -> TestDriver {
    TestDriver::builder(&failing(topic))
        .error_policy(policy)
        .dead_letter_topic("dlq")
        .build()
        .unwrap()
}

fn number(value: &[u8]) -> Raw {
    Record::new(Some(b"k".into()), Some(value.into()), at(5))
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_is_the_original_record_with_javas_headers() {
    let steps = vectors()["scenarios"]["dead-letter"]["steps"].as_array().unwrap().clone();
    let bytes =
        |hex: &serde_json::Value| hex.as_str().map(|it| hex::decode(it).unwrap_or_default());
    let mut driver = driver("dead-letter.in", ErrorPolicy::dead_letter());
    for step in steps {
        let java = &step["wrote"][0];
        let headers = java["headers"].as_array().unwrap().iter();
        let headers = Vec::from_iter(headers.map(|it| (it[0].as_str().unwrap(), bytes(&it[1]))));
        let input = Record::new(
            bytes(&java["key"]),
            bytes(&java["value"]),
            at(java["timestamp"].as_i64().unwrap()),
        );
        let input = input.with_headers(headers[..1].iter().cloned().collect());
        driver.pipe(&raw("dead-letter.in"), input.clone()).unwrap();
        driver.finish_calls().await.unwrap();

        let [letter] = &driver.read(&raw("dlq")).unwrap()[..] else { panic!("not one letter") };
        assert_eq!(letter.clone().with_headers(input.headers.clone()), input);
        assert_eq!(letter.headers.len(), headers.len());
        for (place, ((name, ours), (javas_name, javas))) in
            letter.headers.iter().zip(&headers).enumerate()
        {
            assert_eq!(name, *javas_name);
            // The exception, its message and its trace are each library's own.
            assert!(
                ours == javas.as_deref() || ((1..4).contains(&place) && ours.is_some()),
                "{name}"
            );
        }
        if headers[2].1.as_deref() == Some(b"boom") {
            assert_eq!(letter.headers.get("__streams.errors.message"), Some(&b"boom"[..]));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn decoding_processing_and_producing_can_each_fail_skip_or_go_to_the_topic() {
    let faults = [
        (ErrorKind::Decode, &[0][..]),
        (ErrorKind::Processing, &[0, 0, 0, 3]),
        (ErrorKind::Produce, &[0, 0, 0, 2]),
    ];
    for (kind, value) in faults {
        for reaction in [Reaction::Stop, Reaction::Skip, Reaction::DeadLetter] {
            let others =
                if reaction == Reaction::Stop { ErrorPolicy::skip() } else { ErrorPolicy::stop() };
            let mut driver = driver("in", others.on(kind, reaction));
            let piped = [value, &[0, 0, 0, 1]]
                .into_iter()
                .try_for_each(|it| driver.pipe(&raw("in"), number(it)));
            let failure = piped.and(driver.finish_calls().await).err().map(|error| error.kind());
            let letters = Vec::from_iter(
                driver.read(&raw("dlq")).unwrap().into_iter().map(|it| it.value.unwrap()),
            );
            assert_eq!(failure, (reaction == Reaction::Stop).then_some(kind));
            assert_eq!(
                letters,
                Vec::from_iter((reaction == Reaction::DeadLetter).then_some(value))
            );
            assert_eq!(driver.read(&raw("out")).unwrap().len(), usize::from(failure.is_none()));
        }
    }
}

#[test]
fn a_record_that_cannot_become_a_dead_letter_is_not_lost() {
    let error = driver("in", ErrorPolicy::dead_letter())
        .pipe(&raw("in"), number(&[0; 1 << 20]))
        .unwrap_err();
    assert_mentions(&error, &["does not decode", "cannot become a dead letter", "too large"]);
    let mut driver = TestDriver::builder(&failing("in"))
        .error_policy(ErrorPolicy::dead_letter())
        .build()
        .unwrap();
    assert_mentions(
        &driver.pipe(&raw("in"), number(&[0])).unwrap_err(),
        &["errors.dead.letter.queue.topic.name"],
    );
}
