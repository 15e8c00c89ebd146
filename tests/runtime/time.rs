use std::time::Duration;

use millbeck::serdes::Utf8;
use millbeck::{OffsetReset, Record, Source, Topology};

use crate::bed::*;
use crate::topologies::*;

on_both_clusters!(
    the_lowest_timestamp_goes_first_across_partitions,
    a_task_waits_for_an_idle_partition_as_long_as_it_is_told,
    partition_time_survives_a_restart,
    a_restart_repeats_only_a_tick_that_was_not_finished,
    offset_reset_is_per_source,
);

async fn merging(bed: &Bed) -> (Topology, [String; 3]) {
    let (a, b, output) = tokio::join!(bed.topic("a", 1), bed.topic("b", 1), bed.topic("out", 1));
    let mut builder = Topology::builder();
    let both = builder.source(&*a, Utf8, Utf8).merge(builder.source(&*b, Utf8, Utf8));
    builder.sink(&*output, both, Utf8, Utf8);
    (builder.build().unwrap(), [a, b, output])
}

async fn the_lowest_timestamp_goes_first_across_partitions(bed: Bed) {
    let (topology, [a, b, output]) = merging(&bed).await;
    // One side is far slower to fetch, and both take many fetches.
    bed.produce(&a, (1..=3000).map(|n| raw("k", "x".repeat(2000), 2 * n))).await;
    bed.produce(&b, (1..=3000).map(|n| raw("k", "", 2 * n - 1))).await;
    finish(bed.start(&topology).await).await;
    assert!(
        bed.records(&output).await.iter().map(|record| record.timestamp.as_millis()).eq(1..=6000)
    );
}

async fn a_task_waits_for_an_idle_partition_as_long_as_it_is_told(bed: Bed) {
    let (topology, [a, b, output]) = merging(&bed).await;
    bed.produce(&a, [raw("k", "20", 20)]).await;
    let patient = bed
        .start_with(&topology, |config| config.max_task_idle(Some(Duration::from_secs(3600))))
        .await;
    until(async || patient.stats().commits > 0).await;
    bed.produce(&b, [raw("k", "10", 10)]).await;
    until(async || patient.stats().processed > 0).await;
    patient.close().await.unwrap();
    assert_eq!(bed.values(&output).await, ["10"]);

    finish(
        bed.start_with(&topology, |config| config.max_task_idle(Some(Duration::from_millis(200))))
            .await,
    )
    .await;
    bed.produce(&a, [raw("k", "30", 30)]).await;
    finish(bed.start_with(&topology, |config| config.max_task_idle(None)).await).await;
    assert_eq!(bed.values(&output).await, ["10", "20", "30"]);
}

async fn partition_time_survives_a_restart(mut bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let topology = through(
        &input,
        &output,
        run((), |(), ctx, record: Text| {
            let stream_time = ctx.stream_time().unwrap().to_string();
            ctx.forward(record.with_value(stream_time))
        }),
    );
    for times in [[9000, 100], [200, 9500]] {
        bed.produce(&input, times.map(|time| raw("k", "", time))).await;
        finish(bed.start(&topology).await).await;
        bed.lose_state();
    }
    assert_eq!(bed.values(&output).await, ["9000", "9000", "9000", "9500"]);
}

async fn a_restart_repeats_only_a_tick_that_was_not_finished(bed: Bed) {
    let (input, output) = bed.in_and_out(1).await;
    let ticking = |finishes: bool| {
        let processor = run_with_init(
            (finishes, false),
            |_, ctx| {
                let every = millbeck::Every::stream_time(Duration::from_millis(10));
                ctx.schedule(every, |this: &mut Run<(bool, bool), Text, Text>, ctx, now| {
                    let (finishes, again) = this.state;
                    if !again {
                        ctx.forward(Record::new("tick".into(), now.to_string(), now))?;
                    }
                    this.state.1 = !finishes;
                    if finishes { Ok(()) } else { ctx.call_again() }
                })
                .map(drop)
            },
            |_, _, _| Ok(()),
        );
        through(&input, &output, processor)
    };
    for time in [12, 15] {
        bed.produce(&input, [raw("k", "", time)]).await;
        finish(bed.start(&ticking(true)).await).await;
    }
    bed.produce(&input, [raw("k", "", 21)]).await;
    let endless = bed.start(&ticking(false)).await;
    until(async || bed.values(&output).await.len() == 2).await;
    endless.close().await.unwrap();
    let resumed = bed.start(&ticking(true)).await;
    until(async || bed.values(&output).await.len() == 3).await;
    finish(resumed).await;
    assert_eq!(bed.values(&output).await, ["12", "21", "21"]);
}

async fn offset_reset_is_per_source(bed: Bed) {
    let (old, new, output) =
        tokio::join!(bed.topic("old", 1), bed.topic("new", 1), bed.topic("out", 1));
    let mut builder = Topology::builder();
    for source in [Source::topic(&old), Source::topic(&new).offset_reset(OffsetReset::Latest)] {
        let source = builder.source(source, Utf8, Utf8);
        builder.sink(&*output, source, Utf8, Utf8);
    }
    let topology = builder.build().unwrap();
    bed.produce(&old, [raw("k", "read", 1)]).await;
    bed.produce(&new, [raw("k", "passed over", 1)]).await;

    let refusing = bed.sibling();
    let error = within(
        refusing
            .start_with(&topology, |config| config.offset_reset(OffsetReset::Fail))
            .await
            .failed(),
    )
    .await;
    assert_mentions(&error, &["no committed offset", &old, "auto.offset.reset"]);

    finish(bed.start(&topology).await).await;
    // The place where "latest" started is committed, so a restart misses nothing.
    bed.produce(&new, [raw("k", "while stopped", 1)]).await;
    finish(bed.start(&topology).await).await;
    assert_eq!(bed.values(&output).await, ["read", "while stopped"]);
}

#[tokio::test]
async fn an_input_that_had_caught_up_is_asked_again_when_it_runs_out() {
    let cluster = millbeck::MemoryCluster::new();
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let (a, b, output) = tokio::join!(bed.topic("a", 1), bed.topic("b", 1), bed.topic("out", 1));
    let mut builder = Topology::builder();
    let both = builder.source(Source::topics([&a, &b]), Utf8, Utf8);
    // Each record of `a` is followed by another, which arrives while it is being processed.
    let followed = builder.processor("follow", both).build(run(
        (cluster, topic(&a)),
        |(cluster, a), ctx, record: Text| {
            if record.timestamp < at(9) {
                cluster.produce(a, text("k", "", record.timestamp.as_millis() + 1))?;
            }
            ctx.forward(record)
        },
    ));
    builder.sink(&*output, followed, Utf8, Utf8);
    bed.produce(&a, [raw("k", "", 1)]).await;
    bed.produce(&b, [raw("k", "", 10)]).await;
    finish(bed.start(&builder.build().unwrap()).await).await;
    let times: Vec<i64> =
        bed.records(&output).await.iter().map(|record| record.timestamp.as_millis()).collect();
    assert_eq!(times, Vec::from_iter(1..=10));
}
