//! Work of any size goes in slices, survives a restart between any two, and costs no more than its size.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millbeck::dsl::{
    JoinWindows, Joined, Materialized, SessionWindows, Stream, StreamsBuilder, TimeWindows,
};
use millbeck::serdes::{Bytes, Nullable, Utf8};
use millbeck::{Optimization, Record, StoreBuilder, TaskId, TestDriver, Topic, Topology};
use millbeck_core::{Batch, Fetched, RawRecord, TopicPartition};
use millbeck_processor::task::{Position, Remembered, Task, TaskSettings};
use millbeck_processor::topology::SubTopology;
use millbeck_stores::TaskState;

use crate::topologies::*;

const HOUR: Duration = Duration::from_secs(3600);
const MANY: usize = 3500;
const LATER: i64 = 99_000_000;

fn built(wire: impl FnOnce(&StreamsBuilder, Stream<String, String>)) -> Topology {
    let builder = StreamsBuilder::new();
    wire(&builder, builder.stream("in", Utf8, Utf8));
    builder.build(Optimization::NONE).unwrap()
}

/// One task, stepped by hand. It commits after each step that has put work off.
struct Stepper {
    graph: Arc<SubTopology>,
    topics: Vec<&'static str>,
    task: Option<Task>,
    restarts: bool,
    offset: i64,
    output: Vec<(Vec<u8>, Vec<u8>)>,
    largest_step: usize,
    commits_between_slices: usize,
}

