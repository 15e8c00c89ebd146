//! Instances that write their counts to a real PostgreSQL, while they and the server are broken.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use super::{BALLAST, BUSY_KEYS, Fleet, Status, TASKS};
use crate::bed::*;
use crate::databases::server::Server;

/// `history` has no constraint that would keep a duplicate out. Its `id` records the order of the writes.
const TABLES: &str = "
    CREATE TABLE history (id bigserial, key text, count bigint);
    CREATE TABLE latest (key text PRIMARY KEY, count bigint)";

async fn number(server: &Server, query: &str) -> i64 {
    server.rows(query).await[0].parse().unwrap()
}

async fn rows_in_history(server: &Server) -> i64 {
    number(server, "SELECT count(*) FROM history").await
}

/// Waits until these instances share all tasks, and every partition of both sinks has moved on since.
async fn await_writing(fleet: &Fleet, server: &Server, names: &[&str]) {
    until(async || {
        let statuses = Vec::from_iter(names.iter().map(|name| fleet.status(name)));
        let tasks = BTreeSet::from_iter(statuses.iter().flat_map(|status| &status.tasks));
        let has_share =
            |it: &Status| it.state == "Running" && it.tasks.len() == 3 * TASKS / names.len();
        tasks.len() == 3 * TASKS && statuses.iter().all(has_share)
    })
    .await;
    let query = "SELECT sink, partition, split_part(position, ':', 3) FROM millbeck_positions";
    let before = server.rows(query).await;
    until(async || {
        let now = server.rows(query).await;
        now.len() == 2 * TASKS && now.iter().all(|position| !before.contains(position))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kafka and PostgreSQL"]
async fn the_tables_equal_the_committed_results_after_kills_freezes_and_a_crash_of_the_database() {
    let (mut server, mut fleet) = tokio::join!(Server::start(false, TABLES), Fleet::new());
    let mode = format!("postgres:{}", server.port);
    let (static_a, dynamic_b) = ([&*mode, "group.instance.id=a"], [&*mode]);

    // Kills in the middle of a backlog.
    for _ in 0..2 {
        let before = rows_in_history(&server).await;
        fleet.start("a", &static_a);
        until(async || rows_in_history(&server).await > before).await;
        fleet.members.remove("a");
    }
    fleet.start("a", &static_a);
    fleet.start("b", &dynamic_b);
    await_writing(&fleet, &server, &["a", "b"]).await;

    server.crash_and_restart().await;
    await_writing(&fleet, &server, &["a", "b"]).await;

    // Locks on the tables stop every writer in its transaction, with its position locked. There `b` is frozen.
    let blocker = server.connect().await;
    blocker.batch_execute("BEGIN; LOCK history, latest").await.unwrap();
    let blocked = "SELECT count(*) FROM pg_locks WHERE locktype = 'relation' AND NOT granted";
    until(async || number(&server, blocked).await >= 2 * TASKS as i64).await;
    let ended_sessions = || server.log().matches("due to administrator command").count();
    let ended_before = ended_sessions();
    fleet.members["b"].process.signal("STOP");
    blocker.batch_execute("COMMIT").await.unwrap();
    await_writing(&fleet, &server, &["a"]).await;
    assert!(ended_sessions() > ended_before, "the successor did not end the frozen transactions");
    *fleet.members["b"].status.lock().unwrap() = Status::default();
    fleet.members["b"].process.signal("CONT");
    await_writing(&fleet, &server, &["a", "b"]).await;

    fleet.members.remove("b");
    await_writing(&fleet, &server, &["a"]).await;

    fleet.feeding.store(false, Ordering::Relaxed);
    let rounds = fleet.feeder.take().unwrap().join().unwrap();
    let total = BALLAST as i64 + rounds * BUSY_KEYS as i64;
    rises_to(total, async || rows_in_history(&server).await).await;
    rises_to(total, async || number(&server, "SELECT coalesce(sum(count), 0) FROM latest").await)
        .await;
    fleet.close("a").await;

    let committed = fleet.bed.counts(&fleet.bed.name("out")).await;
    assert_eq!(committed.values().map(Vec::len).sum::<usize>() as i64, total);
    let all = committed
        .iter()
        .flat_map(|(key, counts)| counts.iter().map(move |it| format!("{key}|{it}")));
    let history = server.rows("SELECT key, count FROM history ORDER BY key, id").await;
    assert!(all.eq(history), "a row of `history` is lost, doubled or out of order");
    let last = committed.iter().map(|(key, counts)| format!("{key}|{}", counts[counts.len() - 1]));
    let latest = server.rows("SELECT key, count FROM latest ORDER BY key").await;
    assert!(last.eq(latest), "a row of `latest` is wrong");
}
