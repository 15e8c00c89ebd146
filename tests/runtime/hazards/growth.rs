//! A running task's file follows its live data, although the task reads from snapshots of it.

use super::{keeping_rows, rows_store};
use crate::bed::*;

const KEYS: usize = 1000;
const ROUNDS: usize = 32;

/// Each round writes all keys, and is checkpointed. With `new_keys` it deletes the last round's.
async fn assert_level(new_keys: bool) {
    let bed = Bed::memory();
    let input = bed.topic("in", 1).await;
    let (topology, store) = keeping_rows(&input, rows_store());
    let application = bed.start_with(&topology, |it| it.set("checkpoint.interval.ms", 0)).await;
    let path = bed.state.path().join(&bed.id).join("millbeck/0_0.redb");
    let key = |round: usize, n: usize| format!("{:02}-{n:04}", if new_keys { round } else { 0 });
    let value = |round: usize| format!("{round:500}");
    let mut sizes = Vec::new();
    for round in 1..=ROUNDS {
        let before = application.stats().checkpoints;
        if new_keys {
            let deletions = (0..KEYS).map(|n| raw(&key(round - 1, n), "", 1).with_value(None));
            bed.produce(&input, deletions).await;
        }
        bed.produce(&input, (0..KEYS).map(|n| raw(&key(round, n), value(round), 1))).await;
        within(application.drain()).await.unwrap();
        until(async || application.stats().checkpoints > before).await;
        sizes.push(std::fs::metadata(&path).unwrap().len());
    }
    // redb may double a file once more. One that kept its history would be four times as large.
    let early = *sizes[..ROUNDS / 4].iter().max().unwrap();
    assert!(sizes.iter().all(|&size| size < 3 * early), "{sizes:?}");
    let rows = application.store(&store).range(..).await.unwrap().value;
    assert!(rows.into_iter().eq((0..KEYS).map(|n| (key(ROUNDS, n), value(ROUNDS)))));
    application.close().await.unwrap();
}

#[tokio::test]
async fn a_running_tasks_file_levels_off_while_its_keys_are_overwritten() {
    assert_level(false).await;
}

#[tokio::test]
async fn a_running_tasks_file_levels_off_while_keys_come_and_go() {
    assert_level(true).await;
}
