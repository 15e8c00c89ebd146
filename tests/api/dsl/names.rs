use millbeck::dsl::{JoinWindows, Joined, Materialized, Table};

use super::*;
use crate::topologies::vectors;

fn table(builder: &StreamsBuilder, topic: &str, store: &str) -> Table<String, String> {
    builder.table(topic, Utf8, Utf8).materialize(store)
}

/// Each way to name things in Java, with ours. A name from Java's counter is given by hand.
#[test]
fn stores_and_topics_have_the_names_that_java_gives() {
    const A: &str = "a-STATE-STORE-0000000000";
    type Wire = fn(&StreamsBuilder, Texts);
    fn named() -> Joined {
        Joined::named("N").stores("S")
    }
    fn near() -> JoinWindows {
        JoinWindows::within(ms(1))
    }
    let cases: [(&str, Wire); 15] = [
        ("s.groupByKey().count()", |_, s| {
            _ = s.group_by_key().count("KSTREAM-AGGREGATE-STATE-STORE-0000000002")
        }),
        ("s.groupByKey().count(Materialized M)", |_, s| _ = s.group_by_key().count("M")),
        ("s.groupByKey(Grouped G).count(Materialized M)", |_, s| {
            _ = s.group_by_key().named("G").count("M")
        }),
        ("s.groupByKey(Grouped G-repartition).reduce()", |_, s| {
            _ = s
                .group_by_key()
                .named("G-repartition")
                .reduce(concat, "KSTREAM-REDUCE-STATE-STORE-0000000002")
        }),
        ("s.groupByKey().cogroup().aggregate(Materialized M)", |_, s| {
            let store = Materialized::named("M").value_serde(Utf8);
            _ = s.group_by_key().cogroup(|_, _, sum| Ok(sum)).aggregate(String::new, store)
        }),
        ("s.repartition(Repartitioned R)", |_, s| s.repartition("R").to("out")),
        ("s.toTable(Named N, Materialized M)", |_, s| _ = s.to_table("N").materialize("M")),
        ("s.join(t, StreamJoined name N, store name S)", |b, s| {
            _ = s.join(&rekeyed(&stream(b, "t")), near(), named(), |_, _, _| Ok(()))
        }),
        ("s.leftJoin(t, StreamJoined name N, store name S)", |b, s| {
            _ = s.left_join(&rekeyed(&stream(b, "t")), near(), named(), |_, _, _| Ok(()))
        }),
        ("s.outerJoin(t, StreamJoined name N, store name S)", |b, s| {
            _ = s.outer_join(&rekeyed(&stream(b, "t")), near(), named(), |_, _, _| Ok(()))
        }),
        ("s.join(b, Joined J)", |b, s| {
            _ = s.join_table(&table(b, "b", "b-STATE-STORE-0000000002"), "J", |_, _, _| Ok(()))
        }),
        ("s.join(versioned V, Joined with grace)", |b, s| {
            let rows =
                b.table("b", Utf8, Utf8).materialize(Materialized::named("V").versioned(ms(9)));
            let names =
                Joined::named("KSTREAM-KEY-SELECT-0000000001").stores("KSTREAM-JOIN-0000000007");
            _ = s.join_table(&rows, names.grace(ms(1)), |_, _, _| Ok(()))
        }),
        ("a.groupBy().count(Materialized M)", |b, _| {
            _ = table(b, "a", A)
                .group_by(|key, value| Ok((key.clone(), value)), Utf8, Utf8)
                .count("M")
        }),
        ("a.suppress(withName H)", |b, _| _ = table(b, "a", A).suppress_for(ms(1), "H")),
        ("a.join(b, foreignKey, TableJoined T, Materialized M)", |b, _| {
            let (left, right) = (table(b, "a", A), table(b, "b", "b-STATE-STORE-0000000003"));
            let joined = left.join_on_foreign_key(
                &right,
                "T",
                |_, it| Ok(Some(it.clone())),
                |_, _, it| Ok(it.clone()),
            );
            _ = joined.with_value_serde(Utf8).materialize("M")
        }),
    ];
    let vectors = vectors();
    for (dsl, wire) in cases {
        let java = vectors["names"].as_array().unwrap().iter().find(|it| it["dsl"] == dsl).unwrap();
        let topology = built(Optimization::NONE, |builder, s| wire(builder, rekeyed(&s))).unwrap();
        let ours = serde_json::json!(internals(&topology));
        assert_eq!(ours, serde_json::json!([java["stores"], java["repartitionTopics"]]), "{dsl}");
    }
}

#[test]
fn any_operator_can_be_named() {
    let topology = built(Optimization::NONE, |builder, input| {
        let kept = input.named("start").filter(|_, _| Ok(true)).named("keep");
        _ = kept.group_by_key().count("counts").named("tally");
        _ = builder.table("rows", Utf8, Utf8).filter(|_, _| Ok(true)).named("some-rows");
    });
    let parts = [
        "Source: start",
        "Processor: keep",
        "Processor: tally (stores: [counts])",
        "Processor: some-rows",
    ];
    crate::topologies::assert_mentions(&topology.unwrap().describe(), &parts);
}
