//! Creating and restoring that are killed.

use std::process::{Command, Stdio};
use std::time::Instant;

use millbeck::Topology;
use millbeck::savepoint::Restore;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::sync::Notify;

use super::*;
use crate::process::{Process, example};
use crate::topologies::*;

const KEYS: usize = 2000;
const KILLS: u32 = 4;

/// An application that has counted each key once. With the least memory budget, its savepoints have several parts.
async fn counted(bed: &Bed) -> (Topology, String) {
    let (input, output) = bed.in_and_out(2).await;
    bed.produce_keys(&input, KEYS, 1).await;
    let file = bed.state.path().join("tool.properties");
    let settings = format!("memory.budget.bytes={}\nclient.path={}\n", 1 << 20, client_path());
    std::fs::write(&file, settings).unwrap();
    (counting_regrouped(&input, &output), format!("--config {}", file.display()))
}

/// Runs a command once to its end, and then `KILLS` times for a random part of that time. Each kill is in a later
/// part than the one before. `check` is called after every run.
async fn kill_repeatedly(bed: &Bed, verb: &str, flags: &str, mut check: impl AsyncFnMut()) {
    let seed =
        std::env::var("SAVEPOINT_SEED").map_or_else(|_| rand::random(), |it| it.parse().unwrap());
    println!("SAVEPOINT_SEED={seed}");
    let (mut random, began) = (StdRng::seed_from_u64(seed), Instant::now());
    command(bed, verb, flags).await.unwrap();
    let whole = began.elapsed();
    check().await;
    for kill in 0..KILLS {
        let mut tool = Command::new(example("../millbeck"));
        tool.args(["savepoint", verb, &bed.id, "--bootstrap-server", &bed.broker().address]);
        let process = Process::spawn(tool.args(flags.split_whitespace()).stdout(Stdio::null()));
        tokio::time::sleep((whole / KILLS).mul_f64(f64::from(kill) + random.random::<f64>())).await;
        drop(process);
        check().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_killed_create_leaves_the_application_running_and_no_partial_savepoint() {
    let bed = Bed::kafka();
    let (topology, config) = counted(&bed).await;
    let (application, mut each) = (bed.start(&topology).await, 1);
    within(application.drain()).await.unwrap();
    kill_repeatedly(&bed, "create", &format!("{config} --to {}", folder(&bed)), async || {
        bed.produce_keys(&bed.name("in"), KEYS, 1).await;
        each += 1;
    })
    .await;
    finish(application).await;
    assert_eq!(rows(&bed, "counts").await, even_rows(KEYS, each));

    let mut whole = Vec::new();
    for listed in Savepoint::list(&folder(&bed)).await.unwrap() {
        match listed.savepoint {
            Ok(savepoint) => {
                whole.push(savepoint.inspect(QUIETLY).await.map(|_| savepoint).unwrap())
            }
            Err(error) => assert_mentions(&error, &["no finished savepoint"]),
        }
    }
    restore(&bed, whole.last().unwrap(), Restore::new()).await.unwrap();
    finish(bed.start(&topology).await).await;
    assert_eq!(rows(&bed, "counts").await, even_rows(KEYS, each));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn no_application_starts_on_half_a_restore() {
    let bed = Bed::kafka();
    let (topology, config) = counted(&bed).await;
    finish(bed.start(&topology).await).await;
    let url = command(&bed, "create", &format!("{config} --to {}", folder(&bed))).await.unwrap();
    bed.produce_keys(&bed.name("in"), KEYS, 1).await;
    // Whether it starts on the state from before or from after the restore, it must come to the same counts.
    let is_barred = async || match bed.try_start(&topology, |config| config).await {
        Ok(application) => {
            finish(application).await;
            assert_eq!(rows(&bed, "counts").await, even_rows(KEYS, 2));
            false
        }
        Err(refusal) => {
            assert_mentions(&refusal, &["has not finished", url.trim()]);
            true
        }
    };
    let flags = format!("{config} --from {url} --execute");
    kill_repeatedly(&bed, "restore", &flags, async || _ = is_barred().await).await;

    // One attempt is certain to end among the records.
    let savepoint = Savepoint::open(&Location::parse(url.trim()).unwrap()).await.unwrap();
    let plan = savepoint
        .plan_restore(&bed.config().build().unwrap(), Restore::new(), QUIETLY)
        .await
        .unwrap();
    let has_written = Notify::new();
    let progress = |_, _| has_written.notify_one();
    tokio::select! {
        biased;
        () = has_written.notified() => {}
        ended = plan.execute(&progress) => panic!("it was not interrupted: {ended:?}"),
    }
    assert!(is_barred().await);
    assert_mentions(&try_save(&bed).await.unwrap_err(), &["has not finished"]);
    command(&bed, "restore", &flags).await.unwrap();
    assert_eq!(rows(&bed, "counts").await, even_rows(KEYS, 1));
    assert!(!is_barred().await);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_instance_that_is_past_its_startup_checks_is_barred_too() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    let application = bed.start(&counting_regrouped(&input, &output)).await;
    // Even in a format that this version cannot read.
    bed.produce(&bed.name("millbeck-control"), [raw("restoring", r#"{"version":2}"#, 1000)]).await;
    assert_mentions(&within(application.failed()).await, &["has not finished"]);
}
