use millbeck::dsl::{
    Buffer, JoinWindows, Joined, Materialized, SessionWindows, SlidingWindows, TimeWindows,
};
use millbeck::{ErrorKind, Source};

use super::*;
use crate::topologies::assert_mentions;

#[track_caller]
fn refused(parts: &[&str], wire: impl FnOnce(&StreamsBuilder, Texts) + Copy) {
    for optimization in [Optimization::NONE, Optimization::ALL] {
        let error = built(optimization, wire).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Topology);
        assert_mentions(&error, parts);
    }
}

fn tumbling() -> TimeWindows {
    TimeWindows::tumbling(ms(10)).grace(ms(5))
}

#[test]
fn names_that_are_missing_or_repeated() {
    refused(&["\"\""], |_, it| _ = it.group_by_key().count(""));
    refused(&["name"], |_, it| it.repartition("").to("out"));
    refused(&["name"], |_, it| _ = it.join(&it, JoinWindows::within(ms(1)), "", |_, _, _| Ok(())));
    refused(&["name"], |_, it| _ = it.to_table("t").suppress_for(ms(1), ""));
    refused(&["\"twice\""], |_, it| {
        _ = (it.group_by_key().count("twice"), it.group_by_key().count("twice"))
    });
    refused(&["twice"], |_, it| it.repartition("twice").repartition("twice").to("out"));
    refused(&["\"a\"", "\"b\"", "once"], |_, it| {
        _ = it.to_table("t").materialize("a").materialize("b")
    });
}

#[test]
fn retention_and_windows_that_cannot_work() {
    let short = || Materialized::named("sums").retention(ms(14));
    refused(&["\"sums\"", "14ms", "size plus their grace", "15ms"], |_, it| {
        _ = it.group_by_key().windowed_by(tumbling()).count(short())
    });
    refused(&["\"sums\"", "20ms"], |_, it| {
        _ = it.group_by_key().windowed_by(SlidingWindows::of_difference(ms(10))).count(short())
    });
    refused(&["\"sums\"", "gap"], |_, it| {
        _ = it.group_by_key().windowed_by(SessionWindows::of_gap(ms(15))).count(short())
    });
    refused(&["\"sums\"", "no retention"], |_, it| _ = it.group_by_key().count(short()));
    for advance in [0, 11] {
        refused(&["\"n\"", "advance"], |_, it| {
            _ = it.group_by_key().windowed_by(TimeWindows::hopping(ms(10), ms(advance))).count("n")
        });
    }
    refused(&["late records"], |_, it| {
        _ = it.group_by_key().windowed_by(tumbling()).with_late_records()
    });
}

#[test]
fn joins_and_buffers_that_cannot_work() {
    refused(&["\"j\"", "versioned"], |builder, it| {
        _ = it.join_table(
            &builder.table("t", Utf8, Utf8),
            Joined::named("j").grace(ms(1)),
            |_, _, _| Ok(()),
        )
    });
    refused(&["\"final\"", "early"], |_, it| {
        let buffer = Buffer::named("final").max_records(1).emit_early_when_full();
        _ = it
            .group_by_key()
            .windowed_by(tumbling())
            .count("n")
            .suppress_until_window_closes(buffer)
    });
    refused(&["\"held\"", "unversioned"], |_, it| {
        let rows = it.to_table("t").materialize(Materialized::named("v").versioned(ms(1)));
        _ = rows.suppress_for(ms(1), "held")
    });
    refused(&["one topic"], |builder, _| _ = builder.table(Source::pattern(".*"), Utf8, Utf8));
    refused(&["another builder"], |_, it| _ = it.merge(&stream(&StreamsBuilder::new(), "other")));
}