impl Stepper {
    fn new(topology: &Topology, topics: &[&'static str], restarts: bool) -> Self {
        let reads =
            |sub: &&Arc<SubTopology>| sub.sources.iter().any(|it| it.reads(topics[0], "test"));
        let graph = topology.sub_topologies().iter().find(reads).unwrap().clone();
        let state =
            TaskState::new(graph.stores.iter().map(|it| it.spec(&TaskSettings::new("test"), 0)));
        let mut it = Self {
            graph,
            topics: topics.into(),
            task: None,
            restarts,
            offset: 0,
            output: Vec::new(),
            largest_step: 0,
            commits_between_slices: 0,
        };
        it.start(state, vec![Position::default(); topics.len()], Remembered::new());
        it
    }

    fn start(&mut self, state: TaskState, positions: Vec<Position>, memos: Remembered) {
        let settings = TaskSettings {
            trusts_future_timestamps: true,
            has_looks: false,
            max_idle: None,
            ..TaskSettings::new("test")
        };
        let mut task =
            Task::new(self.graph.clone(), TaskId::new(0, 0), settings, state, Default::default());
        task.load_memos(memos);
        for (topic, position) in self.topics.iter().zip(positions) {
            let source = self.graph.sources.iter().find(|it| it.reads(topic, "test")).unwrap();
            task.add_input(source, (TopicPartition::new(*topic, 0), 1), position, false);
        }
        task.init(at(0)).unwrap();
        self.task = Some(task);
    }

    fn feed(&mut self, input: usize, key: &[u8], value: &[u8], time: i64) {
        let mut records = Batch::default();
        records.push(
            RawRecord {
                key: Some(key),
                value: Some(value),
                timestamp: at(time),
                ..RawRecord::default()
            },
            self.offset,
        );
        self.offset += 1;
        while self.task.as_mut().unwrap().step().unwrap() {}
        self.task.as_mut().unwrap().offer(
            input,
            Fetched { records, next_offset: self.offset, leader_epoch: None, caught_up: true },
        );
        loop {
            let task = self.task.as_mut().unwrap();
            let has_worked = task.step().unwrap();
            self.largest_step = self.largest_step.max(task.output_bytes());
            let has_output = task.output_bytes() > 0;
            let epoch = (has_output && task.is_unfinished()).then(|| task.seal().unwrap().unwrap());
            let (output, epoch) = match epoch {
                Some(mut epoch) => (std::mem::take(&mut epoch.output), Some(epoch)),
                None => (task.take_output(), None),
            };
            for batch in output.into_iter().map(|it| it.partition(1, 0).unwrap()) {
                self.output.extend(
                    batch.iter().map(|(it, _)| (it.key.unwrap().into(), it.value.unwrap().into())),
                );
            }
            if let Some(epoch) = epoch {
                self.commits_between_slices += usize::from(task.is_unfinished());
                task.state_mut().stores.iter_mut().for_each(|store| store.commit());
                if self.restarts {
                    let state = self.task.take().unwrap().close();
                    self.start(state, epoch.positions.iter().map(|it| it.1).collect(), epoch.memos);
                }
            } else if !has_worked {
                return;
            }
        }
    }

    fn tombstones_passed(&self) -> usize {
        self.task.as_ref().unwrap().state().stores.iter().map(|it| it.tombstones_passed()).sum()
    }

    /// There must be so many results, all different, of which no step has given much more than a megabyte.
    #[track_caller]
    fn assert_sliced(&self, results: usize) {
        assert_eq!(
            (self.output.len(), BTreeSet::from_iter(&self.output).len()),
            (results, results)
        );
        assert!(self.largest_step < 1_200_000, "{}", self.largest_step);
    }
}

fn large(number: usize) -> Vec<u8> {
    format!("{number:1000}").into_bytes()
}

#[test]
fn no_commit_comes_between_slices_beside_an_old_version() {
    let topology = built(|_, input| {
        let windows = input.group_by_key().windowed_by(TimeWindows::tumbling(HOUR));
        windows.emit_on_close().reduce(|_, it| Ok(it), "last").updates().to("out");
    });
    for is_beside in [false, true] {
        let mut stepper = Stepper::new(&topology, &["in"], false);
        stepper.task.as_mut().unwrap().set_beside_old_version(is_beside);
        (0..MANY).for_each(|key| stepper.feed(0, key.to_string().as_bytes(), b"", 0));
        stepper.feed(0, b"later", b"", LATER);
        assert_eq!((stepper.output.len(), stepper.commits_between_slices == 0), (MANY, is_beside));
    }
}

#[test]
fn all_that_one_record_releases_comes_in_slices() {
    type Wire = fn(&StreamsBuilder, Stream<String, String>);
    let wires: [(Wire, &[&str]); 5] = [
        (
            |_, input| {
                let windows = input
                    .group_by_key()
                    .windowed_by(TimeWindows::tumbling(Duration::from_secs(2)).grace(HOUR));
                windows.emit_on_close().reduce(|_, it| Ok(it), "last").updates().to("out");
            },
            &["in"],
        ),
        (
            |_, input| {
                let sessions = input.group_by_key().windowed_by(SessionWindows::of_gap(HOUR));
                sessions.emit_on_close().reduce(|_, it| Ok(it), "last").updates().to("out");
            },
            &["in"],
        ),
        (
            |_, input| {
                let rows =
                    input.to_table("rows").materialize(Materialized::named("rows").without_cache());
                rows.suppress_for(HOUR, "held").updates().to("out");
            },
            &["in"],
        ),
        (
            |builder, input| {
                let rows = builder
                    .table("rows", Utf8, Utf8)
                    .materialize(Materialized::named("rows").versioned(2 * HOUR));
                let joined =
                    input.left_join_table(&rows, Joined::named("late").grace(HOUR), |_, it, _| {
                        Ok(it)
                    });
                joined.with_value_serde(Utf8).to("out");
            },
            &["in", "rows"],
        ),
        (
            |builder, input| {
                let others = builder.stream("others", Utf8, Utf8);
                let joined =
                    input.left_join(&others, JoinWindows::within(HOUR), "alone", |_, it, _| {
                        Ok(it.clone())
                    });
                joined.with_value_serde(Utf8).to("out");
            },
            &["in", "others"],
        ),
    ];
    for ((wire, topics), restarts) in wires.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut task = Stepper::new(&built(wire), topics, restarts);
        (0..MANY).for_each(|it| {
            task.feed(0, format!("k{it}").as_bytes(), &large(it), 1 + (it / 1500 * 1500) as i64)
        });
        task.feed(0, b"last", b"", LATER);
        task.assert_sliced(MANY);
        assert!(task.tombstones_passed() < 40 * MANY, "{}", task.tombstones_passed());
    }
}

#[test]
fn a_record_meets_any_number_of_partners_in_slices() {
    let topology = built(|builder, input| {
        let others = builder.stream("others", Utf8, Utf8);
        let join = |_: &String, a: Option<&String>, b: Option<&String>| Ok(format!("{a:?}{b:?}"));
        input
            .outer_join(&others, JoinWindows::within(HOUR), "pairs", join)
            .with_value_serde(Utf8)
            .to("out");
    });
    for (many, restarts) in [(0, false), (0, true), (1, true)] {
        let mut task = Stepper::new(&topology, &["in", "others"], restarts);
        (0..MANY).for_each(|it| task.feed(many, b"hot", &large(it), 1 + it as i64 / 100));
        task.feed(1 - many, b"hot", b"first", 50);
        task.feed(1 - many, b"hot", b"second", 50);
        task.feed(0, b"last", b"", LATER);
        task.assert_sliced(2 * MANY);
    }
}

