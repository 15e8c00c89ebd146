use std::time::Duration;

use millbeck::serdes::{I64, Nullable, Utf8};
use millbeck::{
    Change, Every, Headers, KeyValue, Node, Record, Result, StoreBuilder, TestDriver, Topic,
    Topology,
};

use crate::topologies::*;

fn keys(entries: impl Iterator<Item = Result<(String, i64)>>) -> String {
    entries.map(|entry| entry.unwrap().0).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_store_gets_puts_deletes_and_scans() {
    for builder in [counts_store(), counts_store().in_memory(), counts_store().without_changelog()]
    {
        let (topology, store) = counting("in", "out", builder);
        let mut driver = TestDriver::new(&topology).unwrap();
        ["b", "ab", "c", "a", "b", "gone"]
            .iter()
            .for_each(|key| driver.pipe(&topic("in"), text(key, "", 1)).unwrap());
        let (mut counts, key) = (driver.store(&store), String::from);
        counts.delete(&key("gone")).unwrap();
        counts.put(&key("abc"), &9).unwrap();
        assert_eq!(
            [counts.get(&key("b")).unwrap(), counts.get(&key("gone")).unwrap()],
            [Some(2), None]
        );
        assert_eq!(keys(counts.iter()), "a ab abc b c");
        assert_eq!(keys(counts.iter().rev()), "c b abc ab a");
        assert_eq!(keys(counts.range(key("ab")..key("c"))), "ab abc b");
        assert_eq!(keys(counts.range(key("ab")..=key("c")).rev()), "c b abc ab");
        assert_eq!(keys(counts.range(key("c")..key("a"))), "");
        assert_eq!(keys(counts.prefix("ab")), "ab abc");
        assert_eq!(keys(counts.prefix("a").rev()), "abc ab a");
    }
}

#[test]
fn a_cursor_lets_a_punctuator_delete_and_forward_while_it_scans() {
    let mut builder = Topology::builder();
    let store = builder.store(StoreBuilder::key_value("held", Utf8, Utf8));
    let source = builder.source("in", Utf8, Utf8);
    let mut node = builder.processor("hold", source);
    let held = node.attach(&store);
    let released = node.build(run_with_init(
        held,
        |_, ctx| {
            ctx.schedule(Every::wall_clock(Duration::from_secs(1)), |this, ctx, now| {
                let mut cursor = this.state.cursor();
                while let Some((key, value)) = cursor.next(ctx)? {
                    if value == "go" {
                        ctx.store(this.state).delete(&key)?;
                        ctx.forward(Record::new(key, value, now))?;
                    }
                }
                Ok(())
            })?;
            Ok(())
        },
        |held, ctx, record: Text| ctx.store(*held).put(&record.key, &record.value),
    ));
    builder.sink("out", released, Utf8, Utf8);
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    [("c", "go"), ("b", "stay"), ("", "go")]
        .iter()
        .for_each(|(key, value)| driver.pipe(&topic("in"), text(key, value, 1)).unwrap());
    driver.advance_wall_clock(Duration::from_secs(1)).unwrap();
    assert_eq!(driver.read(&topic("out")).unwrap(), [text("", "go", 1000), text("c", "go", 1000)]);
    assert_eq!(driver.store(&store).iter().count(), 1);
}

#[test]
fn processors_share_a_store_and_need_their_own_attachment() {
    for attached in [true, false] {
        let mut builder = Topology::builder();
        let store = builder.store(StoreBuilder::key_value("table", Utf8, Utf8));
        let (rows, events) =
            (builder.source("rows", Utf8, Utf8), builder.source("events", Utf8, Utf8));
        let mut writer = builder.processor("write", rows);
        let table = writer.attach(&store);
        let _: Node<()> = writer
            .build(run(table, |table, ctx, row: Text| ctx.store(*table).put(&row.key, &row.value)));
        let mut reader = builder.processor("read", events);
        let table = if attached { reader.attach(&store) } else { table };
        let joined = reader.build(run(table, |table, ctx, event: Text| {
            let row = ctx.store(*table).get(&event.key)?;
            ctx.forward(event.with_value(row.unwrap_or_default()))
        }));
        builder.sink("out", joined, Utf8, Utf8);
        let driver = TestDriver::builder(&builder.build().unwrap());
        let mut driver = driver.error_policy(millbeck::ErrorPolicy::skip()).build().unwrap();
        driver.pipe(&topic("rows"), text("k", "row", 1)).unwrap();
        let outcome = driver.pipe(&topic("events"), text("k", "event", 2));
        if attached {
            assert_eq!(values(driver.read(&topic("out")).unwrap()), ["row"]);
            assert_mentions(&driver.read(&topic("owt")).unwrap_err(), &["no sink writes", "owt"]);
        } else {
            assert_mentions(&outcome.unwrap_err(), &["not attached", "node \"read\""]);
        }
    }
}

type Table = KeyValue<String, Option<String>>;

/// Writes each input to a store, and forwards its changes as "old>new@offset". The value "commit" asks for one.
fn watching(cached: bool) -> Topology {
    let mut builder = Topology::builder();
    let store = StoreBuilder::key_value("table", Utf8, Nullable(Utf8));
    let store = builder.store(if cached { store.with_cache() } else { store });
    let source = builder.source("in", Utf8, Utf8);
    let mut node = builder.processor("watch", source);
    let table = node.attach(&store);
    let changes = node.build(run_with_init(
        table,
        |table: &mut Table, ctx| {
            ctx.on_change(*table, |_, ctx, change: Record<_, Change<Option<String>>>| {
                let (show, offset) = (
                    |value: Option<Option<String>>| value.flatten().unwrap_or("-".into()),
                    ctx.origin().unwrap().offset,
                );
                ctx.forward(change.map_value(|change| {
                    format!("{}>{}@{offset}", show(change.old), show(change.new))
                }))
            })
        },
        |table, ctx, record: Text| {
            if record.value == "commit" {
                ctx.request_commit();
            }
            ctx.store(*table).put(&record.key, &Some(record.value).filter(|value| value != "-"))
        },
    ));
    builder.sink("out", changes, Utf8, Utf8);
    builder.build().unwrap()
}

#[test]
fn the_cache_hands_on_each_changed_key_once_per_commit() {
    let mut driver = TestDriver::builder(&watching(true)).manual_commits().build().unwrap();
    let headers: Headers = [("h", Some(vec![1]))].into_iter().collect();
    let last_of_a = text("a", "3", 7).with_headers(headers.clone());
    for record in [
        text("a", "1", 10),
        text("b", "2", 11),
        text("brief", "x", 12),
        text("brief", "-", 13),
        last_of_a,
    ] {
        driver.pipe(&topic("in"), record).unwrap();
    }
    assert_eq!(driver.read(&topic("out")).unwrap(), []);
    driver.commit().unwrap();
    assert_eq!(
        driver.read(&topic("out")).unwrap(),
        [text("b", "->2@1", 11), text("a", "->3@4", 7).with_headers(headers)]
    );

    for record in [text("a", "4", 20), text("b", "-", 21), text("a", "commit", 22)] {
        driver.pipe(&topic("in"), record).unwrap();
    }
    assert_eq!(values(driver.read(&topic("out")).unwrap()), ["2>-@6", "3>commit@7"]);
    driver.commit().unwrap();
    assert_eq!(driver.read(&topic("out")).unwrap(), []);
}

#[test]
fn with_no_cache_every_write_is_handed_on_at_once() {
    for (cached, enabled) in [(false, true), (true, false)] {
        let mut driver = TestDriver::builder(&watching(cached))
            .record_cache(enabled)
            .manual_commits()
            .build()
            .unwrap();
        ["1", "2", "-"]
            .iter()
            .for_each(|value| driver.pipe(&topic("in"), text("a", value, 1)).unwrap());
        assert_eq!(values(driver.read(&topic("out")).unwrap()), ["->1@0", "1>2@1", "2>-@2"]);
    }
}

#[test]
fn one_commit_empties_a_chain_of_caches() {
    let mut builder = Topology::builder();
    let (first, second) = (
        builder.store(counts_store().with_cache()),
        builder.store(StoreBuilder::key_value("copy", Utf8, I64).with_cache()),
    );
    let source = builder.source("in", Utf8, Utf8);
    let counted = count(&mut builder, source, &first);
    let mut node = builder.processor("copy", counted);
    let copy = node.attach(&second);
    let copied = node.build(run_with_init(
        copy,
        |copy, ctx| {
            ctx.on_change(*copy, |_, ctx, change: Record<_, Change<i64>>| {
                ctx.forward(change.map_value(|count| count.new.unwrap()))
            })
        },
        |copy, ctx, record: Record<String, i64>| ctx.store(*copy).put(&record.key, &record.value),
    ));
    builder.sink("out", copied, Utf8, I64);
    let mut driver =
        TestDriver::builder(&builder.build().unwrap()).manual_commits().build().unwrap();
    (0..3).for_each(|_| driver.pipe(&topic("in"), text("k", "", 1)).unwrap());
    driver.commit().unwrap();
    assert_eq!(values(driver.read(&Topic::new("out", Utf8, I64)).unwrap()), [3]);
}

#[test]
fn a_watcher_that_feeds_itself_is_an_error_not_a_hang() {
    let mut builder = Topology::builder();
    let store = builder.store(counts_store());
    let source = builder.source("in", Utf8, Utf8);
    let mut node = builder.processor("loop", source);
    let counts = node.attach(&store);
    let _: Node<()> = node.build(run_with_init(
        counts,
        |counts, ctx| {
            ctx.on_change(*counts, |this, ctx, change| ctx.store(this.state).put(&change.key, &0))
        },
        |counts, ctx, record: Text| ctx.store(*counts).put(&record.key, &0),
    ));
    let error = TestDriver::new(&builder.build().unwrap())
        .unwrap()
        .pipe(&topic("in"), text("k", "", 1))
        .unwrap_err();
    assert_mentions(&error, &["keep causing further changes", "node \"loop\""]);
}

#[test]
fn a_store_never_holds_what_its_changelog_would_refuse() {
    let (topology, store) = counting("in", "out", counts_store());
    let mut driver = TestDriver::new(&topology).unwrap();
    let (mut counts, key) = (driver.store(&store), "k".repeat(1 << 20));
    assert_mentions(
        &counts.put(&key, &1).unwrap_err(),
        &["test-counts-changelog", "1048", "the limit is 1048576"],
    );
    assert_eq!(counts.get(&key).unwrap(), None);
}

#[test]
fn one_commit_gives_one_update_behind_a_repartition_too() {
    let mut builder = Topology::builder();
    let first = builder.store(counts_store().with_cache());
    let second = builder.store(StoreBuilder::key_value("keys", Utf8, I64).with_cache());
    let source = builder.source("in", Utf8, Utf8);
    let counted = count(&mut builder, source, &first);
    let one_key = builder
        .processor("rekey", counted)
        .build(run((), |(), ctx, _| ctx.forward(text("all", "", 1))));
    let moved = builder.repartition("moved", one_key, Utf8, Utf8);
    let counted = count(&mut builder, moved, &second);
    builder.sink("out", counted, Utf8, I64);
    let mut driver =
        TestDriver::builder(&builder.build().unwrap()).manual_commits().build().unwrap();
    ["a", "b", "a", "c"]
        .iter()
        .for_each(|key| driver.pipe(&topic("in"), text(key, "", 1)).unwrap());
    driver.commit().unwrap();
    assert_eq!(values(driver.read(&Topic::new("out", Utf8, I64)).unwrap()), [3]);
}
