//! A real process's memory, while it is slow to read a backlog from a real broker.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::bed::*;
use crate::kafka::{ask_coordinator, blocking, committed_offsets, offsets};
use crate::process::{Process, example};

/// Input's part of the default budget.
const ALLOWANCE_MIB: u64 = 48;
/// What the allocator keeps, and what librdkafka has in its hands.
const SLACK_MIB: u64 = 48;

struct Backlog {
    partitions: i32,
    /// In each partition.
    records: u64,
    value_bytes: usize,
    /// The part of a value that cannot be compressed.
    random_bytes: usize,
    compression: &'static str,
    micros_a_record: u64,
}

impl Backlog {
    /// Writes the records with these `numbers` to every partition.
    async fn write(&self, bed: &Bed, topic: &str, numbers: std::ops::Range<u64>) {
        let settings = [
            ("compression.type", self.compression),
            ("enable.idempotence", "true"),
            ("queue.buffering.max.messages", "0"),
            ("linger.ms", "50"),
        ];
        let producer: BaseProducer = bed.broker().config(&settings).create().unwrap();
        let (topic, partitions, mut value) =
            (topic.to_owned(), self.partitions, vec![0; self.value_bytes]);
        StdRng::seed_from_u64(1).fill_bytes(&mut value[8..][..self.random_bytes]);
        blocking(move || {
            for partition in 0..partitions {
                for number in numbers.clone() {
                    value[..8].copy_from_slice(&number.to_be_bytes());
                    let record = BaseRecord::<(), _>::to(&topic).partition(partition);
                    producer.send(record.payload(&value)).unwrap();
                }
                producer.poll(std::time::Duration::ZERO);
            }
            producer.flush(PATIENCE).unwrap();
        })
        .await;
    }
}

struct Reader {
    process: Process,
    bed: Bed,
    topic: String,
    /// Every member that the group has been seen to have.
    members: BTreeSet<String>,
}

impl Reader {
    /// Only the first of the topics has records.
    fn start(bed: Bed, topics: &[&str], micros_a_record: u64) -> Self {
        let (path, state) = (bed.state.path().join("app.properties"), bed.state.path().display());
        let properties = format!(
            "application.id={}\nbootstrap.servers={}\nstate.dir={state}\n\
             session.timeout.ms=3000\ncommit.interval.ms=200\nclient.path={}\n",
            bed.id,
            bed.broker().address,
            client_path()
        );
        fs::write(&path, properties).unwrap();
        let mut command = Command::new(example("slow_reader"));
        command.arg(path).arg(topics.join(",")).arg(micros_a_record.to_string());
        // So that the resident set follows what is allocated, rather than what the allocator hoards.
        command.env("MIMALLOC_ALLOW_THP", "0").env("MIMALLOC_PURGE_DELAY", "0");
        let topic = topics[0].to_owned();
        Self { process: Process::spawn(&mut command), bed, topic, members: BTreeSet::new() }
    }

    /// Waits until it has committed this many records of every partition, as one and the same member.
    async fn reaches(&mut self, partitions: i32, records: u64) {
        let observer = Arc::new(self.bed.broker().consumer(&self.bed.id));
        rises_to(records as i64 * i64::from(partitions), async || {
            assert_eq!(self.process.child.try_wait().unwrap(), None, "the reader has failed");
            let (observer, group) = (observer.clone(), self.bed.id.clone());
            let wanted = offsets(&self.topic, partitions, Offset::Invalid);
            let (members, done) = blocking(move || {
                let groups = ask_coordinator(|| observer.fetch_group_list(Some(&group), PATIENCE));
                let members = groups.groups().iter().flat_map(|group| group.members());
                let committed = committed_offsets(&observer, &wanted);
                let offsets = committed.elements().into_iter().flat_map(|it| it.offset().to_raw());
                let done = offsets.map(|offset| offset.clamp(0, records as i64)).sum();
                (Vec::from_iter(members.map(|member| member.id().to_owned())), done)
            })
            .await;
            assert!(self.members.is_empty() || !members.is_empty(), "it has left the group");
            self.members.extend(members);
            done
        })
        .await;
        assert_eq!(self.members.len(), 1, "it has joined the group again");
    }

    fn mib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.child.id()));
        let status = status.unwrap();
        let size = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        size.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    }
}

/// One reader meets the backlog all at once when it has caught up, and another when it starts. A third
/// has two inputs, and so the small fetches that keep partitions abreast.
async fn memory_levels_off(backlog: Backlog) {
    let (bed, partitions) = (Bed::kafka(), backlog.partitions);
    let (topic, later) = (bed.topic("in", partitions as u32).await, bed.sibling());
    let (empty, third) = (bed.topic("empty", partitions as u32).await, bed.sibling());
    let small = Backlog { value_bytes: 8, random_bytes: 0, ..backlog };
    small.write(&bed, &topic, 0..1).await;
    let mut running = Reader::start(bed, &[&topic], backlog.micros_a_record);
    running.reaches(partitions, 1).await;
    let idle = running.mib("VmRSS:");

    backlog.write(&running.bed, &topic, 1..backlog.records).await;
    let mut starting = Reader::start(later, &[&topic], backlog.micros_a_record);
    let mut merging = Reader::start(third, &[&topic, &empty], backlog.micros_a_record);
    let end = backlog.records;
    tokio::join!(
        running.reaches(partitions, end),
        starting.reaches(partitions, end),
        merging.reaches(partitions, end)
    );

    let peaks = [&running, &starting, &merging].map(|reader| reader.mib("VmHWM:"));
    println!("{idle} MiB idle, and peaks of {peaks:?} MiB when running, starting and merging");
    // A task with two inputs holds a record of one while it learns whether the other is empty.
    let heads = (backlog.value_bytes as u64 * partitions as u64) >> 20;
    let limits = [0, 0, heads].map(|held| idle + ALLOWANCE_MIB + SLACK_MIB + held);
    assert!(peaks.into_iter().zip(limits).all(|(peak, limit)| peak <= limit));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_slow_reader_of_large_compressed_records_keeps_to_its_budget() {
    memory_levels_off(Backlog {
        partitions: 100,
        records: 8,
        value_bytes: 950_000,
        random_bytes: 10_000,
        compression: "zstd",
        micros_a_record: 15_000,
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_slow_reader_of_tiny_records_keeps_to_its_budget() {
    memory_levels_off(Backlog {
        partitions: 100,
        records: 15_000,
        value_bytes: 25,
        random_bytes: 17,
        compression: "none",
        micros_a_record: 4,
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_thousand_partitions_of_compressed_batches_keep_to_the_budget() {
    memory_levels_off(Backlog {
        partitions: 1000,
        records: 30,
        value_bytes: 10_000,
        random_bytes: 100,
        compression: "lz4",
        micros_a_record: 50,
    })
    .await;
}
