use std::time::Duration;

use millbeck::serdes::{Bytes, I64, Nullable, Utf8};
use millbeck::{
    ErrorKind, Every, Guarantee, Headers, Record, Repartition, Source, StoreBuilder, Topology,
};

use crate::bed::*;
use crate::topologies::*;

on_both_clusters!(
    counts_survive_restarts_with_and_without_local_state,
    null_empty_and_timestamp_0_keep_their_meaning,
    the_cache_gives_one_update_per_commit_unless_it_is_off,
    caches_in_a_row_release_many_keys_whole_and_in_order,
    a_punctuators_work_commits_while_input_is_idle,
    a_processor_can_ask_for_a_commit_and_close_makes_one,
    memory_pressure_forces_commits_and_checkpoints,
    a_store_with_no_changelog_keeps_its_file,
    a_pattern_reads_every_match_and_a_sink_picks_topics,
    a_dropped_application_closes,
);

async fn counts_survive_restarts_with_and_without_local_state(bed: Bed) {
    for (guarantee, persistent) in [
        (Guarantee::AtLeastOnce, true),
        (Guarantee::ExactlyOnce, true),
        (Guarantee::ExactlyOnce, false),
    ] {
        let mut bed = bed.sibling();
        let (input, output) = bed.in_and_out(2).await;
        let mut builder = Topology::builder();
        let store =
            builder.store(if persistent { counts_store() } else { counts_store().in_memory() });
        let source = builder.source(&*input, Utf8, Utf8);
        let moved =
            builder.repartition(Repartition::named("moved").partitions(3), source, Utf8, Utf8);
        let counted = count(&mut builder, moved, &store);
        builder.sink(&*output, counted, Utf8, I64);
        let topology = builder.build().unwrap();

        for run in 1..=3 {
            bed.produce_keys(&input, 20, 5).await;
            let application = bed.start_with(&topology, |config| config.guarantee(guarantee)).await;
            within(application.drain()).await.unwrap();
            until(async || application.tasks().len() == 5).await;
            assert_eq!(
                application.store(&store).get(&"k7".into()).await.unwrap().value,
                Some(5 * run)
            );
            assert_eq!(application.store(&store).get(&"absent".into()).await.unwrap().value, None);
            let stats = finish(application).await;
            assert_eq!(
                stats.restored > 0,
                run == 3 || (run == 2 && !persistent),
                "run {run}: {stats:?}"
            );
            if run == 2 {
                bed.lose_state();
            }
        }
        bed.assert_counted(&output, 20, 15).await;
    }
}

async fn null_empty_and_timestamp_0_keep_their_meaning(mut bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let mut builder = Topology::builder();
    let store = builder.store(StoreBuilder::key_value("table", Utf8, Nullable(Bytes)));
    let at_zero = millbeck::TimestampExtractor::new(|_, _| Ok(Some(at(0))));
    let source = builder.source(Source::topic(&input).timestamps(at_zero), Utf8, Nullable(Bytes));
    let moved = builder.repartition("moved", source, Utf8, Nullable(Bytes));
    let mut node = builder.processor("table", moved);
    let table = node.attach(&store);
    let rows = node.build(run(table, |table, ctx, row: Record<String, Option<Vec<u8>>>| {
        anyhow::ensure!(
            row.timestamp == at(0) && row.headers.len() == 1,
            "the repartition changed {row:?}"
        );
        ctx.store(*table).put(&row.key, &row.value)?;
        ctx.forward(row)
    }));
    builder.sink(&*output, rows, Utf8, Nullable(Bytes));
    let topology = builder.build().unwrap();

    let headers: Headers = [("h", None)].into_iter().collect();
    let rows = [raw("a", "", 1), raw("b", "x", 1), raw("b", "", 1).with_value(None)]
        .map(|row| row.with_headers(headers.clone()));
    for part in [&rows[..2], &rows[2..]] {
        bed.produce(&input, part.to_vec()).await;
        finish(bed.start(&topology).await).await;
    }
    assert_eq!(bed.records(&output).await, rows.clone().map(|row| row.with_timestamp(at(0))));

    bed.lose_state();
    let application = bed.start(&topology).await;
    assert_eq!(
        eventually(async || application
            .store(&store)
            .get(&"a".into())
            .await
            .ok()
            .map(|it| it.value))
        .await,
        Some(Some(vec![]))
    );
    assert_eq!(application.store(&store).get(&"b".into()).await.unwrap().value, None);
    application.close().await.unwrap();
}

