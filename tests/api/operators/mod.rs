//! The operators that Kafka Streams lacks, each against a plain model on seeded random input.

mod followed_by;
mod tables;
mod timers;
mod windows;

use std::time::Duration;

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{I64, Utf8};
use millbeck::{Optimization, Record, TestDriver, Topic, Topology};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::topologies::at;

type Number = Record<String, i64>;

fn ms(millis: i64) -> Duration {
    Duration::from_millis(millis as u64)
}

fn numbers(name: &str) -> Topic<String, i64> {
    Topic::new(name, Utf8, I64)
}

fn number(key: &str, value: i64, millis: i64) -> Number {
    Record::new(key.into(), value, at(millis))
}

fn built(wire: impl FnOnce(&StreamsBuilder)) -> Topology {
    let builder = StreamsBuilder::new();
    wire(&builder);
    builder.build(Optimization::NONE).unwrap()
}

fn driver(wire: impl FnOnce(&StreamsBuilder)) -> TestDriver {
    TestDriver::builder(&built(wire)).build().unwrap()
}

fn seeds(count: u64) -> impl Iterator<Item = (u64, StdRng)> {
    (0..count).map(|seed| (seed, StdRng::seed_from_u64(seed)))
}

/// Records of four keys, from time 1 on. Most are a few milliseconds apart, some are out of order, and now
/// and then time jumps.
fn random_records(random: &mut StdRng, count: usize) -> Vec<Number> {
    let mut now = 1;
    let next = |_| {
        now += if random.random_ratio(1, 25) {
            random.random_range(0..200)
        } else {
            random.random_range(0..4)
        };
        let behind = if random.random_ratio(1, 4) { random.random_range(0..25) } else { 0 };
        number(
            &format!("k{}", random.random_range(0..4)),
            random.random_range(0..6),
            (now - behind).max(1),
        )
    };
    (0..count).map(next).collect()
}

#[test]
fn an_id_is_let_through_once_whatever_its_key() {
    for (seed, mut random) in seeds(30) {
        let span = random.random_range(1..40);
        let mut driver = driver(|builder| {
            let ids = builder.stream_from(&numbers("in"));
            ids.deduplicate_across_keys(ms(span), |_, id| Ok(*id), I64, "seen").to("out");
        });
        let mut records = random_records(&mut random, 100);
        records.sort_by_key(|record| record.timestamp);
        let mut expected: Vec<Number> = Vec::new();
        for record in records {
            let repeats = |it: &Number| {
                it.value == record.value && record.timestamp < it.timestamp + ms(span)
            };
            if !expected.iter().any(repeats) {
                expected.push(record.clone());
            }
            driver.pipe(&numbers("in"), record).unwrap();
        }
        assert_eq!(driver.read(&numbers("out")).unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn equal_ids_meet_across_partitions_and_nulls_pass() {
    use millbeck::serdes::Nullable;
    let topic = |name| Topic::new(name, Nullable(Utf8), Nullable(I64));
    let topology = built(|builder| {
        let ids = builder.stream_from(&topic("in"));
        ids.deduplicate_across_keys(ms(100), |_, id| Ok(*id), Nullable(I64), "seen").to("out");
    });
    let mut driver = TestDriver::builder(&topology).partitions(4).build().unwrap();
    let record = |key: Option<&str>, id| Record::new(key.map(String::from), id, at(1));
    let passing = [record(None, Some(7)), record(Some("a"), None), record(Some("a"), None)];
    let repeats = ["a", "b", "c", "d", "e"].map(|key| record(Some(key), Some(7)));
    passing.iter().chain(&repeats).for_each(|it| driver.pipe(&topic("in"), it.clone()).unwrap());
    assert_eq!(driver.read(&topic("out")).unwrap(), passing);
}

/// `docs/formats.md` has these formats. Stored data depends on them.
#[test]
fn the_stored_bytes_stay_as_they_are() {
    use millbeck::dsl::TimeWindows;
    use millbeck::serdes::Bytes;
    use millbeck::{KeyValue, Windows};

    let mut driver = driver(|builder| {
        let input = builder.stream_from(&numbers("in"));
        input.to_table("rows").top(1, |_, score| Ok(("g".to_owned(), *score)), Utf8, "top");
        input.group_by_key().windowed_by(TimeWindows::tumbling(ms(10))).count_distinct(
            |_, id| Ok(*id),
            I64,
            "n",
        );
        input.deduplicate_across_keys(ms(10), |_, id| Ok(*id), I64, "seen").to("out");
        let _ = input.followed_by(&builder.stream_from(&numbers("other")), ms(10), "f");
    });
    driver.pipe(&numbers("in"), number("k", 7, 3)).unwrap();
    let (topology, row) = (driver.topology().clone(), "000000016b000000080000000000000007");
    let ranks = topology.store::<KeyValue<Vec<u8>, Vec<u8>>>("top-ranks").unwrap();
    let ranks = Vec::from_iter(
        driver.store(&ranks).iter().map(|it| <[_; 2]>::from(it.unwrap()).map(hex::encode)),
    );
    assert_eq!(
        ranks,
        [["0000000167006b", "7ffffffffffffff8"], ["0000000167017ffffffffffffff86b", row]]
    );
    let ids = topology.store::<Windows<Vec<u8>, i64>>("n-ids").unwrap();
    assert_eq!(
        driver
            .store(&ids)
            .fetch(&hex::decode("000000016b0000000000000007").unwrap(), at(0))
            .unwrap(),
        Some(1)
    );
    for (topic, value) in
        [("test-seen-repartition", row.to_owned()), ("test-top-repartition", format!("{row}01"))]
    {
        assert_eq!(
            hex::encode(&driver.read(&Topic::new(topic, Bytes, Bytes)).unwrap()[0].value),
            value
        );
    }
    let waiting = driver.read(&Topic::new("test-f-waiting-changelog", Bytes, Bytes)).unwrap();
    let held = "0000000000000003ffffffffffffffff00000000ffffffff00000000ffffffffffffffff000000080000000000000007";
    let expected =
        ["000000016b800000000000000300000000".to_owned(), format!("01{held}000000000000000e")];
    assert_eq!([&waiting[0].key, &waiting[0].value].map(hex::encode), expected);
}
