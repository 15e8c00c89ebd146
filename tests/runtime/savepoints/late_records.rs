//! A rescale that merges a slow task with a fast one must not revive what the fast one had closed or expired.

use std::fmt::Debug;
use std::time::Duration;

use base64::Engine;
use millbeck::dsl::{
    Data, JoinWindows, Materialized, SessionWindows, SlidingWindows, Stream, StreamsBuilder,
    TimeWindows,
};
use millbeck::serdes::{I64, Utf8};
use millbeck::{
    Clock, Context, Optimization, Processor, Record, Repartition, StoreBuilder, Timers, Topology,
    partition_for_key,
};
use rdkafka::Offset;

use super::*;
use crate::kafka::{blocking, committed_offsets, offsets};
use crate::topologies::*;

const SPAN: Duration = Duration::from_secs(10);

/// Reports each key that has been quiet for 200 s of stream time.
struct Quiet(Timers<String, String>);

impl Processor for Quiet {
    type In = Text;
    type Out = Record<String, i64>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> anyhow::Result<()> {
        ctx.on_timer(self.0, Clock::Stream, |_, ctx, timer| {
            let due = timer.timestamp.as_millis();
            ctx.forward(timer.with_value(due))
        })
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, event: Text) -> anyhow::Result<()> {
        ctx.store(self.0).set(&event.key, event.timestamp + 20 * SPAN, event.value)
    }
}

fn write<K: Data + Debug, V: Data + Debug, KS, VS>(
    results: Stream<K, V, KS, VS>,
    name: &'static str,
    bed: &Bed,
) {
    let texts = results.map(move |key, value| Ok((name.to_owned(), format!("{key:?} {value:?}"))));
    texts.with_key_serde(Utf8).with_value_serde(Utf8).to(&*bed.name("out"));
}

/// Has every operator that goes by time. An event's value tells which of an operator's inputs it is for.
fn every_use_of_time(bed: &Bed) -> Topology {
    let builder = StreamsBuilder::new();
    let events = builder.stream(&*bed.name("in"), Utf8, Utf8);
    let [left, right, row] =
        ["left", "right", "row"].map(|side| events.filter(move |_, it| Ok(it == side)));
    // The aggregates' tasks have several writers, so a watermark holds their time back.
    let moved = events.repartition(Repartition::named("moved"));
    let [usual, rare] =
        ["left", "rare"].map(|side| moved.filter(move |_, it| Ok(it == side)).group_by_key());
    let (by_key, tumbling) = (moved.group_by_key(), TimeWindows::tumbling(SPAN));
    let uncached = |name: &str| Materialized::<i64>::named(name).without_cache();

    let windows = by_key.windowed_by(tumbling).count(uncached("windows"));
    write(windows.suppress_until_window_closes("finals").updates(), "final", bed);
    write(windows.updates(), "window", bed);
    let sliding = by_key.windowed_by(SlidingWindows::of_difference(SPAN));
    write(sliding.count(uncached("sliding")).updates(), "sliding", bed);
    let sessions = by_key.windowed_by(SessionWindows::of_gap(SPAN));
    write(sessions.count(uncached("sessions")).updates(), "session", bed);
    let by_id = by_key.windowed_by(tumbling);
    let distinct = by_id.count_distinct(|_, id| Ok(id.clone()), Utf8, uncached("distinct"));
    write(distinct.updates(), "distinct", bed);
    let both = usual.cogroup(|_, _, sum: i64| Ok(sum + 1));
    let both = both.cogroup(&rare, |_, _, sum| Ok(sum + 100)).windowed_by(tumbling);
    write(both.aggregate(|| 0, uncached("cogroup").value_serde(I64)).updates(), "cogroup", bed);

    let near = JoinWindows::within(SPAN);
    write(left.join(&right, near, "inner", |_, _, _| Ok(())), "inner", bed);
    write(left.left_join(&right, near, "left", |_, _, it| Ok(it.is_some())), "left", bed);
    let (followed, timed_out) = left.followed_by(&right, SPAN, "next");
    write(followed, "followed", bed);
    write(timed_out, "timed out", bed);

    write(events.deduplicate(SPAN, |_, id| Ok(id.clone()), Utf8, "seen"), "first", bed);
    let cached = row.group_by_key().reduce(|_, new| Ok(new), "rows").updates();
    let times = cached.process_fn("tell-time", (), |ctx, (), row| {
        let now = ctx.stream_time();
        ctx.forward(row.with_value(now))
    });
    write(times, "time behind a cache", bed);

    let timers = builder.store(StoreBuilder::timers("timers", Utf8, Utf8));
    write(events.process_with("quiet", &timers, Quiet), "quiet", bed);
    let slots = builder.store(StoreBuilder::window("slots", Utf8, I64, SPAN, SPAN));
    let by_hand = events.process_fn("by-hand", &slots, |ctx, slots, event| {
        let start = at(event.timestamp.as_millis() / 10_000 * 10_000);
        let count = ctx.store(slots).fetch(&event.key, start)?.unwrap_or(0);
        ctx.store(slots).put(&event.key, start, &(count + 1))?;
        let seen = (ctx.stream_time(), ctx.store(slots).fetch(&event.key, start)?);
        ctx.forward(event.with_value(seen))
    });
    write(by_hand, "by hand", bed);
    builder.build(Optimization::NONE).unwrap()
}

