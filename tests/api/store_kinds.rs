//! What the typed faces add to each kind of store: changes, cursors, expiry and refusals.

use std::fmt::Debug;
use std::time::Duration;

use millbeck::serdes::{I64, Ignore, Nullable, Utf8};
use millbeck::{
    Context, DropReason, Every, Node, Placement, Processor, Record, Result, RowKind, StoreBuilder,
    TestDriver, Timestamp, Timestamped, Topic, Topology, Ttl, Windowed,
};

use crate::topologies::*;

const TEN: Duration = Duration::from_millis(10);
const HUNDRED: Duration = Duration::from_millis(100);

type Lines = millbeck::Windows<String, String>;
type Write<S> = fn(&mut <S as millbeck::StoreKind>::View<'_>, &Text) -> Result<()>;

/// Writes each input to a store, and forwards a line for each change.
struct Watch<S: RowKind>(S, Write<S>);

impl<S: RowKind<RowKey: Debug, Value: Debug>> Processor for Watch<S> {
    type In = Text;
    type Out = Text;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        ctx.on_change(self.0, |_, ctx, change| {
            let line = format!("{:?} {:?}>{:?}", change.key, change.value.old, change.value.new);
            let line = line.replace("Timestamp(", "(").replace('"', "");
            ctx.forward(change.with_key(String::new()).with_value(line))
        })
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Text) -> Result<()> {
        self.1(&mut ctx.store(self.0), &record)
    }
}

fn watch<S: RowKind<RowKey: Debug, Value: Debug> + Sync>(
    store: StoreBuilder<S>,
    write: Write<S>,
) -> (TestDriver, millbeck::Store<S>) {
    let mut builder = Topology::builder();
    let (store, source) = (builder.store(store), builder.source("in", Utf8, Utf8));
    let mut node = builder.processor("watch", source);
    let handle = node.attach(&store);
    let lines = node.build(move || Watch(handle, write));
    builder.sink("out", lines, Utf8, Utf8);
    (TestDriver::builder(&builder.build().unwrap()).manual_commits().build().unwrap(), store)
}

fn pipe(driver: &mut TestDriver, records: &[(&str, &str, i64)]) -> Vec<String> {
    for &(key, value, millis) in records {
        driver.pipe(&topic("in"), text(key, value, millis)).unwrap();
    }
    values(driver.read(&topic("out")).unwrap())
}

fn commit(driver: &mut TestDriver) -> Vec<String> {
    driver.commit().unwrap();
    pipe(driver, &[])
}

fn window_start(record: &Text) -> Timestamp {
    at(record.timestamp.as_millis() / 10 * 10)
}

#[test]
fn a_cache_gives_one_change_for_each_window_but_none_holds_back_duplicates() {
    let cached = || StoreBuilder::window("s", Utf8, Utf8, TEN, HUNDRED).with_cache();
    let put: Write<Lines> = |store, it| store.put(&it.key, window_start(it), &it.value);
    let records = [("a", "1", 11), ("a", "2", 25), ("a", "3", 12)];
    let (mut driver, _) = watch::<Lines>(cached(), put);
    assert_eq!(pipe(&mut driver, &records), [""; 0]);
    assert_eq!(
        commit(&mut driver),
        [
            "Windowed { key: a, start: (20), end: (30) } None>Some(2)",
            "Windowed { key: a, start: (10), end: (20) } None>Some(3)"
        ]
    );
    let (mut driver, store) = watch::<Lines>(cached().with_duplicates(), put);
    assert_eq!(pipe(&mut driver, &records).len(), 3);
    let (mut windows, key) = (driver.store(&store), "a".to_owned());
    assert_eq!(windows.fetch(&key, at(10)).unwrap().unwrap(), "3");
    windows.delete(&key, at(10)).unwrap();
    assert_eq!(
        windows.fetch_range(&key, ..).map(Result::unwrap).collect::<Vec<_>>(),
        [(at(20), "2".into())]
    );
}