/// Commits only when it is asked to, or closed.
fn rarely_committing(config: millbeck::ConfigBuilder) -> millbeck::ConfigBuilder {
    config.guarantee(Guarantee::AtLeastOnce).commit_interval(Duration::from_secs(3600))
}

async fn the_cache_gives_one_update_per_commit_unless_it_is_off(bed: Bed) {
    for (cache_bytes, updates) in [(1000, vec![4]), (0, vec![1, 2, 3, 4])] {
        let bed = bed.sibling();
        let (input, output) = bed.in_and_out(1).await;
        bed.produce_keys(&input, 2, 4).await;
        let (topology, _) = counting(&input, &output, counts_store().with_cache());
        let application = bed
            .start_with(&topology, |config| {
                rarely_committing(config).set("statestore.cache.max.bytes", cache_bytes)
            })
            .await;
        until(async || application.stats().processed == 8).await;
        application.close().await.unwrap();
        assert_eq!(bed.counts(&output).await["k1"], updates);
        assert_eq!(bed.counts(&bed.name("counts-changelog")).await["k1"], [4]);
    }
}

async fn caches_in_a_row_release_many_keys_whole_and_in_order(bed: Bed) {
    const KEYS: usize = 7000;
    let ((input, output), mut builder) = (bed.in_and_out(1).await, Topology::builder());
    let [first, second] = ["first", "second"]
        .map(|name| builder.store(StoreBuilder::key_value(name, Utf8, I64).with_cache()));
    let source = builder.source(&*input, Utf8, Utf8);
    let counted = count(&mut builder, source, &first);
    let as_text = run((), |(), ctx, record: Record<String, i64>| {
        ctx.forward(record.with_value(String::new()))
    });
    let texts = builder.processor("text", counted).build(as_text);
    let counted = count(&mut builder, texts, &second);
    builder.sink(&*output, counted, Utf8, I64);
    bed.produce_keys(&input, KEYS, 2).await;
    let application = bed.start_with(&builder.build().unwrap(), rarely_committing).await;
    until(async || application.stats().processed == 2 * KEYS as u64).await;
    application.close().await.unwrap();
    let released =
        bed.records(&output).await.into_iter().map(|it| (utf8(&it.key), long(&it.value)));
    assert!(released.eq((0..KEYS).map(|key| (format!("k{key}"), 1))));
}

async fn a_punctuators_work_commits_while_input_is_idle(bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let mut builder = Topology::builder();
    let store = builder.store(counts_store());
    let source = builder.source(&*input, Utf8, Utf8);
    let mut node = builder.processor("tick", source);
    let ticks = node.attach(&store);
    let ticks = node.build(run_with_init(
        ticks,
        |_, ctx| {
            ctx.schedule(Every::wall_clock(Duration::from_millis(20)), |this, ctx, now| {
                let count = ctx.store(this.state).get(&"k0".into())?.unwrap_or(0) + 1;
                ctx.store(this.state).put(&"k0".into(), &count)?;
                ctx.forward(Record::new("k0".to_owned(), count, now))
            })?;
            Ok(())
        },
        |_, _, _: Text| Ok(()),
    ));
    builder.sink(&*output, ticks, Utf8, I64);
    let application = bed.start(&builder.build().unwrap()).await;
    until(async || bed.records(&output).await.len() >= 20).await;
    assert_eq!(application.stats().rollbacks, 0);
    application.close().await.unwrap();
    let logged = *bed.counts(&bed.name("counts-changelog")).await["k0"].last().unwrap();
    bed.assert_counted(&output, 1, logged).await;
}

