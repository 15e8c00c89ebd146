use millbeck::dsl::JoinWindows;
use millbeck::serdes::{I64, Nullable};

use super::*;

/// The number of internal topics without and with one optimization, which no other may change.
#[track_caller]
fn assert_saves(name: &str, (before, after): (usize, usize), wire: fn(&StreamsBuilder, Texts)) {
    let count = |setting: &str| {
        let (changelogs, others) = internals(&built(setting.parse().unwrap(), wire).unwrap());
        changelogs.len() + others.len()
    };
    assert_eq!([count("none"), count(name), count("all")], [before, after, after]);
    for other in ["reuse.ktable.source.topics", MERGE, "single.store.self.join"] {
        assert!(other == name || count(other) == before, "{other}");
    }
}

const MERGE: &str = "merge.repartition.topics";

fn count_twice(first: &Texts, second: &Texts) {
    _ = (first.group_by_key().count("first"), second.group_by_key().count("second"));
}

#[test]
fn a_source_table_needs_no_changelog() {
    assert_saves("reuse.ktable.source.topics", (2, 1), |builder, _| {
        let rows = builder.table("rows", Utf8, Utf8).materialize("rows");
        _ = rows.filter(|_, _| Ok(true)).materialize("some-rows");
    });
}

#[test]
fn one_topic_serves_all_operators_after_a_change_of_key() {
    assert_saves(MERGE, (6, 4), |_, input| {
        let moved = rekeyed(&input);
        count_twice(&moved, &moved.filter(|_, _| Ok(true)));
        _ = moved.group_by_key().reduce(concat, "third");
    });
}

#[test]
fn also_across_a_merge() {
    assert_saves(MERGE, (4, 3), |builder, input| {
        let both = rekeyed(&input).merge(&rekeyed(&stream(builder, "other")));
        count_twice(&both, &both);
    });
}

#[test]
fn but_not_after_two_changes_or_with_two_key_serdes() {
    assert_saves(MERGE, (4, 4), |_, input| count_twice(&rekeyed(&input), &rekeyed(&input)));
    assert_saves(MERGE, (4, 4), |_, input| {
        let moved = input.select_key(|_, _| Ok(Some(1)));
        _ = moved.with_key_serde(Nullable(I64)).group_by_key().count("first");
        _ = moved.with_key_serde(millbeck::serdes::Json::new()).group_by_key().count("second");
    });
}

#[test]
fn nor_if_that_would_send_another_branch_through_it() {
    assert_saves(MERGE, (4, 4), |_, input| {
        let (moved, keep) = (rekeyed(&input), |_: &String, _: &String| Ok(true));
        let kept = moved.filter(keep);
        kept.to("out");
        count_twice(&moved, &kept);
    });
}

#[test]
fn a_shared_topic_changes_no_result() {
    let results = [Optimization::NONE, Optimization::ALL].map(|optimization| {
        let topology = built(optimization, |_, input| {
            let moved = input.select_key(|_, value| Ok(value[..1].to_owned())).with_key_serde(Utf8);
            let long = moved.filter(|_, value| Ok(value.len() > 1));
            moved.group_by_key().reduce(concat, "all").updates().to("all");
            long.group_by_key().reduce(concat, "long").updates().to("long");
            let pairs = moved
                .join(&moved, JoinWindows::within(ms(5)), "self", |_, a, b| Ok(format!("{a}&{b}")));
            pairs.with_value_serde(Utf8).to("pairs");
        });
        let mut driver = TestDriver::new(&topology.unwrap()).unwrap();
        pipe(&mut driver, "in", &[("k", "a", 1), ("l", "ab", 2), ("k", "b", 3)]);
        ["all", "long", "pairs"].map(|name| read(&mut driver, name).join(" "))
    });
    let expected = ["a=a a=aab b=b", "a=ab", "a=a&a a=ab&a a=a&ab a=ab&ab b=b&b"];
    assert_eq!(results, [expected; 2]);
}

#[test]
fn a_self_join_has_one_store() {
    assert_saves("single.store.self.join", (2, 1), |_, input| {
        _ = input.join(&input, JoinWindows::within(ms(1)), "self", |_, _, _| Ok(()));
    });
}

#[test]
fn only_a_change_of_key_causes_a_repartition() {
    let topics =
        |wire: fn(Texts)| internals(&built(Optimization::NONE, |_, it| wire(it)).unwrap()).1.len();
    assert_eq!(
        topics(
            |it| _ = it.map_values(|_, it| Ok(it)).with_value_serde(Utf8).group_by_key().count("n")
        ),
        0
    );
    assert_eq!(topics(|it| _ = it.group_by(|key, _| Ok(key), Utf8).count("n")), 1);
    assert_eq!(topics(|it| _ = rekeyed(&it).repartition("moved").group_by_key().count("n")), 1);
    assert_eq!(topics(|it| rekeyed(&it).to("out")), 0);
}

#[test]
fn a_table_has_a_store_only_if_it_is_named_or_needed() {
    let stores =
        |wire: fn(&StreamsBuilder, Texts)| internals(&built(Optimization::NONE, wire).unwrap()).0;
    assert!(
        stores(|it, _| it.table("rows", Utf8, Utf8).filter(|_, _| Ok(true)).to_stream().to("out"))
            .is_empty()
    );
    let needed = stores(|builder, input| {
        let rows = builder.table("rows", Utf8, Utf8).map_values(|_, row| Ok(row.len()));
        _ = input.join_table(&rows, "join", |_, _, _| Ok(()));
    });
    assert_eq!(needed, ["rows-store"]);
}