#[test]
fn a_follower_serves_any_number_of_records_in_slices() {
    let topology = built(|builder, input| {
        let followers = builder.stream("followers", Utf8, Utf8);
        let (followed, timed_out) = input.followed_by(&followers, HOUR, "f");
        followed.map_values(|_, (first, _)| Ok(first)).with_value_serde(Utf8).to("out");
        timed_out.to("out");
    });
    for restarts in [false, true] {
        let mut task = Stepper::new(&topology, &["in", "followers"], restarts);
        (0..MANY).for_each(|it| task.feed(0, b"hot", &large(it), 1 + it as i64 / 100));
        task.feed(1, b"hot", b"follower", 50);
        task.assert_sliced(MANY);
        task.feed(1, b"last", b"", LATER);
        task.assert_sliced(MANY);
    }
}

#[test]
fn a_foreign_row_reaches_any_number_of_dependants_in_slices() {
    const REGISTRATIONS: &str = "test-named-subscription-registration-topic";
    let topology = built(|builder, input| {
        let (left, right) = (input.to_table("left"), builder.table("rows", Utf8, Utf8));
        let joined = left.join_on_foreign_key(
            &right,
            "named",
            |_, it| Ok(Some(it.clone())),
            |_, _, it| Ok(it.clone()),
        );
        joined.with_value_serde(Utf8).updates().to("out");
    });
    let mut driver = TestDriver::new(&topology).unwrap();
    (0..MANY).for_each(|it| driver.pipe(&topic("in"), text(&format!("k{it}"), "hot", 1)).unwrap());
    let subscriptions = driver.read(&Topic::new(REGISTRATIONS, Bytes, Bytes)).unwrap();
    for restarts in [false, true] {
        let mut task = Stepper::new(&topology, &[REGISTRATIONS, "rows"], restarts);
        subscriptions.iter().for_each(|it| task.feed(0, &it.key, &it.value, 1));
        (0..2).for_each(|version| task.feed(1, b"hot", &large(version), 2));
        task.assert_sliced(2 * MANY);
    }
    driver
        .pipe(
            &Topic::new("rows", Utf8, Nullable(Utf8)),
            Record::new("hot".into(), Some("x".into()), at(2)),
        )
        .unwrap();
    assert_eq!(driver.read(&topic("out")).unwrap().len(), MANY);
}

#[test]
fn a_long_session_and_a_users_queue_do_not_walk_over_their_deletions() {
    let session = |store: Materialized<i64>| {
        built(|_, input| {
            drop(input.group_by_key().windowed_by(SessionWindows::of_gap(HOUR)).count(store))
        })
    };
    let queue = |backwards: bool| {
        built(move |builder, input| {
            let store = builder.store(StoreBuilder::key_value("queue", Utf8, Utf8));
            let _: Stream<(), (), _, _> = input.process("queue", move |node| {
                run(
                    (node.attach(&store), backwards),
                    |&mut (queue, backwards), ctx, record: Text| {
                        let (mut queue, time) = (ctx.store(queue), record.timestamp.as_millis());
                        queue.put(
                            &format!("{:09}", if backwards { LATER - time } else { time }),
                            &record.value,
                        )?;
                        // The first row stays for good, so the deletions do not begin where the scan does.
                        let second =
                            if backwards { queue.iter().nth_back(1) } else { queue.iter().nth(1) };
                        second.map_or(Ok(()), |row| queue.delete(&row?.0))
                    },
                )
            });
        })
    };
    let tombstones_passed = |topology| {
        let mut task = Stepper::new(&topology, &["in"], false);
        (1..=MANY).for_each(|time| task.feed(0, b"hot", b"", time as i64));
        task.tombstones_passed()
    };
    let uncached = session(Materialized::named("counts").without_cache());
    for passed in [uncached, queue(false), queue(true)].map(tombstones_passed) {
        assert!((MANY..20 * MANY).contains(&passed), "{passed}");
    }
    // Behind the record cache, a session grows in place.
    assert_eq!(tombstones_passed(session("counts".into())), 0);
}