#[test]
fn a_cache_holds_sessions_and_timestamped_values() {
    let sessions = StoreBuilder::session("s", Utf8, Utf8, HUNDRED).with_cache();
    let (mut driver, _) = watch(sessions, |store, it| {
        store.delete(&it.key, at(1), it.timestamp - Duration::from_millis(1))?;
        store.put(&it.key, at(1), it.timestamp, &it.value)
    });
    pipe(&mut driver, &[("a", "x", 2), ("a", "y", 3)]);
    assert_eq!(commit(&mut driver), ["Windowed { key: a, start: (1), end: (3) } None>Some(y)"]);

    let stamped = StoreBuilder::timestamped_key_value("s", Utf8, Utf8).with_cache();
    let (mut driver, _) = watch(stamped, |store, it| {
        store.put(&it.key, &Timestamped { value: it.value.clone(), timestamp: at(7) })
    });
    pipe(&mut driver, &[("a", "x", 2), ("a", "y", 3)]);
    assert_eq!(commit(&mut driver), ["a None>Some(Timestamped { value: y, timestamp: (7) })"]);
}

#[test]
fn a_key_expires_by_stream_time_counted_from_its_last_write() {
    let store = StoreBuilder::key_value("s", Utf8, Utf8).ttl(Ttl::stream_time(HUNDRED));
    let (mut driver, store) = watch(store, |store, it| store.put(&it.key, &it.value));
    let keys = |driver: &mut TestDriver| {
        driver.store(&store).iter().map(|row| row.unwrap().0).collect::<Vec<_>>()
    };
    // A late record's write lives as long as any other.
    pipe(&mut driver, &[("a", "1", 1000), ("b", "2", 1001), ("late", "3", 5), ("c", "4", 1099)]);
    driver.advance_wall_clock(Duration::from_secs(3600)).unwrap();
    assert_eq!(keys(&mut driver), ["a", "b", "c", "late"]);
    assert_eq!(pipe(&mut driver, &[("c", "5", 1100)]), ["c Some(4)>Some(5)", "a Some(1)>None"]);
    // They are invisible at once, and deleted within a tenth of the TTL.
    assert_eq!(pipe(&mut driver, &[("c", "6", 1101)]), ["c Some(5)>Some(6)"]);
    assert_eq!(driver.store(&store).get(&"b".into()).unwrap(), None);
    assert_eq!(keys(&mut driver), ["c"]);
    assert_eq!(
        pipe(&mut driver, &[("c", "7", 1110)])[1..],
        ["b Some(2)>None", "late Some(3)>None"]
    );
    assert_eq!(
        pipe(&mut driver, &[("end", "8", i64::MAX)]),
        ["end None>Some(8)", "c Some(7)>None"]
    );
}

#[test]
fn keys_expire_by_the_wall_clock_in_as_many_slices_as_it_takes() {
    let store = StoreBuilder::key_value("s", I64, Utf8).ttl(Ttl::wall_clock(HUNDRED));
    let (mut driver, store) =
        watch(store, |store, it| (0..5000).try_for_each(|key| store.put(&key, &it.value)));
    assert_eq!(pipe(&mut driver, &[("", "v", 1)]).len(), 5000);
    driver.advance_wall_clock(Duration::from_millis(99)).unwrap();
    driver.store(&store).put(&7, &"kept".into()).unwrap();
    assert_eq!(commit(&mut driver), ["7 Some(v)>Some(kept)"]);
    driver.advance_wall_clock(TEN).unwrap();
    assert_eq!(pipe(&mut driver, &[]).len(), 4999);
    assert_eq!(driver.store(&store).iter().count(), 1);
}

#[test]
fn a_write_past_the_retention_is_dropped_and_counted_and_no_time_overflows() {
    let (mut driver, store) = driver_with(StoreBuilder::window("s", Utf8, I64, TEN, HUNDRED));
    let (mut windows, key) = (driver.store(&store), "a".to_owned());
    for start in [i64::MIN, -5, 0, 99, -1, i64::MAX, 1000] {
        windows.put(&key, at(start), &start).unwrap();
    }
    let last = Windowed { key: key.clone(), start: Timestamp::MAX, end: Timestamp::MAX };
    assert_eq!(windows.iter().map(Result::unwrap).collect::<Vec<_>>(), [(last, i64::MAX)]);
    assert_eq!(windows.fetch_range(&key, ..Timestamp::MAX).count(), 0);
    assert_eq!(
        (driver.take_dropped().of(DropReason::Expired), driver.take_dropped().total()),
        (2, 0)
    );

    let (mut driver, store) = driver_with(StoreBuilder::versioned("s", Utf8, I64, Duration::MAX));
    let mut versions = driver.store(&store);
    assert_eq!(versions.put(&key, Timestamp::MAX, &2).unwrap(), Placement::Latest);
    assert_eq!(versions.put(&key, at(0), &1).unwrap(), Placement::Until(Timestamp::MAX));
    assert_eq!(versions.delete(&key, Timestamp::MAX).unwrap(), Placement::Latest);
    let found = versions.get_as_of(&key, at(5)).unwrap().unwrap();
    assert_eq!((found.value, found.valid_from, found.valid_to), (1, at(0), Some(Timestamp::MAX)));
    assert_eq!(versions.get_as_of(&key, Timestamp::MAX).unwrap(), None);
}

