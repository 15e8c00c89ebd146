use millbeck::dsl::{JoinWindows, SessionWindows, SlidingWindows, Table, TimeWindows, WindowKind};
use millbeck::serdes::Nullable;
use millbeck::{DropReason, Source, Topic, Windowed};

use super::*;
use crate::topologies::at;

fn show(sums: Table<Windowed<String>, String>, name: &str) {
    let shown = sums.updates().select_key(|it, _| Ok(format!("{}@{}", it.key, it.start)));
    shown.with_key_serde(Utf8).to(name);
}

fn finals(input: &Texts, windows: impl WindowKind, name: &str) {
    show(input.group_by_key().windowed_by(windows).emit_on_close().reduce(concat, name), name);
}

#[test]
fn no_final_result_is_lost_when_time_jumps_past_the_retention() {
    let mut driver = driver(|_, input| {
        finals(&input, TimeWindows::hopping(ms(10), ms(5)), "hopping");
        finals(&input, SlidingWindows::of_difference(ms(10)), "sliding");
        finals(&input, SessionWindows::of_gap(ms(10)), "session");
    });
    pipe(&mut driver, "in", &[("k", "a", 21), ("k", "b", 26), ("k", "c", 1_000_000_000)]);
    assert_eq!(read(&mut driver, "hopping"), ["k@15=a", "k@20=ab", "k@25=b"]);
    assert_eq!(read(&mut driver, "sliding"), ["k@11=a", "k@16=ab", "k@22=b"]);
    assert_eq!(read(&mut driver, "session"), ["k@21=ab"]);
}

#[test]
fn late_records_can_be_a_stream_of_their_own() {
    let mut driver = driver(|_, input| {
        let windows = input.group_by_key().windowed_by(TimeWindows::hopping(ms(10), ms(5)));
        let (windows, late) = windows.with_late_records();
        late.to("late");
        show(windows.reduce(concat, "sums"), "out");
    });
    pipe(&mut driver, "in", &[("k", "a", 20), ("l", "partly", 16), ("l", "wholly", 14)]);
    assert_eq!(read(&mut driver, "out"), ["k@15=a", "k@20=a", "l@15=partly"]);
    assert_eq!(driver.read(&topic("late")).unwrap(), [text("l", "wholly", 14)]);
}

#[test]
fn windows_close_by_the_wall_clock_while_input_is_idle() {
    let mut driver = driver(|_, input| {
        let windows =
            input.group_by_key().windowed_by(TimeWindows::tumbling(ms(1000)).grace(ms(500)));
        show(windows.emit_on_close_or_idle(ms(200)).reduce(concat, "sums"), "out");
    });
    // However long it takes, input that keeps coming is not idle.
    for _ in 0..20 {
        pipe(&mut driver, "in", &[("k", "", 100)]);
        driver.advance_wall_clock(ms(100)).unwrap();
    }
    pipe(&mut driver, "in", &[("k", "a", 100)]);
    driver.advance_wall_clock(ms(1200)).unwrap();
    assert!(read(&mut driver, "out").is_empty());
    driver.advance_wall_clock(ms(200)).unwrap();
    pipe(&mut driver, "in", &[("k", "late", 200), ("k", "b", 9000)]);
    assert_eq!(read(&mut driver, "out"), ["k@0=a"]);
    assert_eq!(driver.take_dropped().of(DropReason::Late), 1);
}

#[test]
fn a_session_that_the_wall_clock_has_closed_is_not_counted_again() {
    let mut driver = driver(|_, input| {
        let sessions = input.group_by_key().windowed_by(SessionWindows::of_gap(ms(100)));
        show(sessions.emit_on_close_or_idle(ms(10)).reduce(concat, "sums"), "out");
    });
    for (value, millis) in [("a", 1000), ("b", 1090)] {
        pipe(&mut driver, "in", &[("k", value, millis)]);
        driver.advance_wall_clock(ms(120)).unwrap();
    }
    assert_eq!(read(&mut driver, "out"), ["k@1000=a", "k@1090=b"]);
}

