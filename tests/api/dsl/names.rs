use millbeck::StoreBuilder;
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
    fn rename(builder: &StreamsBuilder, names: &[(&str, &str)]) {
        names.iter().for_each(|(ours, javas)| builder.rename(ours, javas));
    }
    fn unnamed_inputs(b: &StreamsBuilder) -> Texts {
        b.rename("N-left-repartition", "KSTREAM-KEY-SELECT-0000000001-repartition");
        b.rename("N-right-repartition", "KSTREAM-KEY-SELECT-0000000003-repartition");
        rekeyed(&stream(b, "t"))
    }
    fn unnamed_stores(b: &StreamsBuilder, s: &Texts, t: &Texts) {
        b.rename("N-this-join-store", "KSTREAM-JOINTHIS-0000000012-store");
        b.rename("N-other-join-store", "KSTREAM-JOINOTHER-0000000013-store");
        _ = s.join(t, near(), "N", |_, _, _| Ok(()));
    }
    fn regrouped(b: &StreamsBuilder, store: &str) {
        _ = table(b, "a", A)
            .group_by(|key, value| Ok((key.clone(), value)), Utf8, Utf8)
            .count(store)
    }
    fn cogrouped(s: &Texts, store: &str) {
        let store = Materialized::named(store).value_serde(Utf8);
        _ = s.group_by_key().cogroup(|_, _, sum| Ok(sum)).aggregate(String::new, store)
    }
    fn on_foreign_key(b: &StreamsBuilder) -> Table<String, String> {
        let (left, right) = (table(b, "a", A), table(b, "b", "b-STATE-STORE-0000000003"));
        let joined = left.join_on_foreign_key(
            &right,
            "T",
            |_, it| Ok(Some(it.clone())),
            |_, _, it| Ok(it.clone()),
        );
        joined.with_value_serde(Utf8)
    }
    let cases: [(&str, Wire); 29] = [
        ("s.groupByKey().count(Named N)", |_, s| {
            _ = s.group_by_key().count("KSTREAM-AGGREGATE-STATE-STORE-0000000002").named("N")
        }),
        ("s.groupByKey().cogroup().aggregate()", |_, s| {
            cogrouped(&s, "COGROUPKSTREAM-AGGREGATE-STATE-STORE-0000000002")
        }),
        ("s.repartition()", |_, s| s.repartition("KSTREAM-REPARTITION-0000000002").to("out")),
        ("s.toTable(Materialized M)", |_, s| {
            _ = s.to_table("KSTREAM-TOTABLE-0000000002").materialize("M")
        }),
        ("s.join(t)", |b, s| unnamed_stores(b, &s, &unnamed_inputs(b))),
        ("s.join(t, StreamJoined name N)", |b, s| unnamed_stores(b, &s, &rekeyed(&stream(b, "t")))),
        ("s.leftJoin(t)", |b, s| {
            rename(
                b,
                &[
                    ("N-this-join-store", "KSTREAM-JOINTHIS-0000000012-store"),
                    ("N-outer-other-join-store", "KSTREAM-OUTEROTHER-0000000013-store"),
                    ("N-left-shared-join-store", "KSTREAM-OUTERSHARED-0000000012-store"),
                ],
            );
            _ = s.left_join(&unnamed_inputs(b), near(), "N", |_, _, _| Ok(()))
        }),
        ("s.outerJoin(t)", |b, s| {
            rename(
                b,
                &[
                    ("N-outer-this-join-store", "KSTREAM-OUTERTHIS-0000000012-store"),
                    ("N-outer-other-join-store", "KSTREAM-OUTEROTHER-0000000013-store"),
                    ("N-outer-shared-join-store", "KSTREAM-OUTERSHARED-0000000012-store"),
                ],
            );
            _ = s.outer_join(&unnamed_inputs(b), near(), "N", |_, _, _| Ok(()))
        }),
        ("s.join(b)", |b, s| {
            let rows = table(b, "b", "b-STATE-STORE-0000000002");
            _ = s.join_table(&rows, "KSTREAM-KEY-SELECT-0000000001", |_, _, _| Ok(()))
        }),
        ("a.toStream()", |b, _| _ = b.table("a", Utf8, Utf8).to_stream()),
        ("table(a, Consumed C).join(b)", |b, _| {
            rename(b, &[("a-store", A), ("b-store", "b-STATE-STORE-0000000003")]);
            _ = b.table("a", Utf8, Utf8).join(&b.table("b", Utf8, Utf8), |_, _, _| Ok(()))
        }),
        ("a.groupBy().count()", |b, _| regrouped(b, "KTABLE-AGGREGATE-STATE-STORE-0000000004")),
        ("a.suppress()", |b, _| {
            b.rename("H-store", "KTABLE-SUPPRESS-STATE-STORE-0000000004");
            _ = table(b, "a", A).suppress_for(ms(1), "H")
        }),
        ("a.join(b, foreignKey)", |b, _| {
            rename(
                b,
                &[
                    ("T-subscription-store", "KTABLE-FK-JOIN-SUBSCRIPTION-STATE-STORE-0000000010"),
                    (
                        "T-subscription-registration-topic",
                        "KTABLE-FK-JOIN-SUBSCRIPTION-REGISTRATION-0000000006-topic",
                    ),
                    (
                        "T-subscription-response-topic",
                        "KTABLE-FK-JOIN-SUBSCRIPTION-RESPONSE-0000000014-topic",
                    ),
                ],
            );
            _ = on_foreign_key(b)
        }),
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
        ("s.groupByKey().cogroup().aggregate(Materialized M)", |_, s| cogrouped(&s, "M")),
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
        ("a.groupBy().count(Materialized M)", |b, _| regrouped(b, "M")),
        ("a.suppress(withName H)", |b, _| _ = table(b, "a", A).suppress_for(ms(1), "H")),
        ("a.join(b, foreignKey, TableJoined T, Materialized M)", |b, _| {
            _ = on_foreign_key(b).materialize("M")
        }),
    ];
    let vectors = vectors();
    let all = vectors["names"].as_array().unwrap();
    assert_eq!(all.len(), cases.len());
    for (dsl, wire) in cases {
        let java = all.iter().find(|it| it["dsl"] == dsl).unwrap();
        let topology = built(Optimization::NONE, |builder, s| wire(builder, rekeyed(&s))).unwrap();
        let ours = serde_json::json!(internals(&topology));
        assert_eq!(ours, serde_json::json!([java["stores"], java["repartitionTopics"]]), "{dsl}");
    }
}

#[test]
fn a_rename_must_fit_exactly_one_name_that_is_still_to_come() {
    let error = built(Optimization::NONE, |builder, input| {
        _ = input.to_table("rows").suppress_for(ms(1), "hold");
        _ = builder.store(StoreBuilder::key_value("own", Utf8, Utf8));
        for (from, to) in [("hold", "a"), ("own", "b"), ("rows-store", "c"), ("rows-store", "d/e")]
        {
            builder.rename(from, to);
        }
    });
    let parts = [
        r#"no store or repartition topic "hold" to rename, only {"hold-store", "own", "rows-store"}"#,
        r#""own" is renamed after it was registered"#,
        r#""rows-store" is renamed twice"#,
        r#""d/e" is not a valid store name"#,
    ];
    crate::topologies::assert_mentions(&error.unwrap_err(), &parts);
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
