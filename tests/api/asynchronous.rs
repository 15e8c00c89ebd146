//! Async processors, on the test driver and tokio's paused clock.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{bail, ensure};
use millbeck::dsl::{JoinWindows, Materialized, Stream, StreamsBuilder, TimeWindows};
use millbeck::serdes::{I64, Utf8};
use millbeck::{
    Async, AsyncContext, AsyncProcessor, Calls, Context, ErrorKind, ErrorPolicy, Every,
    Optimization, Result, TestDriver, Timestamp, Topology,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::{Instant, sleep, timeout};

use crate::topologies::*;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Waits for as many milliseconds as the value says.
async fn dawdle(_: String, value: String) -> Result<String> {
    sleep(ms(value.parse()?)).await;
    Ok(value)
}

fn dsl(wire: impl FnOnce(&StreamsBuilder, Stream<String, String>)) -> Topology {
    let builder = StreamsBuilder::new();
    wire(&builder, builder.stream("in", Utf8, Utf8));
    builder.build(Optimization::default()).unwrap()
}

/// The output as `key=value`, and how long it took.
async fn outcome(driver: &mut TestDriver, records: &[(&str, &str)]) -> (Vec<String>, Duration) {
    let began = Instant::now();
    for (&(key, value), time) in records.iter().zip(1..) {
        driver.pipe(&topic("in"), text(key, value, time)).unwrap();
    }
    driver.finish_calls().await.unwrap();
    let output = driver.read(&topic("out")).unwrap();
    (output.iter().map(|it| format!("{}={}", it.key, it.value)).collect(), began.elapsed())
}

#[tokio::test(start_paused = true)]
async fn calls_overlap_up_to_the_limit_and_keep_the_order_that_is_asked_for() {
    let records = [("a", "30"), ("a", "10"), ("b", "20"), ("c", "5")];
    let (as_given, many) = (["a=30", "a=10", "b=20", "c=5"], Calls::up_to(8));
    for (calls, order, millis) in [
        (many, ["c=5", "b=20", "a=30", "a=10"], 40),
        (Calls::up_to(2), ["b=20", "c=5", "a=30", "a=10"], 40),
        (Calls::up_to(1), as_given, 65),
        (many.in_partition_order(), as_given, 40),
        (many.overlapping(), as_given, 30),
    ] {
        let topology =
            dsl(|_, input| input.map_values_async(calls, dawdle).with_value_serde(Utf8).to("out"));
        let (output, took) = outcome(&mut TestDriver::new(&topology).unwrap(), &records).await;
        assert_eq!((output, took), (order.map(String::from).into(), ms(millis)), "{calls:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_operator_does_what_its_twin_does() {
    let (calls, seen) = (Calls::up_to(4), Arc::new(Mutex::new(Vec::new())));
    let taken = seen.clone();
    let topology = dsl(|_, input| {
        let kept = input.filter_async(calls, async |_, value| Ok(value != "drop"));
        let swapped = kept.map_async(calls, async |key, value| Ok((value, key)));
        let twice = swapped.flat_map_async(calls, async |key, value| {
            Ok([(key.clone(), value), (key, "more".into())])
        });
        twice.with_key_serde(Utf8).with_value_serde(Utf8).to("out");
        kept.for_each_async(calls, move |key, _| {
            taken.lock().unwrap().push(key);
            async { Ok(()) }
        });
    });
    let mut driver = TestDriver::new(&topology).unwrap();
    assert_eq!(outcome(&mut driver, &[("a", "x"), ("b", "drop")]).await.0, ["x=a", "x=more"]);
    assert_eq!(*seen.lock().unwrap(), ["a"]);
}

/// Counts before and after its await, and once a second of stream time calls for the key "tick".
struct Tally(Counts);

impl AsyncProcessor for Tally {
    type In = Text;
    type Out = Text;

    fn init(&mut self, ctx: &mut Context<'_, Async<Self>>) -> Result<()> {
        let every = Every::stream_time(ms(1000)).anchored_at(at(1000));
        ctx.schedule(every, |this, ctx, now| {
            let total: i64 = ctx.store(this.0).iter().map(|row| row.unwrap().1).sum();
            this.start(ctx, text(&format!("tick{total}"), "1", now.as_millis()))
        })?;
        Ok(())
    }

    async fn process(&self, ctx: &AsyncContext<Self>, record: Text) -> Result<()> {
        let add = || {
            ctx.store(self.0, |counts| {
                let count = counts.get(&record.key)?.unwrap_or(0) + 1;
                counts.put(&record.key, &count).map(|()| count)
            })
        };
        let before = add()?;
        sleep(ms(record.value.parse()?)).await;
        let (after, time) = (add()?, ctx.stream_time().unwrap_or(Timestamp::EPOCH));
        ensure!(ctx.store(self.0, |_| ctx.store(self.0, |_| Ok(()))).is_err());
        ctx.forward(record.clone().with_value(format!("{before},{after}@{time}")))
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_has_its_stores_on_both_sides_of_an_await_and_a_punctuator_starts_calls() {
    let mut builder = Topology::builder();
    let (store, source) = (builder.store(counts_store()), builder.source("in", Utf8, Utf8));
    let mut node = builder.processor("tally", source);
    let counts = node.attach(&store);
    let tallied = node.build_async(Calls::up_to(8).in_partition_order(), move || Tally(counts));
    builder.sink("out", tallied, Utf8, Utf8);
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    for record in
        [text("a", "50", 1), text("a", "1", 2), text("b", "1", 1000), text("c", "1", 1500)]
    {
        driver.pipe(&topic("in"), record).unwrap();
    }
    assert!(timeout(ms(10), driver.finish_calls()).await.is_err());
    assert_eq!(driver.store(&store).get(&"a".into()).unwrap(), Some(1));
    assert_eq!(driver.read(&topic("out")).unwrap(), []);
    // The tick has waited for the calls before it, and so has seen all six of their writes.
    assert_eq!(
        outcome(&mut driver, &[]).await.0,
        ["a=1,2@1", "a=3,4@2", "b=1,2@1000", "tick6=1,2@1000", "c=1,2@1500"]
    );
}

/// Windows, joins and a table, reached both through slow steps and around them.
fn tangle(slow: impl Fn(&Stream<String, String>) -> Stream<String, String>) -> Topology {
    dsl(|builder, input| {
        let (other, rows) = (
            builder.stream("other", Utf8, Utf8),
            builder.table("rows", Utf8, Utf8).materialize("rows"),
        );
        let called = slow(&input);
        let windows = TimeWindows::tumbling(ms(20)).grace(ms(0));
        let counted = called.merge(&other).group_by_key().windowed_by(windows).emit_on_close();
        let counted = counted.count(Materialized::named("counts")).updates();
        counted
            .map(|key, count| Ok((format!("{key:?}"), format!("{count:?}"))))
            .with_key_serde(Utf8)
            .with_value_serde(Utf8)
            .to("out");
        let pair =
            |_: &String, left: &String, right: Option<&String>| Ok(format!("{left}+{right:?}"));
        slow(&called)
            .left_join(&other, JoinWindows::within(ms(10)), "pairs", pair)
            .with_value_serde(Utf8)
            .to("pairs");
        rows.updates().for_each_async(Calls::up_to(4), async |_, _| Ok(()));
        let look_up =
            |_: &String, value: String, row: Option<String>| Ok(format!("{value}+{row:?}"));
        called.left_join_table(&rows, "look-up", look_up).with_value_serde(Utf8).to("looked-up");
    })
}

#[tokio::test(start_paused = true)]
async fn however_long_calls_take_the_results_are_those_of_no_calls() {
    let plain = tangle(|stream| stream.map_values(|_, value| Ok(value)).with_value_serde(Utf8));
    let slow =
        tangle(|stream| stream.map_values_async(Calls::up_to(16), dawdle).with_value_serde(Utf8));
    for seed in 0..30 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut drivers =
            [&plain, &slow].map(|it| TestDriver::builder(it).record_cache(false).build().unwrap());
        for step in 1..120 {
            let name = ["in", "in", "other", "rows"][random.random_range(0..4)];
            let (key, delay) =
                (random.random_range(0..5).to_string(), random.random_range(0..500).to_string());
            let record = text(&key, &delay, step * 3 + random.random_range(0..6));
            drivers
                .iter_mut()
                .for_each(|driver| driver.pipe(&topic(name), record.clone()).unwrap());
            drivers[0].finish_calls().await.unwrap();
            let _ = timeout(ms(random.random_range(0..40)), drivers[1].finish_calls()).await;
        }
        drivers[1].finish_calls().await.unwrap();
        for name in ["out", "pairs", "looked-up"] {
            let [expected, actual] =
                drivers.each_mut().map(|driver| driver.read(&topic(name)).unwrap());
            assert!(!expected.is_empty());
            assert_eq!(actual, expected, "seed {seed}, {name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_fails_is_retried_with_backoff_and_then_goes_to_the_policy() {
    let attempts = Arc::new(AtomicU32::new(0));
    let calls = Calls::up_to(4)
        .retries(3)
        .backoff(ms(100), ms(250))
        .attempt_timeout(ms(1000))
        .timeout(ms(3000));
    let counter = attempts.clone();
    let call = move |_: String, value: String| {
        let attempt = counter.fetch_add(1, Ordering::Relaxed);
        async move {
            match value.as_str() {
                "third" if attempt == 2 => Ok(value),
                "hang" => std::future::pending().await,
                "panic" => panic!("no luck"),
                _ => bail!("not now"),
            }
        }
    };
    let topology = dsl(|_, input| {
        input.map_values_async(calls, call).named("ask").with_value_serde(Utf8).to("out")
    });
    let mut driver =
        TestDriver::builder(&topology).error_policy(ErrorPolicy::skip()).build().unwrap();
    assert_eq!(outcome(&mut driver, &[("k", "third")]).await, (vec!["k=third".into()], ms(300)));
    assert_eq!(outcome(&mut driver, &[("k", "never")]).await, (vec![], ms(550)));
    assert_eq!((driver.take_skipped(), attempts.load(Ordering::Relaxed)), (1, 7));

    for (value, words) in
        [("never", "after 3 retries: not now"), ("hang", "timeout of 3s"), ("panic", "no luck")]
    {
        let mut driver = TestDriver::new(&topology).unwrap();
        driver.pipe(&topic("in"), text("k", value, 1)).unwrap();
        let error = driver.finish_calls().await.unwrap_err();
        assert_eq!(
            (error.kind(), error.node(), error.offset()),
            (ErrorKind::Processing, Some("ask"), Some(0))
        );
        assert_mentions(&error, &[words]);
    }
}

#[test]
fn a_limit_of_no_calls_is_a_mistake() {
    let builder = StreamsBuilder::new();
    builder.stream("in", Utf8, I64).for_each_async(Calls::up_to(0), async |_, _| Ok(()));
    assert_mentions(&builder.build(Optimization::default()).unwrap_err(), &["at least one call"]);
}

#[tokio::test(start_paused = true)]
async fn a_result_does_not_overtake_a_record_of_its_key_that_went_around_the_calls() {
    let topology = dsl(|_, input| {
        let called = input
            .filter(|_, value| Ok(value != "direct"))
            .map_values_async(Calls::up_to(8), dawdle);
        input.filter(|_, value| Ok(value == "direct")).merge(&called).to("out");
    });
    let records = [("j", "50"), ("k", "direct"), ("k", "1")];
    let (output, _) = outcome(&mut TestDriver::new(&topology).unwrap(), &records).await;
    assert_eq!(output, ["j=50", "k=direct", "k=1"]);
}

/// Sends each record's origin to its branch.
struct Whence(millbeck::Branch<Text>);

impl AsyncProcessor for Whence {
    type In = Text;
    type Out = Text;

    async fn process(&self, ctx: &AsyncContext<Self>, record: Text) -> Result<()> {
        sleep(ms(1)).await;
        let origin = ctx.origin().unwrap();
        let place = format!("{} {} {}", ctx.task(), origin.topic, origin.offset);
        ctx.forward_to(self.0, record.with_value(place))
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_knows_its_origin_and_can_forward_to_one_child() {
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, Utf8);
    let mut node = builder.processor("whence", source);
    let (branch, chosen) = node.branch();
    let main = node.build_async(Calls::up_to(2), move || Whence(branch));
    builder.sink("out", chosen, Utf8, Utf8);
    builder.sink("main", main, Utf8, Utf8);
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    assert_eq!(outcome(&mut driver, &[("a", ""), ("a", "")]).await.0, ["a=0_0 in 0", "a=0_0 in 1"]);
    assert_eq!(driver.read(&topic("main")).unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn an_async_processor_with_its_store_fits_in_a_chain() {
    let topology = dsl(|builder, input| {
        let store = builder.store(counts_store());
        let tallied = input.process_async("tally", Calls::up_to(2), move |node| {
            let counts = node.attach(&store);
            move || Tally(counts)
        });
        tallied.with_key_serde(Utf8).with_value_serde(Utf8).to("out");
    });
    assert_eq!(
        outcome(&mut TestDriver::new(&topology).unwrap(), &[("a", "5")]).await.0,
        ["a=1,2@1"]
    );
}
