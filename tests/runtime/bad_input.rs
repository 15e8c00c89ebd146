use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use millbeck::serdes::{I64, Utf8};
use millbeck::{ErrorKind, ErrorPolicy, Reaction, TaskId, Topology};

use crate::bed::*;
use crate::topologies::*;

on_both_clusters!(
    a_bad_record_stops_the_application_until_a_policy_skips_it,
    a_handler_can_restart_the_task,
    a_task_that_keeps_restarting_does_not_stop_the_others,
    what_cannot_work_is_refused_at_start,
);

async fn a_bad_record_stops_the_application_until_a_policy_skips_it(bed: Bed) {
    let faults = [
        (&b"\xff"[..], ErrorKind::Decode),
        (b"error", ErrorKind::Processing),
        (b"panic", ErrorKind::Processing),
    ];
    for ((bad, kind), guarantee) in faults.into_iter().zip(GUARANTEES.into_iter().cycle()) {
        let bed = bed.sibling();
        let (input, output) = bed.in_and_out(1).await;
        let topology = through(
            &input,
            &output,
            run((), |(), ctx, record: Text| {
                anyhow::ensure!(record.value != "error", "it broke");
                assert_ne!(record.value, "panic");
                ctx.forward(record)
            }),
        );
        bed.produce(&input, [raw("k", "before", 1), raw("k", bad, 1), raw("k", "after", 1)]).await;
        for _ in 0..2 {
            let application = bed.start_with(&topology, |config| config.guarantee(guarantee)).await;
            let error =
                within(application.run_until(std::future::pending::<()>())).await.unwrap_err();
            assert_eq!(
                (error.kind(), error.task(), error.topic(), error.offset()),
                (kind, Some(TaskId::new(0, 0)), Some(&*input), Some(1))
            );
        }
        assert!(!bed.values(&output).await.contains(&"after".into()));

        let skipping = bed
            .start_with(&topology, |config| {
                config.guarantee(guarantee).error_policy(ErrorPolicy::skip())
            })
            .await;
        assert_eq!(finish(skipping).await.skipped, 1);
        let mut values = bed.values(&output).await;
        if guarantee == GUARANTEES[0] {
            values.dedup();
        }
        assert_eq!(values, ["before", "after"]);
    }
}

/// Counts, and then fails for as long as `fails` says so.
fn flaky(
    input: &str,
    output: &str,
    fails: impl Fn(&str, i64) -> bool + Send + Sync + 'static,
) -> Topology {
    let mut builder = Topology::builder();
    let store = builder.store(counts_store());
    let source = builder.source(input, Utf8, Utf8);
    let counted = count(&mut builder, source, &store);
    let checked = builder.processor("flaky", counted).build(run(
        Arc::new(fails),
        |fails, ctx, record: millbeck::Record<String, i64>| {
            anyhow::ensure!(!fails(&record.key, record.value), "the service is down");
            ctx.forward(record)
        },
    ));
    builder.sink(output, checked, Utf8, I64);
    builder.build().unwrap()
}

fn restarting(config: millbeck::ConfigBuilder) -> millbeck::ConfigBuilder {
    config.error_policy(ErrorPolicy::new(|_| Reaction::RestartTask))
}

async fn a_handler_can_restart_the_task(bed: Bed) {
    let (input, output) = bed.in_and_out(2).await;
    let attempts = AtomicU32::new(0);
    let topology = flaky(&input, &output, move |key, count| {
        (key, count) == ("k3", 300) && attempts.fetch_add(1, Ordering::Relaxed) < 3
    });
    bed.produce_keys(&input, 5, 500).await;
    assert!(finish(bed.start_with(&topology, restarting).await).await.rollbacks >= 3);
    bed.assert_counted(&output, 5, 500).await;
}

async fn a_task_that_keeps_restarting_does_not_stop_the_others(bed: Bed) {
    let (input, output) = bed.in_and_out(2).await;
    // With two partitions, "a" goes to the first and "abc" to the second.
    bed.produce(&input, [raw("a", "", 1), raw("abc", "", 1)]).await;
    let application =
        bed.start_with(&flaky(&input, &output, |key, _| key == "a"), restarting).await;
    until(async || !bed.records(&output).await.is_empty()).await;
    application.close().await.unwrap();
    assert_eq!(bed.counts(&output).await, [("abc".into(), vec![1])].into());
}

async fn what_cannot_work_is_refused_at_start(bed: Bed) {
    let (two, three) = tokio::join!(bed.topic("two", 2), bed.topic("three", 3));
    let missing = bed.name("missing");
    let refusal =
        async |topology: Topology| bed.try_start(&topology, |config| config).await.unwrap_err();
    for (input, output) in [(&missing, &two), (&two, &missing)] {
        let error = refusal(counting(input, output, counts_store()).0).await;
        assert_eq!((error.kind(), error.topic()), (ErrorKind::Topic, Some(&*missing)));
    }

    let joined = |store| {
        let mut builder = Topology::builder();
        let store = builder.store(store);
        let both = builder.source(&*two, Utf8, Utf8).merge(builder.source(&*three, Utf8, Utf8));
        let _ = count(&mut builder, both, &store);
        builder.build().unwrap()
    };
    assert_mentions(
        &refusal(joined(counts_store())).await,
        &["\"counts\"", &format!("{two:?} has 2"), &format!("{three:?} has 3")],
    );
    let uneven = joined(counts_store().without_copartitioning());
    finish(bed.start(&uneven).await).await;

    // Not even root can make a directory under a file.
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = bed.try_start(&uneven, |config| config.state_dir(file.path())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Storage);
    assert_mentions(&error, &["cannot write to the state directory", "state.dir"]);
}

#[tokio::test]
async fn settings_that_cannot_take_effect_are_refused() {
    use millbeck::{Application, Config, ErrorPolicy, MemoryCluster, Optimization, Reaction};

    let config = || Config::builder("app").memory_cluster(&MemoryCluster::new());
    let some = ErrorPolicy::skip().on(millbeck::ErrorKind::Decode, Reaction::DeadLetter);
    for policy in [ErrorPolicy::dead_letter(), some] {
        let error = config().error_policy(policy).build().unwrap_err();
        assert_mentions(&error, &["errors.dead.letter.queue.topic.name"]);
    }

    let builder = millbeck::dsl::StreamsBuilder::new();
    builder.stream("in", millbeck::serdes::Utf8, millbeck::serdes::Utf8).to("out");
    let all = config().set("topology.optimization", "all").build().unwrap();
    let started = Application::start(builder.build(Optimization::NONE).unwrap(), all).await;
    assert_mentions(&started.unwrap_err(), &["topology.optimization", "config.optimization()"]);
}