#[test]
fn a_write_that_the_changelog_could_not_hold_changes_nothing() {
    let (key, large) = ("k".to_owned(), "v".repeat(1 << 20));
    let refused = |error: anyhow::Error| {
        assert_mentions(&error, &["test-s-changelog", "1048773 bytes", "the limit is 1048576"])
    };
    let (mut driver, store) = driver_with(StoreBuilder::window("s", Utf8, Utf8, TEN, HUNDRED));
    refused(driver.store(&store).put(&key, at(1), &large).unwrap_err());
    assert_eq!(driver.store(&store).iter().count(), 0);

    let (mut driver, store) = driver_with(StoreBuilder::session("s", Utf8, Utf8, HUNDRED));
    refused(driver.store(&store).put(&key, at(1), at(1), &large).unwrap_err());
    assert_mentions(
        &driver.store(&store).put(&key, at(2), at(1), &key).unwrap_err(),
        &["start at 2"],
    );
    assert_eq!(driver.store(&store).iter().count(), 0);

    let (mut driver, store) = driver_with(StoreBuilder::versioned("s", Utf8, Utf8, HUNDRED));
    refused(driver.store(&store).put(&key, at(1), &large).unwrap_err());
    assert_mentions(&driver.store(&store).put(&key, at(-1), &key).unwrap_err(), &["negative"]);
    assert_eq!(driver.store(&store).get(&key).unwrap(), None);

    let (mut driver, store) = driver_with(StoreBuilder::timestamped_key_value("s", Utf8, I64));
    let error = driver.store(&store).put(&key, &Timestamped { value: 1, timestamp: at(-1) });
    assert_mentions(&format!("{:#}", error.unwrap_err()), &["negative"]);
}

#[test]
fn a_punctuator_can_walk_windows_a_row_at_a_time_before_the_next_record() {
    let mut builder = Topology::builder();
    let store = builder.store(StoreBuilder::window("s", Utf8, Utf8, TEN, HUNDRED));
    let source = builder.source("in", Utf8, Utf8);
    let mut node = builder.processor("close", source);
    let windows = node.attach(&store);
    let closed = node.build(run_with_init(
        (windows, None),
        |_, ctx| {
            assert_mentions(&ctx.call_again().unwrap_err(), &["only a punctuator"]);
            ctx.schedule(Every::stream_time(TEN), |this, ctx, now| {
                let (windows, cursor) = &mut this.state;
                let rest = cursor.get_or_insert_with(|| windows.cursor(..=now - TEN));
                let Some((window, value)) = rest.next(ctx)? else {
                    *cursor = None;
                    return Ok(());
                };
                ctx.store(*windows).delete(&window.key, window.start)?;
                ctx.forward(Record::new(window.key, value, now))?;
                ctx.call_again()
            })
            .map(drop)
        },
        |(windows, _), ctx, it: Text| {
            ctx.store(*windows).put(&it.key, window_start(&it), &it.value)
        },
    ));
    builder.sink("out", closed, Utf8, Utf8);
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    assert_eq!(
        pipe(&mut driver, &[("b", "1", 1), ("a", "2", 2), ("", "3", 3), ("a", "4", 10)]),
        ["3", "2", "1"]
    );
    assert_eq!(pipe(&mut driver, &[("a", "5", 25)]), ["4"]);
}