async fn a_processor_can_ask_for_a_commit_and_close_makes_one(bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let topology = through(
        &input,
        &output,
        run((), |(), ctx, record: Text| {
            if record.value == "commit" {
                ctx.request_commit();
            }
            ctx.forward(record)
        }),
    );
    let application = bed.start_with(&topology, rarely_committing).await;
    bed.produce(&input, [raw("k", "commit", 1)]).await;
    until(async || application.stats().commits == 1).await;
    bed.produce(&input, [raw("k", "plain", 1)]).await;
    // At least once, output does not wait for a commit.
    until(async || bed.records(&output).await.len() == 2).await;
    assert_eq!(application.stats().commits, 1);
    application.close().await.unwrap();
    assert_eq!(finish(bed.start_with(&topology, rarely_committing).await).await.processed, 0);
    assert_eq!(bed.values(&output).await, ["commit", "plain"]);
}

async fn memory_pressure_forces_commits_and_checkpoints(bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    bed.produce_keys(&input, 3000, 2).await;
    let (topology, _) = counting(&input, &output, counts_store());
    let application = bed
        .start_with(&topology, |config| {
            rarely_committing(config).set("statestore.uncommitted.max.bytes", 10_000)
        })
        .await;
    until(async || application.stats().processed == 6000).await;
    let stats = finish(application).await;
    assert!(stats.commits > 5 && stats.checkpoints > 5, "{stats:?}");
    bed.assert_counted(&output, 3000, 2).await;
}

async fn a_store_with_no_changelog_keeps_its_file(bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store().without_changelog());
    for _ in 0..2 {
        bed.produce_keys(&input, 3, 2).await;
        let application = bed.start(&topology).await;
        until(async || application.stats().checkpoints > 0).await;
        finish(application).await;
    }
    bed.assert_counted(&output, 3, 4).await;
}

async fn a_pattern_reads_every_match_and_a_sink_picks_topics(bed: Bed) {
    let (a, b, odd, even) = tokio::join!(
        bed.topic("in-a", 1),
        bed.topic("in-b", 3),
        bed.topic("odd", 1),
        bed.topic("even", 2)
    );
    let mut builder = Topology::builder();
    let source = builder.source(Source::pattern(bed.name("(in-.*|.*-control)")), Utf8, Utf8);
    builder.sink(millbeck::Sink::dynamic(|record: &Text| record.value.clone()), source, Utf8, Utf8);
    let application = bed
        .start_with(&builder.build().unwrap(), |config| config.set("topics.check.interval.ms", 100))
        .await;
    bed.produce(&a, [raw("1", &odd, 1), raw("2", &even, 1)]).await;
    bed.produce(&b, [raw("3", &odd, 1)]).await;
    let late = bed.topic("in-late", 4).await;
    bed.produce(&late, [raw("5", &odd, 1)]).await;
    until(async || application.tasks().len() == 4).await;
    within(application.drain()).await.unwrap();
    assert_eq!((bed.records(&odd).await.len(), bed.records(&even).await.len()), (3, 1));

    bed.produce(&a, [raw("6", bed.name("nowhere"), 1)]).await;
    let error = within(application.failed()).await;
    assert_eq!((error.kind(), error.topic()), (ErrorKind::Topic, Some(&*bed.name("nowhere"))));
}

async fn a_dropped_application_closes(bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store());
    bed.produce_keys(&input, 1, 3).await;
    let with_no_deadline = |config| rarely_committing(config).set("close.timeout.ms", 3_600_000);
    let application = bed.start_with(&topology, with_no_deadline).await;
    until(async || application.stats().processed == 3).await;
    assert_mentions(
        &bed.try_start(&topology, |config| config).await.unwrap_err(),
        &["locked by another instance"],
    );
    drop(application);
    let again = eventually(async || bed.try_start(&topology, rarely_committing).await.ok()).await;
    let stats = finish(again).await;
    assert_eq!((stats.processed, stats.restored), (0, 0));
}
