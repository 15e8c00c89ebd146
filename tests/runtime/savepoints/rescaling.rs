//! Restores that give an application more partitions: each is exact, or is refused.

use std::future::pending;
use std::time::Duration;

use millbeck::dsl::{Materialized, StreamsBuilder, TimeWindows};
use millbeck::savepoint::Restore;
use millbeck::serdes::{I64, Utf8};
use millbeck::{Memo, Optimization, StoreBuilder, Topology, partition_for_key};

use super::ledger::{Ledger, finish_two};
use super::*;
use crate::topologies::*;

/// A key that is in the partition `before` of 4, and `after` of 6.
fn key_that_moves(before: u32, after: u32) -> String {
    let places = |key: &String| [4, 6].map(|count| partition_for_key(key.as_bytes(), count));
    (0..).map(|number| format!("k{number}")).find(|key| places(key) == [before, after]).unwrap()
}

async fn grow(bed: &Bed, ledger: &Ledger) {
    tokio::join!(
        bed.broker().grow_topic(&ledger.orders, 6),
        bed.broker().grow_topic(&ledger.payments, 6)
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn from_4_to_6_partitions_every_total_is_kept() {
    let bed = Bed::kafka();
    let ledger = Ledger::new(&bed).await;
    let instances = ledger.under_load(&bed, ledger.start_two(&bed, None)).await;
    within(instances[0].drain()).await.unwrap();
    grow(&bed, &ledger).await;
    let rescaled = ledger.under_load(&bed, async {
        for instance in instances {
            // Whichever commits first stops. The other may take its tasks over, and then stops too.
            let stop = within(instance.run_until(pending::<()>())).await.unwrap_err();
            assert_mentions(
                &stop,
                &["4 to 6 partitions", "millbeck savepoint restore --partitions"],
            );
        }
        let from = format!("--from {} --execute", save(&bed).await.location());
        assert_mentions(&command(&bed, "restore", &from).await.unwrap_err(), &["--partitions 6"]);
        let done = command(&bed, "restore", &format!("{from} --partitions 6")).await.unwrap();
        assert_mentions(&done, &["4 to 6", "Done"]);
        ledger.start_two(&bed, None).await
    });
    let rescaled = rescaled.await;
    ledger.end(&bed).await;
    finish_two(rescaled).await;
    ledger.assert_exact(&bed).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn behind_a_repartition_the_input_can_grow_under_load_and_records_under_way_move_too() {
    let bed = Bed::kafka();
    let ledger = Ledger::new(&bed).await;
    let rescaled = ledger.under_load(&bed, async {
        let [one, other] = ledger.start_two(&bed, Some(4)).await;
        let savepoint = eventually(async || {
            let savepoint = save(&bed).await;
            let topics = savepoint.inspect(QUIETLY).await.unwrap().topics;
            let has_records =
                |name| topics.iter().any(|it| it.topic == bed.name(name) && it.records > 0);
            ["orders-repartition", "totals-changelog"]
                .into_iter()
                .all(has_records)
                .then_some(savepoint)
        })
        .await;
        let closed = tokio::join!(one.close(), other.close());
        closed.0.and(closed.1).unwrap();
        // The producer goes on with the old count.
        grow(&bed, &ledger).await;
        let one_side = Restore::new().partitions(6).resize("orders");
        let refusal = restore(&bed, &savepoint, one_side.clone()).await.unwrap_err();
        assert_mentions(&refusal, &["payments-repartition", "--resize"]);
        restore(&bed, &savepoint, one_side.resize("payments")).await.unwrap();
        ledger.start_two(&bed, Some(6)).await
    });
    let rescaled = rescaled.await;
    ledger.under_load(&bed, async {}).await;
    ledger.end(&bed).await;
    finish_two(rescaled).await;
    ledger.assert_exact(&bed).await;
    assert_eq!(bed.broker().watermarks(&bed.name("totals-changelog")).await.len(), 6);
}

pub(super) fn counting_windows(input: &str, finals: bool) -> Topology {
    let builder = StreamsBuilder::new();
    let windows = TimeWindows::tumbling(Duration::from_secs(10));
    let windows = builder.stream(input, Utf8, Utf8).group_by_key().windowed_by(windows);
    let _ = if finals { windows.emit_on_close() } else { windows }.count("counts");
    builder.build(Optimization::NONE).unwrap()
}

/// Runs `topology` on a slow key and a fast one, which are in different tasks of 4 and in one of 6.
async fn save_slow_and_fast(bed: &Bed, topology: &Topology) -> (Savepoint, [String; 2]) {
    let (input, [slow, fast]) =
        (bed.topic("in", 4).await, [key_that_moves(0, 4), key_that_moves(2, 4)]);
    bed.produce(&input, [raw(&slow, "", 21_000), raw(&fast, "", 9_000_000)]).await;
    finish(bed.start(topology).await).await;
    (save(bed).await, [slow, fast])
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_slow_tasks_window_stays_open_when_it_is_merged_with_a_fast_task() {
    let bed = Bed::kafka();
    let (input, topology) = (bed.name("in"), counting_windows(&bed.name("in"), false));
    let (savepoint, [slow, fast]) = save_slow_and_fast(&bed, &topology).await;
    assert_mentions(
        &restore(&bed, &savepoint, Restore::new().partitions(6)).await.unwrap_err(),
        &["no input has 6"],
    );
    let absurd = restore(&bed, &savepoint, Restore::new().partitions(u32::MAX)).await;
    assert_mentions(&absurd.unwrap_err(), &["too many"]);
    bed.broker().grow_topic(&input, 6).await;
    // A task could not call this function, to tell which old task a window's key was in.
    let by_function = Restore::new().partitions(6).record_key("counts", |key| Ok(key.to_vec()));
    let refusal = restore(&bed, &savepoint, by_function).await.unwrap_err();
    assert_mentions(&refusal, &["the store \"counts\"", "different times", "a multiple"]);
    restore(&bed, &savepoint, Restore::new().partitions(6)).await.unwrap();
    // The second record was late in its old task, and so it stays.
    bed.produce(&input, [raw(&slow, "", 22_000), raw(&slow, "", 1000), raw(&fast, "", 9_000_001)])
        .await;
    finish(bed.start(&topology).await).await;
    let window =
        |key: &str, start: i64| ([key.as_bytes(), &start.to_be_bytes(), &[0; 4]].concat(), 2);
    assert_eq!(
        rows(&bed, "counts").await,
        [window(&slow, 20_000), window(&fast, 9_000_000)].into()
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn final_results_can_be_split_among_tasks_and_not_merged() {
    let bed = Bed::kafka();
    let input = bed.name("in");
    let (savepoint, _) = save_slow_and_fast(&bed, &counting_windows(&input, true)).await;
    bed.broker().grow_topic(&input, 6).await;
    let refusal = restore(&bed, &savepoint, Restore::new().partitions(6)).await.unwrap_err();
    assert_mentions(&refusal, &["final results of the store \"counts\"", "a multiple"]);
    bed.broker().grow_topic(&input, 8).await;
    restore(&bed, &savepoint, Restore::new().partitions(8)).await.unwrap();
    assert_eq!(Vec::from_iter(rows(&bed, "counts").await.into_values()), [1, 1]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_record_that_was_placed_by_the_old_count_never_reaches_a_task_without_its_state() {
    let bed = Bed::kafka();
    let (input, topology) = (bed.name("in"), counting_windows(&bed.name("in"), false));
    let (savepoint, [slow, _]) = save_slow_and_fast(&bed, &topology).await;
    bed.broker().grow_topic(&input, 6).await;
    restore(&bed, &savepoint, Restore::new().partitions(6)).await.unwrap();
    // The check outlasts a task's own commits.
    finish(bed.start(&topology).await).await;
    let before = rows(&bed, "counts").await;

    bed.broker().produce_to(&input, Some(0), vec![raw(&slow, "", 22_000)]).await;
    let stop = within(async {
        bed.try_start(&topology, |config| config).await?.run_until(pending::<()>()).await
    })
    .await
    .unwrap_err();
    assert_mentions(
        &stop,
        &["may still use the old count", "partition 0", "offset 1", "partitions(6)"],
    );
    let refusal = restore(&bed, &savepoint, Restore::new().partitions(6)).await.unwrap_err();
    assert_mentions(&refusal, &["has yet to process", &input, "partition 0", "offset 1"]);
    assert_eq!(rows(&bed, "counts").await, before);
}

/// Counts under the records' keys, and under those keys with a suffix. Keeps the latest timestamp in a memo.
fn counting_by_hand(input: &str) -> Topology {
    let mut builder = Topology::builder();
    let source = builder.source(input, Utf8, Utf8);
    let stores =
        ["plain", "suffixed"].map(|name| builder.store(StoreBuilder::key_value(name, Utf8, I64)));
    let mut node = builder.processor("count", source);
    let handles = stores.each_ref().map(|store| node.attach(store));
    let _: millbeck::Node<()> = node.build(run_with_init(
        (handles, None::<Memo>),
        |state, ctx| ctx.memo("latest").map(|memo| state.1 = Some(memo)),
        |(handles, memo), ctx, record: Text| {
            for (store, key) in
                handles.iter().zip([record.key.clone(), format!("{}/all", record.key)])
            {
                let count = ctx.store(*store).get(&key)?.unwrap_or(0);
                ctx.store(*store).put(&key, &(count + 1))?;
            }
            let latest = ctx.recall(memo.unwrap());
            anyhow::ensure!(
                record.timestamp == at(1000) || latest == Some(1000),
                "the memo is {latest:?}"
            );
            ctx.remember(memo.unwrap(), 1000);
            Ok(())
        },
    ));
    builder.build().unwrap()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_processors_stores_and_memos_move_only_by_the_users_word() {
    let bed = Bed::kafka();
    let input = bed.topic("in", 4).await;
    let topology = counting_by_hand(&input);
    bed.produce_keys(&input, 40, 2).await;
    finish(bed.start(&topology).await).await;
    let savepoint = save(&bed).await;
    bed.broker().grow_topic(&input, 6).await;
    let refusal =
        async |options: &Restore| restore(&bed, &savepoint, options.clone()).await.unwrap_err();

    let options = Restore::new().partitions(6).keyed_by_record("plain");
    assert_mentions(&refusal(&options).await, &["the store \"suffixed\"", "Restore::record_key"]);
    assert_mentions(
        &refusal(&options.clone().keyed_by_record("suffixed")).await,
        &["\"suffixed\" is not where"],
    );
    assert_mentions(
        &refusal(&options.clone().keyed_by_record("typo")).await,
        &["no store \"typo\""],
    );
    let panicking = options.clone().record_key("suffixed", |_| panic!("oh no"));
    assert_mentions(&refusal(&panicking).await, &["\"suffixed\" has no record key", "oh no"]);
    let options =
        options.record_key("suffixed", |key| Ok(key.strip_suffix(b"/all").unwrap().to_vec()));
    assert_mentions(&refusal(&options).await, &["the memo \"latest\"", "Restore::memo"]);

    restore(&bed, &savepoint, options.memo("latest", |all| Ok(*all.iter().max().unwrap())))
        .await
        .unwrap();
    bed.produce(&input, (0..40).map(|key| raw(&format!("k{key}"), "", 2000))).await;
    finish(bed.start(&topology).await).await;
    assert_eq!(rows(&bed, "plain").await, even_rows(40, 3));
    assert_eq!(Vec::from_iter(rows(&bed, "suffixed").await.into_values()), [3; 40]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_versioned_store_is_refused_by_name() {
    let bed = Bed::kafka();
    let builder = StreamsBuilder::new();
    let store = Materialized::named("history").versioned(Duration::from_secs(60));
    let _ = builder.stream(&*bed.name("in"), Utf8, Utf8).to_table("rows").materialize(store);
    let (savepoint, _) =
        save_slow_and_fast(&bed, &builder.build(Optimization::NONE).unwrap()).await;
    bed.broker().grow_topic(&bed.name("in"), 6).await;
    let refusal = restore(&bed, &savepoint, Restore::new().partitions(6)).await.unwrap_err();
    assert_mentions(&refusal, &["\"history\" is versioned", "repartition("]);
}