#[test]
fn a_session_that_a_crash_left_inside_another_is_not_counted_again() {
    let mut driver = driver(|_, input| {
        show(
            input.group_by_key().windowed_by(SessionWindows::of_gap(ms(10))).reduce(concat, "sums"),
            "out",
        );
    });
    let store = driver.topology().store::<millbeck::Sessions<String, String>>("sums").unwrap();
    for (end, sum) in [(5, "ab"), (8, "abc")] {
        driver.store(&store).put(&"k".into(), at(1), at(end), &sum.into()).unwrap();
    }
    pipe(&mut driver, "in", &[("k", "d", 9)]);
    assert_eq!(read(&mut driver, "out").last().unwrap(), "k@1=abcd");
    assert_eq!(driver.store(&store).iter().count(), 1);
}

#[test]
fn a_timestamp_too_far_ahead_makes_nothing_late() {
    let mut driver = driver(|builder, _| {
        let input = builder.stream(Source::topic("guarded").max_ahead(ms(50)), Utf8, Utf8);
        show(
            input.group_by_key().windowed_by(TimeWindows::tumbling(ms(100))).reduce(concat, "sums"),
            "out",
        );
    });
    pipe(
        &mut driver,
        "guarded",
        &[("k", "a", 50), ("k", "x", 51), ("k", "y", 9000), ("k", "b", 2)],
    );
    assert_eq!(read(&mut driver, "out"), ["k@0=a", "k@0=ab"]);
    assert_eq!(driver.take_dropped().of(DropReason::TooFarAhead), 2);
}

#[test]
fn equal_times_join_in_a_window_of_no_length() {
    let mut driver = driver(|builder, input| {
        let other = stream(builder, "other");
        let pairs =
            input.join(&other, JoinWindows::within(ms(0)), "j", |_, a, b| Ok(format!("{a}&{b}")));
        pairs.with_value_serde(Utf8).to("out");
    });
    pipe(&mut driver, "in", &[("k", "a", 5)]);
    pipe(&mut driver, "other", &[("k", "b", 5), ("k", "c", 6)]);
    assert_eq!(read(&mut driver, "out"), ["k=a&b"]);
}

#[test]
fn no_timestamp_overflows() {
    for (span, grace) in [(ms(10), ms(0)), (ms(10), Duration::MAX), (Duration::MAX, Duration::MAX)]
    {
        let mut driver = driver(|_, input| {
            let groups = input.group_by_key();
            let tumbling = groups
                .windowed_by(TimeWindows::tumbling(span).grace(grace))
                .reduce(concat, "tumbling");
            show(tumbling.suppress_until_window_closes("final"), "suppressed");
            show(tumbling, "tumbling");
            show(
                groups
                    .windowed_by(SlidingWindows::of_difference(span).grace(grace))
                    .reduce(concat, "sliding"),
                "sliding",
            );
            show(
                groups
                    .windowed_by(SessionWindows::of_gap(span).grace(grace))
                    .reduce(concat, "session"),
                "session",
            );
            finals(&input, TimeWindows::tumbling(span).grace(grace), "on-close");
            let pairs = input.outer_join(
                &input,
                JoinWindows::within(span).grace(grace),
                "j",
                |_, _, it| Ok(it.cloned().unwrap_or_default()),
            );
            pairs.with_value_serde(Utf8).to("join");
        });
        pipe(&mut driver, "in", &[("k", "a", 1), ("k", "b", i64::MAX - 1), ("k", "c", i64::MAX)]);
        for name in ["tumbling", "sliding", "session", "join"] {
            let mut results =
                driver.read(&Topic::new(name, Utf8, Nullable(Utf8))).unwrap().into_iter();
            let has_last = |it: &Option<String>| it.as_ref().is_some_and(|it| it.ends_with('c'));
            assert!(
                results.any(|it| has_last(&it.value) && it.timestamp == at(i64::MAX)),
                "{name} {span:?}"
            );
        }
    }
}