fn rescaling_to(partitions: u32) -> Restore {
    let first_part = |key: &[u8]| {
        let (&length, rest) = key.split_first_chunk().unwrap();
        Ok(rest[..u32::from_be_bytes(length) as usize].to_vec())
    };
    let options = Restore::new().partitions(partitions);
    let paired = ["distinct-ids", "next-waiting", "seen"].into_iter();
    let options = paired.fold(options, |options, store| options.record_key(store, first_part));
    options.keyed_by_record("timers").keyed_by_record("slots")
}

/// A key that is in the partition `before` of 4, and in the partition 4 of both 6 and 9.
fn key_from(before: u32) -> String {
    let places = |key: &String| [4, 6, 9].map(|count| partition_for_key(key.as_bytes(), count));
    (0..).map(|number| format!("k{number}")).find(|key| places(key) == [before, 4, 4]).unwrap()
}

/// Whether the task of the two keys has committed any of the old tasks' times.
async fn keeps_old_times(bed: &Bed) -> bool {
    let (consumer, wanted) =
        (bed.broker().consumer(&bed.id), offsets(&bed.name("in"), 5, Offset::Invalid));
    let list = blocking(move || committed_offsets(&consumer, &wanted)).await;
    let memos = base64::prelude::BASE64_STANDARD.decode(list.elements()[4].metadata()).unwrap();
    memos.windows(2).any(|it| it == b"~f")
}

/// Runs the application four times, and gives each operator's results, sorted. With `rescales`, it goes to 6 partitions
/// after the first run and to 9 after the third.
async fn results(rescales: bool) -> BTreeMap<String, Vec<String>> {
    let bed = Bed::kafka();
    let ((input, output), topology) = (bed.in_and_out(4).await, every_use_of_time(&bed));
    let (slow, fast) = (&key_from(0), &key_from(2));
    let run = async |events: &[(&String, &str, i64)]| {
        let events = events.iter().map(|&(key, side, seconds)| raw(key, side, seconds * 1000));
        bed.produce(&input, Vec::from_iter(events)).await;
        finish(bed.start(&topology).await).await;
    };
    let rescale = async |partitions: u32| {
        if rescales {
            let savepoint = save(&bed).await;
            bed.broker().grow_topic(&input, partitions as usize).await;
            restore(&bed, &savepoint, rescaling_to(partitions)).await.unwrap();
        }
    };
    let first = [
        (slow, "left", 21),
        (fast, "left", 100),
        (fast, "left", 101),
        (fast, "right", 102),
        (fast, "left", 200),
        (fast, "left", 8976),
    ];
    // So many partners are joined in slices. The one before them expires.
    let partners = [(fast, "left", 8990); 65];
    run(&[&first[..], &partners, &[(fast, "left", 9000), (fast, "right", 9000)]].concat()).await;
    rescale(6).await;
    run(&[(slow, "right", 22), (fast, "right", 103), (fast, "rare", 104)]).await;
    run(&[(fast, "left", 105), (fast, "row", 106), (fast, "right", 201)]).await;
    let has_kept_times = rescales && keeps_old_times(&bed).await;
    rescale(9).await;
    run(&[
        (fast, "left", 300),
        (fast, "right", 301),
        (fast, "left", 400),
        (fast, "right", 8985),
        (fast, "right", 9002),
        (slow, "left", 20_000),
        (fast, "left", 20_000),
        (slow, "right", 30_000),
        (fast, "right", 30_000),
    ])
    .await;
    let mut results = BTreeMap::<_, Vec<_>>::new();
    for record in bed.records(&output).await {
        results.entry(utf8(&record.key)).or_default().push(utf8(&record.value));
    }
    results.values_mut().for_each(|results| results.sort());
    if rescales {
        assert!(has_kept_times && !keeps_old_times(&bed).await, "they last until time passes them");
    }
    results
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_record_that_was_late_in_its_old_task_is_late_after_restarts_and_a_second_rescale() {
    let (plain, rescaled) = tokio::join!(results(false), results(true));
    // The slow key's first window and its second last, and the fast key's six before its last.
    assert_eq!((plain.len(), plain["final"].len()), (14, 8));
    let differences = plain.iter().map(|(name, plain)| (name, plain, rescaled.get(name)));
    let differences = Vec::from_iter(differences.filter(|it| Some(it.1) != it.2));
    assert!(differences.is_empty(), "{differences:#?}");
}
