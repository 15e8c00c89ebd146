//! Instances as real processes on a real broker, exactly once, under steady input.

#[cfg(feature = "postgres")]
mod postgres;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use millbeck::TaskId;
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::producer::{BaseProducer, Producer};
use serde::Deserialize;

use crate::bed::*;
use crate::kafka::{ask_coordinator, committed_offsets, offsets, send};
use crate::process::{Process, example};

const TASKS: usize = 6;
/// Keys that are written once at the start. They make each changelog at least `LONG`.
const BALLAST: usize = 36_000;
const LONG: u64 = 5000;
const BUSY_KEYS: usize = 30;

#[derive(Clone, Debug, Default, Deserialize)]
struct Status {
    state: String,
    tasks: BTreeSet<TaskId>,
    commits: u64,
    replicated: u64,
    longest_restore: u64,
}

struct Member {
    process: Process,
    status: Arc<Mutex<Status>>,
}

struct Fleet {
    bed: Bed,
    members: BTreeMap<&'static str, Member>,
    feeding: Arc<AtomicBool>,
    /// Gives the number of records for each busy key.
    feeder: Option<JoinHandle<i64>>,
    /// The number of records that a test has added for the key "slow".
    slow: i64,
}

impl Fleet {
    async fn new() -> Self {
        let (bed, feeding) = (Bed::kafka(), Arc::new(AtomicBool::new(true)));
        let (input, _) = bed.in_and_out(TASKS as u32).await;
        bed.produce(&input, (0..BALLAST).map(|key| raw(&format!("once{key}"), "", 1))).await;
        let settings = [("partitioner", "murmur2"), ("enable.idempotence", "true")];
        let producer: BaseProducer = bed.broker().config(&settings).create().unwrap();
        let wanted = feeding.clone();
        let feeder = std::thread::spawn(move || {
            let rounds = std::iter::from_fn(|| wanted.load(Ordering::Relaxed).then_some(()));
            let feed = |()| {
                (0..BUSY_KEYS)
                    .for_each(|key| send(&producer, &input, &raw(&format!("k{key}"), "", 1)));
                producer.flush(PATIENCE).unwrap();
                std::thread::sleep(Duration::from_millis(20));
                1
            };
            rounds.map(feed).sum()
        });
        Self { bed, members: BTreeMap::new(), feeding, feeder: Some(feeder), slow: 0 }
    }

    fn start(&mut self, name: &'static str, settings: &[&str]) {
        let home = self.bed.state.path().join(name);
        let log = File::options().create(true).append(true).open(home.with_extension("log"));
        let mut command = Command::new(example("instance"));
        command.args([
            format!("application.id={}", self.bed.id),
            format!("bootstrap.servers={}", self.bed.broker().address),
            format!("state.dir={}", home.display()),
            format!("client.id={name}"),
            format!("client.path={}", client_path()),
        ]);
        command.args(["processing.guarantee=exactly_once_v2", "session.timeout.ms=4000"]);
        command.args(["acceptable.recovery.lag=500", "checkpoint.max.replay.records=2000"]);
        let mut process =
            Process::spawn(command.args(settings).stdout(Stdio::piped()).stderr(log.unwrap()));
        let lines = BufReader::new(process.child.stdout.take().unwrap()).lines();
        let status = Arc::<Mutex<Status>>::default();
        let latest = status.clone();
        std::thread::spawn(move || {
            let statuses = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            statuses.for_each(|status| *latest.lock().unwrap() = status);
        });
        self.members.insert(name, Member { process, status });
    }

    fn status(&self, name: &str) -> Status {
        self.members[name].status.lock().unwrap().clone()
    }

    async fn close(&mut self, name: &str) {
        let mut member = self.members.remove(name).unwrap();
        member.process.signal("INT");
        assert!(member.process.ended().await.success());
    }

    /// Waits until these have an equal share of the tasks each, and have committed since.
    async fn await_sharing(&self, names: &[&str]) {
        let statuses = || names.iter().map(|name| self.status(name));
        until(async || {
            let all = BTreeSet::from_iter(statuses().flat_map(|status| status.tasks));
            let even = |status: Status| status.tasks.len() == TASKS / names.len();
            all.len() == TASKS && statuses().all(|status| status.state == "Running" && even(status))
        })
        .await;
        let before = Vec::from_iter(statuses());
        until(async || statuses().zip(&before).all(|(now, then)| now.commits > then.commits + 2))
            .await;
    }

    async fn await_commits_of(&self, records: i64) {
        let (observer, input) = (self.bed.broker().consumer(&self.bed.id), self.bed.name("in"));
        until(async || {
            let wanted = offsets(&input, TASKS as i32, Offset::Invalid);
            let committed = committed_offsets(&observer, &wanted);
            let committed =
                committed.elements().into_iter().map(|it| it.offset().to_raw().unwrap());
            committed.sum::<i64>() >= records
        })
        .await;
    }

