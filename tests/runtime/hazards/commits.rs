//! Only finished work is committed, and none of it is left waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use millbeck::serdes::{I64, Utf8};
use millbeck::{
    ConfigBuilder, ErrorKind, Every, Fault, Guarantee, MemoryCluster, Record, State, Topology,
};

use crate::bed::*;
use crate::topologies::*;

on_both_clusters!(
    a_record_that_fails_halfway_leaves_nothing_in_its_store,
    a_lone_tick_is_committed_by_the_commit_interval,
);

async fn a_record_that_fails_halfway_leaves_nothing_in_its_store(bed: Bed) {
    let check = async |bed: Bed, guarantee: Guarantee| {
        let ((input, output), mut builder) = (bed.in_and_out(1).await, Topology::builder());
        let (store, source) = (builder.store(counts_store()), builder.source(&*input, Utf8, Utf8));
        let counted = count(&mut builder, source, &store);
        let failing = run((), |(), ctx, record: Record<String, i64>| {
            ctx.forward(record)?;
            anyhow::bail!("it broke")
        });
        let forwarded = builder.processor("fail", counted).build(failing);
        builder.sink(&*output, forwarded, Utf8, I64);
        bed.produce_keys(&input, 1, 1).await;
        let application =
            bed.start_with(&builder.build().unwrap(), |config| config.guarantee(guarantee)).await;
        let error = within(application.failed()).await;
        assert_eq!((error.kind(), error.offset()), (ErrorKind::Processing, Some(0)));

        let (mended, _) = counting(&input, &output, counts_store());
        let stats = finish(bed.start_with(&mended, |it| it.guarantee(guarantee)).await).await;
        assert_eq!((stats.processed, stats.restored), (1, 0));
        bed.assert_counted(&bed.name("counts-changelog"), 1, 1).await;
        bed.assert_counted(&output, 1, 1).await;
    };
    tokio::join!(
        check(bed.sibling(), Guarantee::AtLeastOnce),
        check(bed.sibling(), Guarantee::ExactlyOnce)
    );
}

/// No later tick, record, drain or close can be what causes the commit.
async fn a_lone_tick_is_committed_by_the_commit_interval(bed: Bed) {
    const INTERVAL: Duration = Duration::from_secs(1);
    let ((input, output), armed) = (bed.in_and_out(1).await, Arc::new(AtomicBool::new(false)));
    let mut builder = Topology::builder();
    let (store, source) = (builder.store(counts_store()), builder.source(&*input, Utf8, Utf8));
    let mut node = builder.processor("tick", source);
    let state = (node.attach(&store), armed.clone());
    let ticks = node.build(run_with_init(
        state,
        |_, ctx| {
            let every = Every::wall_clock(Duration::from_millis(20));
            ctx.schedule(every, |this: &mut Run<_, Text, Record<String, i64>>, ctx, now| {
                let (counts, armed): &(Counts, Arc<AtomicBool>) = &this.state;
                if !armed.swap(false, Ordering::Relaxed) {
                    return Ok(());
                }
                ctx.store(*counts).put(&"k0".into(), &1)?;
                ctx.forward(Record::new("k0".to_owned(), 1, now))
            })
            .map(drop)
        },
        |_, _, _: Text| Ok(()),
    ));
    builder.sink(&*output, ticks, Utf8, I64);
    let application =
        bed.start_with(&builder.build().unwrap(), |config| config.commit_interval(INTERVAL)).await;
    within(application.drain()).await.unwrap();
    until(async || application.stats().commits > 0).await;

    let (before, began) = (application.stats().commits, Instant::now());
    armed.store(true, Ordering::Relaxed);
    until(async || application.stats().commits > before).await;
    // Room for a busy machine, and still far short of the transaction's timeout.
    assert!(began.elapsed() < 3 * INTERVAL, "the commit took {:?}", began.elapsed());
    // The broker writes a transaction's markers after it has answered.
    for topic in [output, bed.name("counts-changelog")] {
        let counts = eventually(async || bed.counts(&topic).await.remove("k0")).await;
        assert_eq!(counts, [1]);
    }
    let stats = finish(application).await;
    assert_eq!((stats.commits, stats.rollbacks), (before + 1, 0));
}

#[tokio::test]
async fn at_least_once_a_drop_does_not_commit_past_a_failed_delivery() {
    let cluster = MemoryCluster::new();
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let (input, output) = bed.in_and_out(1).await;
    // With no store, no changelog write comes between the output and the commit.
    let topology = through(&input, &output, run((), |(), ctx, record| ctx.forward(record)));
    let at_least_once = |config: ConfigBuilder| config.guarantee(Guarantee::AtLeastOnce);
    let application = bed.start_with(&topology, at_least_once).await;
    within(application.drain()).await.unwrap();
    cluster.inject(Fault::FailDelivery);
    bed.produce(&input, [raw("k", "v", 1)]).await;
    until(async || application.stats().processed == 1).await;
    let handle = application.handle();
    drop(application);
    until(async || matches!(handle.state(), State::Closed | State::Failed)).await;
    assert_eq!((handle.state(), bed.records(&output).await.len()), (State::Failed, 0));

    assert_eq!(finish(bed.start_with(&topology, at_least_once).await).await.processed, 1);
    assert_eq!(bed.values(&output).await, ["v"]);
}
