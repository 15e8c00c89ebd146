//! The short forms of the API, and the hook around processors.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{Bytes, I64, Utf8};
use millbeck::{CallKind, Optimization, StoreBuilder, TestDriver, Topology};

use crate::topologies::{assert_mentions, at, text, topic};

#[test]
fn stores_take_every_form_of_a_key() {
    let (mut builder, span) = (Topology::builder(), Duration::from_secs(1));
    let plain = builder.store(StoreBuilder::key_value("plain", Utf8, I64));
    let windows = builder.store(StoreBuilder::window("windows", Utf8, I64, span, span));
    let sessions = builder.store(StoreBuilder::session("sessions", Bytes, I64, span));
    let versions = builder.store(StoreBuilder::versioned("versions", Utf8, I64, span));
    let input = builder.source_from(&topic("in"));
    builder.processor("put", input).build_fn::<_, ()>(
        (&plain, &windows, &sessions, &versions),
        |ctx, stores, it| {
            let key: &str = &it.key;
            ctx.store(stores.0).put(key, &1)?;
            ctx.store(stores.1).put(key, at(0), &2)?;
            ctx.store(stores.2).put(key.as_bytes(), at(0), at(0), &3)?;
            ctx.store(stores.3).put(key, at(0), &4).map(drop)
        },
    );
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    driver.pipe(&topic("in"), text("a", "", 0)).unwrap();

    let (mut owned, store) = (String::from("a"), driver.store(&plain));
    let found = [
        store.get("a"),
        store.get(&"a".into()),
        store.get(&owned),
        store.get(&Arc::new(owned.clone())),
        store.get(&mut owned),
    ];
    assert_eq!(found.map(Result::unwrap), [Some(1); 5]);
    assert_eq!(driver.store(&windows).fetch("a", at(0)).unwrap(), Some(2));
    assert_eq!(driver.store(&sessions).fetch(&b"a".to_vec(), at(0), at(0)).unwrap(), Some(3));
    assert_eq!(driver.store(&versions).get("a").unwrap().unwrap().value, 4);
}

#[tokio::test]
async fn a_builder_and_its_streams_can_be_held_across_an_await() {
    let built = tokio::spawn(async {
        let builder = StreamsBuilder::new();
        let (split, table) =
            (builder.stream_from(&topic("in")).split(), builder.table_from(&topic("rows")));
        let (borrowed, cogroup) =
            (&builder, table.updates().group_by_key().cogroup(|_, _, n: i64| Ok(n)));
        tokio::task::yield_now().await;
        drop(cogroup);
        split.otherwise().merge(&borrowed.stream_from(&topic("more"))).to("out");
        builder.build(Optimization::NONE)
    });
    assert_mentions(&built.await.unwrap().unwrap().describe(), &["out-sink"]);
}

fn filtering_and_counting() -> Topology {
    let builder = StreamsBuilder::new();
    let passes = |_: &String, value: &String| {
        if value == "bad" { anyhow::bail!("it is bad") } else { Ok(true) }
    };
    builder.stream_from(&topic("in")).filter(passes).group_by_key().count("counts");
    builder.build(Optimization::NONE).unwrap()
}

#[test]
fn a_wrapper_is_around_every_call_and_hides_no_error() {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let log = calls.clone();
    let driver = TestDriver::builder(&filtering_and_counting()).processor_wrapper(move |call| {
        let seen = (call.node.to_owned(), call.kind, call.origin.map(|it| it.offset));
        let outcome = call.run();
        log.lock().unwrap().push((seen, outcome.succeeded()));
        outcome
    });
    let mut driver = driver.build().unwrap();
    driver.pipe(&topic("in"), text("a", "good", 1)).unwrap();
    assert_mentions(&driver.pipe(&topic("in"), text("a", "bad", 1)).unwrap_err(), &["it is bad"]);
    let call =
        |node: &str, kind, offset, succeeded| ((node.to_owned(), kind, Some(offset)), succeeded);
    let expected = [
        call("counts", CallKind::Record, 0, true),
        call("filter", CallKind::Record, 0, true),
        call("counts", CallKind::StoreChange, 0, true),
        call("filter", CallKind::Record, 1, false),
    ];
    assert_eq!(*calls.lock().unwrap(), expected);
}

#[test]
fn a_panic_in_a_wrapper_is_an_error_of_its_node() {
    let driver =
        TestDriver::builder(&filtering_and_counting()).processor_wrapper(|_| panic!("the wrapper"));
    let error = driver.build().unwrap().pipe(&topic("in"), text("a", "good", 1)).unwrap_err();
    assert_mentions(&error, &["\"filter\"", "the wrapper"]);
}

#[test]
fn a_read_with_the_wrong_serdes_leaves_the_records_to_be_read_again() {
    let builder = StreamsBuilder::new();
    builder.stream("in", Utf8, Utf8).to("out");
    let mut driver = TestDriver::new(&builder.build(Optimization::NONE).unwrap()).unwrap();
    let records = [text("a", "8 bytes!", 1), text("b", "short", 2)];
    records.iter().for_each(|record| driver.pipe(&topic("in"), record.clone()).unwrap());
    let error = driver.read(&millbeck::Topic::new("out", Utf8, I64)).unwrap_err();
    assert_eq!(error.kind(), millbeck::ErrorKind::Decode);
    assert_eq!(driver.read(&topic("out")).unwrap(), records);
    assert_eq!(driver.read(&topic("out")).unwrap(), []);
}