    /// The one that is assigned the control topic.
    fn leader(&self) -> &'static str {
        let observer = self.bed.broker().consumer("observer");
        let groups = ask_coordinator(|| observer.fetch_group_list(Some(&self.bed.id), PATIENCE));
        let mut members = groups.groups()[0].members().iter();
        let leader = members
            .find(|it| String::from_utf8_lossy(it.assignment().unwrap()).contains("-control"))
            .unwrap();
        self.members.keys().find(|name| leader.client_id() == format!("{name}-member")).unwrap()
    }

    async fn assert_exact(mut self) {
        self.feeding.store(false, Ordering::Relaxed);
        let rounds = self.feeder.take().unwrap().join().unwrap();
        self.await_commits_of(BALLAST as i64 + self.slow + rounds * BUSY_KEYS as i64).await;
        while let Some((&name, _)) = self.members.first_key_value() {
            self.close(name).await;
        }
        let once = (0..BALLAST).map(|key| (format!("once{key}"), vec![1]));
        let busy = (0..BUSY_KEYS).map(|key| (format!("k{key}"), Vec::from_iter(1..=rounds)));
        let counts = self.bed.counts(&self.bed.name("out")).await;
        let slow = (self.slow > 0).then(|| ("slow".to_owned(), Vec::from_iter(1..=self.slow)));
        assert!(
            counts == once.chain(busy).chain(slow).collect(),
            "an output is lost, doubled or wrong"
        );
        let last = |counts: &BTreeMap<String, Vec<i64>>| {
            Vec::from_iter(counts.values().map(|it| it.last().copied()))
        };
        for store in if self.slow > 0 { &["before", "after"][..] } else { &["counts"] } {
            let logged = self.bed.counts(&self.bed.name(&format!("{store}-changelog"))).await;
            assert!(last(&logged) == last(&counts), "the store {store} is wrong");
        }
        println!("exact: {} records", counts.values().map(Vec::len).sum::<usize>());
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.feeding.store(false, Ordering::Relaxed);
        for name in ["a", "b", "c"].iter().filter(|_| std::thread::panicking()) {
            let log = std::fs::read_to_string(self.bed.state.path().join(format!("{name}.log")));
            println!("the log of {name}:\n{}", log.unwrap_or_default());
        }
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn every_output_appears_once_through_scaling_a_killed_leader_and_a_frozen_instance() {
    let mut fleet = Fleet::new().await;
    fleet.start("a", &[]);
    fleet.await_commits_of(BALLAST as i64).await;
    fleet.start("b", &[]);
    fleet.start("c", &[]);
    fleet.await_sharing(&["a", "b", "c"]).await;
    for status in [fleet.status("b"), fleet.status("c")] {
        assert!(status.replicated > 2 * LONG && status.longest_restore < LONG / 2, "{status:?}");
    }
    fleet.close("c").await;
    fleet.await_sharing(&["a", "b"]).await;

    let leader = fleet.leader();
    let other = if leader == "a" { "b" } else { "a" };
    fleet.members.remove(leader);
    fleet.await_sharing(&[other]).await;
    fleet.start(leader, &[]);
    fleet.await_sharing(&["a", "b"]).await;

    fleet.members[other].process.signal("STOP");
    fleet.await_sharing(&[leader]).await;
    *fleet.members[other].status.lock().unwrap() = Status::default();
    fleet.members[other].process.signal("CONT");
    fleet.await_sharing(&["a", "b"]).await;
    fleet.assert_exact().await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_rolling_restart_moves_no_task_and_restores_no_store_in_full() {
    let (mut fleet, names) = (Fleet::new().await, ["a", "b", "c"]);
    let start = |fleet: &mut Fleet, name| {
        fleet.start(name, &[&format!("group.instance.id={name}"), "session.timeout.ms=60000"])
    };
    names.iter().for_each(|name| start(&mut fleet, name));
    fleet.await_commits_of(BALLAST as i64).await;
    fleet.await_sharing(&names).await;
    let before = names.map(|name| fleet.status(name).tasks);
    for killed in [false, true] {
        for name in names {
            if killed {
                drop(fleet.members.remove(name))
            } else {
                fleet.close(name).await
            }
            start(&mut fleet, name);
            fleet.await_sharing(&names).await;
            let status = fleet.status(name);
            assert!(status.replicated == 0 && status.longest_restore < LONG / 2, "{status:?}");
            assert_eq!(names.map(|name| fleet.status(name).tasks), before);
        }
    }
    fleet.assert_exact().await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn counts_on_both_sides_of_an_await_stay_exact_through_kills_with_calls_in_flight() {
    let mut fleet = Fleet::new().await;
    // A backlog of one key, whose calls take a quarter of a minute one after another.
    fleet.bed.produce(&fleet.bed.name("in"), (0..2500).map(|_| raw("slow", "", 1))).await;
    for _ in 0..3 {
        fleet.start("a", &["async", "group.instance.id=a"]);
        fleet.await_sharing(&["a"]).await;
        fleet.members.remove("a");
    }
    let counted = fleet.bed.counts(&fleet.bed.name("out")).await.remove("slow").unwrap_or_default();
    assert!(counted.len() < 2500, "no call was in flight at the last kill");
    fleet.start("a", &["async", "group.instance.id=a"]);
    fleet.slow = 2500;
    fleet.assert_exact().await;
}
