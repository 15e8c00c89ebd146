//! A task's inputs, fed in ways that the test driver never does.

use millbeck_core::serdes::Ignore;
use millbeck_core::{Batch, Fetched, RawRecord, Record, TaskId, Timestamp, TopicPartition};
use millbeck_processor::task::{InputLook, Position, Remembered, Task, TaskSettings};
use millbeck_processor::topology::{Source, Topology};
use millbeck_processor::{Context, Processor};

/// A task that copies the inputs 0 and 1, starting at offset 5 of each.
fn task() -> Task {
    let mut builder = Topology::builder();
    let source = builder.source(Source::topics(["a", "b"]), Ignore, Ignore);
    builder.sink("out", source, Ignore, Ignore);
    let graph = builder.build().unwrap().sub_topologies()[0].clone();
    let mut task = Task::new(
        graph.clone(),
        TaskId::new(0, 0),
        TaskSettings::new("app"),
        Default::default(),
        Default::default(),
    );
    for topic in ["a", "b"] {
        task.add_input(
            &graph.sources[0],
            (TopicPartition::new(topic, 0), 1),
            Position { offset: 5, partition_time: None, leader_epoch: None },
            false,
        );
    }
    task.init(Timestamp::EPOCH).unwrap();
    task
}

/// Offers records whose timestamps are their offsets, and gives the timestamps that come out.
fn feed(
    task: &mut Task,
    input: usize,
    offsets: &[i64],
    next_offset: i64,
    caught_up: bool,
) -> Vec<i64> {
    let mut records = Batch::default();
    for &offset in offsets {
        records.push(
            RawRecord { timestamp: Timestamp::from_millis(offset), ..RawRecord::default() },
            offset,
        );
    }
    task.offer(input, Fetched { records, next_offset, leader_epoch: None, caught_up });
    while task.step().unwrap() {}
    let output =
        task.take_output().pop().map(|output| output.partition(1, 0).unwrap()).unwrap_or_default();
    output.iter().map(|(record, _)| record.timestamp.as_millis()).collect()
}

fn positions(task: &mut Task) -> Vec<i64> {
    task.seal().unwrap().unwrap().positions.iter().map(|(_, position)| position.offset).collect()
}

#[test]
fn an_offset_that_is_delivered_again_is_processed_once() {
    let mut task = task();
    feed(&mut task, 1, &[], 5, true);
    assert_eq!(feed(&mut task, 0, &[4, 5, 6, 6], 7, true), [5, 6]);
    assert_eq!(feed(&mut task, 0, &[5], 6, false), [0; 0]);
    assert_eq!(positions(&mut task), [7, 5]);
    assert_eq!(feed(&mut task, 0, &[6, 7], 8, true), [7]);
}

#[test]
fn an_empty_buffer_is_not_an_empty_partition() {
    let mut task = task();
    assert_eq!(feed(&mut task, 0, &[20], 22, true), [0; 0], "nothing is known of the other input");
    assert_eq!(feed(&mut task, 1, &[10], 11, false), [10]);
    // The record that waits is not committed, though it has been fetched.
    assert_eq!(positions(&mut task), [20, 11]);
    assert_eq!(feed(&mut task, 1, &[], 13, true), [20]);
    assert_eq!(positions(&mut task), [22, 13]);
}

/// A task with a processor, which may act on time, on one input that several tasks write.
fn reader(offset: i64, memos: Remembered, writers: u32) -> Task {
    let mut builder = Topology::builder();
    let source = builder.source("a", Ignore, Ignore);
    let _ = builder.processor("pass", source).build(|| Pass);
    let graph = builder.build().unwrap().sub_topologies()[0].clone();
    let settings = TaskSettings { has_looks: true, ..TaskSettings::new("app") };
    let (state, globals) = Default::default();
    let mut task = Task::new(graph.clone(), TaskId::new(0, 0), settings, state, globals);
    let start = Position { offset, partition_time: None, leader_epoch: None };
    task.add_input(&graph.sources[0], (TopicPartition::new("a", 0), 1), start, true);
    task.load_memos(memos);
    task.identify_writers(writers);
    task.init(Timestamp::from_millis(1_000_000)).unwrap();
    task
}

struct Pass;

impl Processor for Pass {
    type In = Record<(), ()>;
    type Out = ();

    fn process(&mut self, _: &mut Context<'_, Self>, _: Self::In) -> anyhow::Result<()> {
        Ok(())
    }
}

fn look(end: i64, hold: i64) -> [InputLook; 1] {
    let [watermark, hold] = [end - 5, hold].map(Timestamp::from_millis);
    [InputLook { end_before: end, end, watermark, hold, ..InputLook::default() }]
}

/// The stream time after each 50 records of a backlog, with a restart after each.
fn times_across_restarts(writers_after_restart: u32) -> Vec<i64> {
    let mut task = reader(0, Remembered::new(), 1);
    task.take_look(&look(100, i64::MAX));
    task.take_look(&look(200, 150));
    let mut times = Vec::new();
    for start in (0..250).step_by(50) {
        // The partition keeps growing, so no run reaches the end that its own look finds.
        task.take_look(&look(start + 1000, i64::MAX));
        feed(&mut task, 0, &Vec::from_iter(start..start + 50), start + 50, false);
        let memos = task.seal().unwrap().unwrap().memos;
        assert!(memos.iter().filter(|(name, _)| name.starts_with("~u")).count() <= 4);
        times.push(task.time_status().time.map_or(-1, Timestamp::as_millis));
        task = reader(start + 50, memos, writers_after_restart);
    }
    times
}

#[test]
fn time_advances_through_a_backlog_however_often_its_task_restarts() {
    assert_eq!(times_across_restarts(1), [-1, 95, 95, 150, 150]);
}

#[test]
fn watermarks_are_not_inherited_from_other_writers() {
    assert_eq!(times_across_restarts(2), [-1; 5]);
}

#[test]
fn beside_an_old_version_time_follows_the_records_unless_they_are_far_ahead() {
    let mut task = reader(0, Remembered::new(), 1);
    task.take_look(&look(100, i64::MAX));
    let mut time_after = |is_beside, timestamps: &[i64]| {
        task.set_beside_old_version(is_beside);
        if let Some(last) = timestamps.last() {
            feed(&mut task, 0, timestamps, last + 1, false);
        }
        task.seal().unwrap().unwrap();
        task.time_status().time.map(Timestamp::as_millis)
    };
    assert_eq!(time_after(false, &[50, 200]), Some(95));
    assert_eq!(time_after(true, &[]), Some(200));
    assert_eq!(time_after(true, &[300]), Some(300));
    assert_eq!(time_after(false, &[999_900]), Some(300));
    // The wall clock is at 1,000,000.
    assert_eq!(time_after(true, &[1_001_000]), Some(1_001_000));
    assert_eq!(time_after(true, &[2_000_000]), Some(1_001_000));
}
