//! Faults at moments that only the in-memory cluster can arrange.

use std::time::Duration;

use millbeck::serdes::{I64, Utf8};
use millbeck::{Fault, Guarantee, MemoryCluster, Topology};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::bed::*;
use crate::topologies::*;

const FAULTS: [Fault; 4] =
    [Fault::EvictMembers, Fault::FailDelivery, Fault::RefuseCommit, Fault::LoseCommitReply];

/// Two instances count through a repartition, while the seed picks faults, restarts and lost directories.
async fn storm(guarantee: Guarantee, seed: u64) -> (Bed, String, i64) {
    println!("seed {seed}");
    let (cluster, mut random) = (MemoryCluster::new(), StdRng::seed_from_u64(seed));
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let (input, output) = bed.in_and_out(2).await;
    let mut builder = Topology::builder();
    let store = builder.store(if seed.is_multiple_of(3) {
        counts_store().in_memory()
    } else {
        counts_store()
    });
    let source = builder.source(&*input, Utf8, Utf8);
    let moved = builder.repartition("moved", source, Utf8, Utf8);
    let counted = count(&mut builder, moved, &store);
    builder.sink(&*output, counted, Utf8, I64);
    let topology = builder.build().unwrap();
    let start = async |directory: u32| {
        let tuned = |config: millbeck::ConfigBuilder| {
            config
                .guarantee(guarantee)
                .commit_interval(Duration::from_millis(5))
                .max_replay_records(16)
                .standby_replicas(seed as usize % 2)
                .set("acceptable.recovery.lag", seed % 4 * 10)
        };
        bed.start_with(&topology, |config| {
            tuned(config).state_dir(bed.state.path().join(directory.to_string()))
        })
        .await
    };

    let mut instances = vec![(0, start(0).await), (1, start(1).await)];
    let processed = |instances: &[(u32, millbeck::Application)]| {
        instances.iter().map(|(_, app)| app.stats().processed).sum::<u64>()
    };
    for round in 2..7 {
        let before = processed(&instances);
        bed.produce_keys(&input, 10, 20).await;
        let ahead = random.random_range(1..200);
        until(async || processed(&instances) >= before + ahead).await;
        if random.random_bool(0.3) {
            let (directory, application) = instances.swap_remove(random.random_range(0..2));
            // A waiting fault may hit the last commit, which must lose nothing either.
            let _ = application.close().await;
            let directory = if random.random_bool(0.5) { directory } else { round };
            instances.push((directory, start(directory).await));
        }
        cluster.inject(*FAULTS.choose(&mut random).unwrap());
    }
    bed.produce_keys(&input, 10, 20).await;
    within(instances[0].1.drain()).await.unwrap();
    for (_, application) in instances {
        let _ = application.close().await;
    }
    let logged = bed.counts(&bed.name("counts-changelog")).await;
    for (key, counts) in bed.counts(&output).await {
        assert_eq!(
            logged[&key].last(),
            counts.last(),
            "the changelog and the output disagree on {key}"
        );
    }
    (bed, output, 120)
}

#[tokio::test(flavor = "multi_thread")]
async fn exactly_once_no_fault_loses_or_doubles_a_record() {
    let run = |seed| async move {
        let (bed, output, each) = storm(Guarantee::ExactlyOnce, seed).await;
        bed.assert_counted(&output, 10, each).await;
    };
    futures::future::join_all((0..24).map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn at_least_once_no_fault_loses_a_record() {
    let run = |seed| async move {
        let (bed, output, each) = storm(Guarantee::AtLeastOnce, seed).await;
        let counts = bed.counts(&output).await;
        assert!(
            counts.len() == 10
                && counts.values().all(|counts| (1..=each).all(|count| counts.contains(&count))),
            "seed {seed}: {counts:?}"
        );
    };
    futures::future::join_all((0..24).map(run)).await;
}

#[tokio::test]
async fn at_least_once_a_close_does_not_commit_past_a_failed_delivery() {
    let cluster = MemoryCluster::new();
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store());
    let at_least_once = |config: millbeck::ConfigBuilder| config.guarantee(Guarantee::AtLeastOnce);
    let application = bed.start_with(&topology, at_least_once).await;
    within(application.drain()).await.unwrap();
    cluster.inject(Fault::FailDelivery);
    bed.produce_keys(&input, 1, 1).await;
    until(async || application.stats().processed == 1).await;
    assert_mentions(&application.close().await.unwrap_err(), &["FailDelivery"]);
    assert_eq!(bed.records(&bed.name("counts-changelog")).await, []);

    finish(bed.start_with(&topology, at_least_once).await).await;
    bed.assert_counted(&output, 1, 1).await;
}

#[tokio::test]
async fn a_close_whose_last_commit_is_fenced_succeeds_and_loses_nothing() {
    let cluster = MemoryCluster::new();
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store());
    let rarely = |config: millbeck::ConfigBuilder| config.commit_interval(Duration::from_secs(5));
    let application = bed.start_with(&topology, rarely).await;
    within(application.drain()).await.unwrap();
    bed.produce_keys(&input, 1, 1).await;
    until(async || application.stats().processed == 1).await;
    cluster.inject(Fault::EvictMembers);
    application.close().await.unwrap();
    assert_eq!(bed.records(&output).await, []);

    finish(bed.start(&topology).await).await;
    bed.assert_counted(&output, 1, 1).await;
}

#[tokio::test]
async fn a_rollback_before_the_first_commit_does_not_move_latest_on() {
    let cluster = MemoryCluster::new();
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let (input, output) = bed.in_and_out(1).await;
    bed.produce(&input, [raw("k", "before", 1)]).await;
    (0..3).for_each(|_| cluster.inject(Fault::RefuseCommit));
    let topology = through(&input, &output, run((), |(), ctx, record| ctx.forward(record)));
    let application = bed
        .start_with(&topology, |config| config.offset_reset(millbeck::OffsetReset::Latest))
        .await;
    until(async || application.stats().rollbacks > 0).await;
    bed.produce(&input, [raw("k", "after", 1)]).await;
    finish(application).await;
    assert_eq!(bed.values(&output).await, ["after"]);
}
