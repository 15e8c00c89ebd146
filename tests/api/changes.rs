//! What a topology tells of itself: its picture, and what a change of it would lose.

use std::time::Duration;

use millbeck::serdes::{I64, Utf8};
use millbeck::{Node, Repartition, StoreBuilder, StoreKind, Topology, Ttl};

use crate::topologies::*;

const MINUTE: Duration = Duration::from_secs(60);

fn keeping<S: StoreKind>(
    input: &str,
    repartition: Option<Repartition<String, String>>,
    store: StoreBuilder<S>,
) -> Topology {
    let mut builder = Topology::builder();
    let (store, mut records) = (builder.store(store), builder.source(input, Utf8, Utf8));
    if let Some(repartition) = repartition {
        records = builder.repartition(repartition, records, Utf8, Utf8);
    }
    let mut node = builder.processor("keep", records);
    node.attach(&store);
    let _: Node<()> = node.build(run((), |(), _, _: Text| Ok(())));
    builder.build().unwrap()
}

fn with<S: StoreKind>(store: StoreBuilder<S>) -> Topology {
    keeping("in", None, store)
}

fn moved(repartition: Repartition<String, String>) -> Topology {
    keeping("in", Some(repartition), counts_store())
}

fn windows(size: u32, retention: u32) -> Topology {
    with(StoreBuilder::window("counts", Utf8, I64, MINUTE * size, MINUTE * retention))
}

fn losses(before: &Topology, after: &Topology) -> Vec<String> {
    after.losses_since(&before.snapshot()).unwrap().iter().map(ToString::to_string).collect()
}

#[test]
fn a_change_that_keeps_all_state_is_no_loss() {
    let plain = with(counts_store());
    let unkept = with(counts_store().in_memory().without_changelog());
    for (before, after) in [
        (&plain, &plain),
        (&plain, &counting("in", "out", counts_store()).0),
        (&plain, &with(counts_store().in_memory())),
        (&windows(1, 5), &windows(1, 10)),
        (&unkept, &windows(1, 5)),
    ] {
        assert_eq!(losses(before, after), [""; 0]);
    }
}

#[test]
fn each_change_that_loses_state_is_told() {
    let (plain, unlogged) = (with(counts_store()), || counts_store().without_changelog());
    for (before, after, told) in [
        (&plain, with(StoreBuilder::key_value("sums", Utf8, I64)), "is gone"),
        (&plain, windows(1, 5), "was a key-value store, and is now a window store"),
        (&plain, with(StoreBuilder::timers("counts", Utf8, I64)), "is now a timers store"),
        (&plain, with(unlogged()), "was restored from a changelog, and is now from nothing"),
        (&with(unlogged()), plain.clone(), "was restored from nothing"),
        (&with(unlogged()), with(unlogged().in_memory()), "has no changelog"),
        (
            &plain,
            with(counts_store().ttl(Ttl::stream_time(MINUTE))),
            "for ever, and now for 60000 ms",
        ),
        (&windows(1, 5), windows(2, 5), "had windows of 60000 ms, and now of 120000 ms"),
        (&windows(1, 5), windows(1, 4), "for 300000 ms, and now for 240000 ms"),
        (&plain, keeping("other", None, counts_store()), "may bring its keys to other tasks"),
    ] {
        let [loss] = &losses(before, &after)[..] else { panic!("not one loss for {told:?}") };
        assert_mentions(loss, &["the store \"counts\"", told]);
    }
    let before = moved("a".into());
    assert_mentions(&losses(&before, &moved("b".into()))[1], &["topic \"a-repartition\" is gone"]);
    let wider = moved(Repartition::named("a").partitions(8));
    assert_mentions(&losses(&before, &wider)[0], &["another number of partitions"]);
}

#[test]
fn version_1_of_a_snapshot_is_written_and_read_and_nothing_else_is() {
    let (topology, pinned) = (moved("a".into()), include_str!("../data/snapshot-1.json"));
    assert_eq!(topology.snapshot(), pinned);
    let from_windows = format!("\u{feff}{}", pinned.replace('\n', "\r\n"));
    assert_eq!(topology.losses_since(&from_windows).unwrap(), []);
    let lost = with(counts_store()).losses_since(pinned).unwrap();
    assert_eq!(Vec::from_iter(lost.iter().map(|it| it.name())), ["counts", "a-repartition"]);
    let newer = pinned.replace("\"version\": 1", "\"version\": 2");
    for (text, told) in
        [(&*newer, "version 2"), ("", "snapshot"), (&topology.describe(), "snapshot")]
    {
        assert_mentions(&topology.losses_since(text).unwrap_err(), &[told]);
    }
}

#[test]
fn mermaid_has_each_topic_node_and_store_once() {
    assert_eq!(moved("a".into()).mermaid(), include_str!("../data/repartition.mmd"));
}

#[test]
fn a_name_stays_text_in_mermaid() {
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, Utf8);
    let node = builder.processor("a b\"]\nclick <b>`_é_`#1;%%", source);
    let _: Node<()> = node.build(run((), |(), _, _: Text| Ok(())));
    let label = "a b#34;#93;#92;nclick#32;#60;b#62;#96;#95;é#95;#96;#35;1#59;#37;#37;";
    assert_mentions(&builder.build().unwrap().mermaid(), &[&format!("n1(\"{label}\")\n")]);
}