#[test]
fn a_global_store_serves_every_sub_topology_and_a_fed_store_joins_its_readers() {
    let mut builder = Topology::builder();
    let rates =
        builder.global_store("rates", StoreBuilder::timestamped_key_value("rates", Utf8, Utf8));
    let prices =
        builder.read_only_store("prices", StoreBuilder::versioned("prices", Utf8, Utf8, HUNDRED));
    for input in ["in", "other"] {
        let source = builder.source(input, Utf8, Utf8);
        let mut node = builder.processor(input, source);
        let stores = (node.attach(&rates), (input == "in").then(|| node.attach(&prices)));
        let found = node.build(run(stores, |(rates, prices), ctx, it: Text| {
            let rate = ctx
                .store(*rates)
                .get(&it.key)?
                .map(|rate| (rate.value, rate.timestamp.as_millis()));
            let price = prices
                .map(|prices| ctx.store(prices).get_as_of(&it.key, it.timestamp))
                .transpose()?;
            ctx.forward(
                it.with_value(format!("{rate:?} {:?}", price.flatten().map(|price| price.value))),
            )
        }));
        builder.sink("out", found, Utf8, Utf8);
    }
    let topology = builder.build().unwrap();
    assert_mentions(
        &topology.describe(),
        &["Sub-topology: 1", "(stores: [rates, prices])", "Global store: rates (topic: rates)"],
    );
    assert!(!topology.describe().contains("Sub-topology: 2"));

    let mut driver = TestDriver::new(&topology).unwrap();
    for (name, key, value, millis) in [
        ("rates", "a", Some("r1"), 5),
        ("rates", "b", Some("r2"), -1),
        ("rates", "c", Some("r3"), 5),
        ("rates", "c", None, 6),
        ("prices", "a", Some("new"), 20),
        ("prices", "a", Some("old"), -1),
    ] {
        let record = Record::new(key.into(), value.map(String::from), at(millis));
        driver.pipe(&Topic::new(name, Utf8, Nullable(Utf8)), record).unwrap();
    }
    driver.pipe(&topic("other"), text("b", "", 1)).unwrap();
    assert_eq!(
        pipe(&mut driver, &[("a", "", 19), ("a", "", 20), ("c", "", 21)]),
        [
            r#"Some(("r2", 0)) None"#,
            r#"Some(("r1", 5)) Some("old")"#,
            r#"Some(("r1", 5)) Some("new")"#,
            "None None"
        ]
    );
    let store = driver.store(&rates);
    let mut keys = store.iter().map(|row| row.unwrap().0);
    assert_eq!(
        [keys.next_back(), keys.next(), keys.next_back()],
        [Some("b".into()), Some("a".into()), None]
    );
}

#[test]
fn a_store_that_cannot_work_is_named_at_build() {
    let mut builder = Topology::builder();
    let plain = |name| StoreBuilder::key_value(name, Utf8, Utf8);
    builder.store(StoreBuilder::window("swapped", Utf8, Utf8, HUNDRED, TEN));
    builder.store(StoreBuilder::session("brief", Utf8, Utf8, Duration::from_micros(10)));
    builder.store(StoreBuilder::timestamped_key_value("void", Utf8, Ignore));
    builder.store(plain("instant").ttl(Ttl::wall_clock(Duration::ZERO)));
    builder.global_store("shared", plain("first").ttl(Ttl::wall_clock(TEN)));
    builder.global_store("shared", plain("second"));
    builder.global_store("history", StoreBuilder::versioned("history", Utf8, Utf8, TEN));
    builder.read_only_store("sessions", StoreBuilder::session("sessions", Utf8, Utf8, TEN));
    builder.read_only_store("in", plain("fed"));
    let source = builder.source("in", Utf8, Utf8);
    let _: Node<()> = builder.processor("idle", source).build(run((), |(), _, _: Text| Ok(())));
    assert_mentions(
        &builder.build().unwrap_err(),
        &[
            "\"swapped\" has a retention that is shorter",
            "\"brief\" needs a retention",
            "\"void\" could hold nothing",
            "\"instant\" needs a TTL",
            "\"first\" is filled from a topic, and so cannot",
            "\"history\" is global",
            "\"sessions\" is filled from a topic, and so must",
            "two global stores hold the topic \"shared\"",
            "\"in\" is read twice",
        ],
    );
}
