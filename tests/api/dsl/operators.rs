use std::sync::mpsc;

use millbeck::dsl::{Buffer, FixedKey, Materialized, Table, TimeWindows};
use millbeck::serdes::{Bytes, I64, Nullable, Unit};
use millbeck::{
    DropReason, ErrorKind, ErrorPolicy, Record, Sink, Source, TimestampExtractor, Topic,
};

use super::*;
use crate::topologies::{Counts, assert_mentions, at, counts_store, run, values, vectors};

#[test]
fn peek_for_each_and_a_topic_for_each_record() {
    let (taken, seen) = mpsc::channel();
    let peeked = taken.clone();
    let mut driver = driver(|_, input| {
        let input = input.peek(move |key, _| Ok(peeked.send(key.clone())?));
        input.for_each(move |_, value| Ok(taken.send(value)?));
        input.to(Sink::dynamic(|record| format!("to-{}", record.key)));
    });
    pipe(&mut driver, "in", &[("a", "1", 1), ("b", "2", 1)]);
    assert_eq!(Vec::from_iter(seen.try_iter()), ["a", "1", "b", "2"]);
    assert_eq!([read(&mut driver, "to-a"), read(&mut driver, "to-b")], [["a=1"], ["b=2"]]);
}

#[test]
fn a_closures_error_goes_to_the_policy() {
    let topology = built(Optimization::NONE, |_, input| {
        let numbers = input.map_values(|_, text| Ok(text.parse::<i64>()?)).named("parse");
        numbers
            .with_value_serde(I64)
            .group_by_key()
            .reduce(|a, b| Ok(a / b), "quotients")
            .updates()
            .to("out");
    });
    let topology = topology.unwrap();
    let error =
        TestDriver::new(&topology).unwrap().pipe(&topic("in"), text("k", "x", 1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Processing);
    assert_mentions(&error, &["\"parse\"", "offset 0", "invalid digit"]);

    let mut driver =
        TestDriver::builder(&topology).error_policy(ErrorPolicy::skip()).build().unwrap();
    pipe(&mut driver, "in", &[("k", "12", 1), ("k", "x", 1), ("k", "0", 1), ("k", "4", 1)]);
    assert_eq!(values(driver.read(&Topic::new("out", Utf8, I64)).unwrap()), [12, 3]);
    assert_eq!(driver.take_skipped(), 2);
}

#[test]
fn process_values_keeps_the_keys_in_place() {
    let topology = built(Optimization::NONE, |builder, input| {
        let store = builder.store(counts_store());
        let numbered = input.process_values("number", move |node| {
            run(
                node.attach(&store),
                |counts: &mut Counts, ctx, record: Record<FixedKey<String>, String>| {
                    let number = ctx.store(*counts).get(&record.key)?.unwrap_or(0) + 1;
                    ctx.store(*counts).put(&record.key, &number)?;
                    ctx.forward(record.with_value(number.to_string()))
                },
            )
        });
        numbered.with_value_serde(Utf8).group_by_key().reduce(concat, "all").updates().to("out");
    });
    let topology = topology.unwrap();
    assert!(internals(&topology).1.is_empty());
    let mut driver = TestDriver::new(&topology).unwrap();
    pipe(&mut driver, "in", &[("a", "", 1), ("a", "", 1), ("b", "", 1)]);
    assert_eq!(read(&mut driver, "out"), ["a=1", "a=12", "b=1"]);
}

#[test]
fn each_drop_is_counted_by_its_reason() {
    let mut driver = driver(|builder, _| {
        let groups = builder.stream("nulls", Nullable(Utf8), Nullable(Utf8)).group_by_key();
        _ = (groups.count("all"), groups.windowed_by(TimeWindows::tumbling(ms(10))).count("each"));
    });
    let reasons = [DropReason::NullKey, DropReason::NullValue, DropReason::Late];
    for (key, value, millis, expected) in [
        (Some("k"), Some(""), 10, [0, 0, 0]),
        (None, Some(""), 10, [2, 0, 0]),
        (Some("k"), None, 10, [0, 1, 0]),
        (Some("k"), Some(""), 9, [0, 0, 1]),
    ] {
        let record = Record::new(key.map(String::from), value.map(String::from), at(millis));
        driver.pipe(&Topic::new("nulls", Nullable(Utf8), Nullable(Utf8)), record).unwrap();
        let dropped = driver.take_dropped();
        assert_eq!(reasons.map(|reason| dropped.of(reason)), expected);
        assert_eq!(dropped.total(), expected.iter().sum::<u64>());
    }
}

#[test]
fn a_table_has_its_own_timestamps() {
    let mut driver = driver(|builder, _| {
        let rows =
            Source::topic("rows").timestamps(TimestampExtractor::new(|_, _| Ok(Some(at(77)))));
        builder.table(rows, Utf8, Utf8).updates().to("out");
    });
    pipe(&mut driver, "rows", &[("k", "v", 1)]);
    assert_eq!(driver.read(&topic("out")).unwrap(), [text("k", "v", 77)]);
}

#[test]
fn the_cache_gives_each_key_once_per_commit_unless_it_is_off() {
    let topology = built(Optimization::NONE, |_, input| {
        input.group_by_key().reduce(concat, "cached").updates().to("cached");
        let store = Materialized::named("eager").without_cache().without_changelog().in_memory();
        input.group_by_key().reduce(concat, store).updates().to("eager");
    });
    let topology = topology.unwrap();
    assert_eq!(internals(&topology).0, ["cached"]);
    let mut driver = TestDriver::builder(&topology).manual_commits().build().unwrap();
    pipe(&mut driver, "in", &[("k", "a", 1), ("k", "b", 1)]);
    driver.commit().unwrap();
    assert_eq!(read(&mut driver, "cached"), ["k=ab"]);
    assert_eq!(read(&mut driver, "eager"), ["k=a", "k=ab"]);
}

#[test]
fn duplicates_are_dropped_within_their_span() {
    let mut driver = driver(|_, input| {
        input.deduplicate(ms(10), |_, value| Ok(value.clone()), Utf8, "by-value").to("by-value");
        input.deduplicate(ms(10), |_, _| Ok(()), Unit, "by-key").to("by-key");
    });
    pipe(
        &mut driver,
        "in",
        &[("a", "bc", 100), ("ab", "c", 100), ("a", "x", 101), ("a", "bc", 109), ("a", "bc", 110)],
    );
    assert_eq!(read(&mut driver, "by-value"), ["a=bc", "ab=c", "a=x", "a=bc"]);
    assert_eq!(read(&mut driver, "by-key"), ["a=bc", "ab=c", "a=bc"]);
    assert_eq!(driver.take_dropped().of(DropReason::Duplicate), 3);
}

#[test]
fn a_group_loses_only_the_rows_that_it_was_given() {
    let mut driver = driver(|_, input| {
        let log = |table: Table<String, String>, name: &str| {
            let groups = table.group_by(|_, row| Ok(("all".to_owned(), row)), Utf8, Utf8);
            let (add, subtract) =
                (|sum, row| Ok(format!("{sum}+{row}")), |sum, row| Ok(format!("{sum}-{row}")));
            groups.reduce(add, subtract, name).updates().to(name);
        };
        let store = Materialized::named("sums").value_serde(Utf8);
        let sums = input.group_by_key().aggregate(|| "0".into(), |_, it, sum| Ok(sum + it), store);
        log(sums.suppress_for(ms(10), "held"), "suppressed");
        log(sums, "direct");
    });
    pipe(&mut driver, "in", &[("k", "a", 1), ("l", "b", 11), ("k", "c", 12), ("k", "d", 22)]);
    assert_eq!(read(&mut driver, "direct").last().unwrap(), "all=0a+0b-0a+0ac-0ac+0acd");
    assert_eq!(read(&mut driver, "suppressed").last().unwrap(), "all=0a+0b-0a+0acd");
}

#[test]
fn a_full_buffer_emits_early_or_fails() {
    let holding = |buffer: Buffer| {
        driver(|_, it| it.to_table("t").suppress_for(ms(1000), buffer).updates().to("out"))
    };
    let (large, buffer) = ("x".repeat(400), || Buffer::named("held"));
    let mut driver = holding(buffer().max_bytes(1200).emit_early_when_full());
    pipe(&mut driver, "in", &[("a", &large, 1), ("b", &large, 2)]);
    assert!(read(&mut driver, "out").is_empty());
    pipe(&mut driver, "in", &[("c", &large, 3)]);
    assert_eq!(read(&mut driver, "out"), [format!("a={large}")]);

    for bounded in [buffer().max_records(2), buffer().max_bytes(1200)] {
        let mut driver = holding(bounded);
        pipe(&mut driver, "in", &[("a", &large, 1), ("b", &large, 2)]);
        let error = driver.pipe(&topic("in"), text("c", &large, 3)).unwrap_err();
        assert_mentions(&error, &["\"held\"", "full", "raise the bound"]);
    }
}

#[test]
fn a_buffer_lets_go_of_any_number_at_once() {
    let mut driver =
        driver(|_, it| it.to_table("t").suppress_for(ms(10), "held").updates().to("out"));
    (0..2500).for_each(|key| pipe(&mut driver, "in", &[(&format!("{key:04}"), "", 1)]));
    pipe(&mut driver, "in", &[("last", "", 11)]);
    assert_eq!(read(&mut driver, "out"), Vec::from_iter((0..2500).map(|key| format!("{key:04}="))));
}

#[test]
fn a_foreign_key_subscription_has_javas_hash_of_its_row() {
    let mut driver = driver(|builder, _| {
        let (left, right) =
            (builder.table("left", Utf8, Bytes), builder.table("right", Utf8, Utf8));
        _ = left.left_join_on_foreign_key(
            &right,
            "j",
            |_, _| Ok(Some("f".into())),
            |_, _, _| Ok(()),
        );
    });
    for vector in vectors()["murmur3"].as_array().unwrap() {
        let row = hex::decode(vector["data"].as_str().unwrap()).unwrap();
        driver.pipe(&Topic::new("left", Utf8, Bytes), Record::new("k".into(), row, at(1))).unwrap();
        let sent = driver
            .read(&Topic::new("test-j-subscription-registration-topic", Utf8, Bytes))
            .unwrap();
        assert_eq!(hex::encode(&sent.last().unwrap().value[2..18]), vector["hash"]);
    }
}
