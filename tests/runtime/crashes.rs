//! The `word_count` example as a real process on a real broker, killed and frozen.
//!
//! `WORD_COUNT_TEXT` names a text to count in place of the project's own sources.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::bed::*;
use crate::brokers::OwnBroker;
use crate::kafka::{offsets, partition_count};
use crate::process::{Process, example, java, repository};
use crate::topologies::assert_mentions;

fn sources(directory: &Path, text: &mut Vec<u8>) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() { sources(&path, text) } else { text.extend(fs::read(path).unwrap()) }
    }
}

fn text() -> Vec<u8> {
    if let Some(path) = std::env::var_os("WORD_COUNT_TEXT") {
        return fs::read(path).unwrap();
    }
    let mut text = Vec::new();
    ["runtime/src", "processor/src", "stores/src"]
        .iter()
        .for_each(|directory| sources(&repository().join(directory), &mut text));
    text.repeat(10_000_000 / text.len() + 1)
}

/// The example has fixed topics, so its tests take turns on a broker of their own.
struct WordCount {
    bed: Bed,
    observer: BaseConsumer,
    expected: HashMap<Vec<u8>, i64>,
}

impl WordCount {
    async fn new(broker: &OwnBroker, partitions: i32) -> Self {
        let bed = broker.bed();
        for topic in ["lines", "word-counts"] {
            if !bed.broker().watermarks(topic).await.is_empty() {
                bed.broker().delete_topic(topic).await;
            }
            bed.broker().create_topic(topic, partitions, &[]).await;
        }
        Self { observer: bed.broker().consumer(&bed.id), bed, expected: HashMap::new() }
    }

    fn feed(&mut self, text: &[u8]) {
        for word in text.split(|byte| b" \t\n\r\x0c".contains(byte)).filter(|word| !word.is_empty())
        {
            *self.expected.entry(word.to_vec()).or_default() += 1;
        }
        let mut command = java("org.apache.kafka.tools.ConsoleProducer");
        command.args(["--bootstrap-server", &self.bed.broker().address, "--topic", "lines"]);
        let mut producer = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::null()));
        producer.child.stdin.take().unwrap().write_all(text).unwrap();
        assert!(producer.child.wait().unwrap().success());
    }

    fn start(&self, instance: &str, settings: &str) -> Process {
        self.start_as(Command::new(example("word_count")), instance, settings)
    }

    fn start_as(&self, mut command: Command, instance: &str, settings: &str) -> Process {
        let home = self.bed.state.path().join(instance);
        fs::create_dir_all(&home).unwrap();
        let (id, address, state) = (&self.bed.id, &self.bed.broker().address, home.join("state"));
        let properties = format!(
            "application.id={id}\nbootstrap.servers={address}\nstate.dir={}\nsession.timeout.ms=2000\nclient.path={}\n{settings}",
            state.display(),
            client_path()
        );
        fs::write(home.join("app.properties"), properties).unwrap();
        command.arg("--config").arg(home.join("app.properties")).env("RUST_LOG", "info");
        Process::spawn(command.stderr(File::create(home.join("log")).unwrap()))
    }

    fn log(&self, instance: &str) -> String {
        fs::read_to_string(self.bed.state.path().join(instance).join("log")).unwrap()
    }

    /// The sums of a topic's committed offsets and of its ends. It does not wait for a dead transaction.
    fn progress(&self, topic: &str) -> Option<(i64, i64)> {
        let partitions = Some(partition_count(&self.observer, topic)).filter(|&count| count > 0)?;
        let committed = self
            .observer
            .committed_offsets(
                offsets(topic, partitions, Offset::Invalid),
                std::time::Duration::from_millis(300),
            )
            .ok()?;
        let committed =
            committed.elements().iter().map(|entry| entry.offset().to_raw().unwrap().max(0)).sum();
        let ends = (0..partitions).map(|partition| {
            Some(self.observer.fetch_watermarks(topic, partition, PATIENCE).ok()?.1)
        });
        Some((committed, ends.sum::<Option<i64>>()?))
    }

    fn words(&self) -> Option<(i64, i64)> {
        self.progress(&self.bed.name("words-repartition"))
    }

    /// Waits for a commit that counted words, after the one at `past`, and gives its position.
    async fn new_commit(&self, instance: &str, past: i64) -> i64 {
        until(async || self.log(instance).contains("restored")).await;
        // By now the previous owner's transaction is decided, and may have added to `past`.
        let past = eventually(async || self.words()).await.0.max(past);
        eventually(async || {
            self.words().map(|(committed, _)| committed).filter(|&committed| committed > past)
        })
        .await
    }

    fn is_done(&self) -> Option<bool> {
        let done = |(committed, end)| committed == end;
        Some(done(self.progress("lines")?) && done(self.words()?))
    }

    async fn assert_exact(&self, instance: &str, mut process: Process) {
        let mut position = None;
        // However large the text, each wait is for the next commit only.
        while self.is_done() != Some(true) {
            position = eventually(async || {
                Some(self.words()).filter(|now| *now != position || self.is_done() == Some(true))
            })
            .await;
        }
        until(async || self.log(instance).contains("restored")).await;
        process.signal("INT");
        assert!(process.ended().await.success(), "{}", self.log(instance));
        let mut counts = HashMap::new();
        for record in self.bed.records("word-counts").await {
            let earlier = counts.insert(record.key.clone().unwrap(), long(&record.value));
            assert!(earlier < Some(long(&record.value)), "a count was issued twice: {record:?}");
        }
        assert!(counts == self.expected, "the counts are wrong");
        println!("exact: {} words, {} different", counts.values().sum::<i64>(), counts.len());
    }
}

async fn five_kills(broker: &OwnBroker, keep_state: bool) {
    let mut it = WordCount::new(broker, 4).await;
    it.feed(&text());
    let mut position = 0;
    for kill in 1..=5 {
        let process = it.start("a", "");
        position = it.new_commit("a", position).await;
        drop(process);
        let counted = it.words().map_or(position, |(committed, _)| committed);
        let total: i64 = it.expected.values().sum();
        assert!(counted < total, "no input was waiting at kill {kill}");
        println!("kill {kill}: at repartition offset {counted}, with {total} words in all");
        if !keep_state {
            fs::remove_dir_all(it.bed.state.path().join("a/state")).unwrap();
        }
    }
    it.assert_exact("a", it.start("a", "")).await;
}

async fn a_restart_replays_a_bounded_tail(broker: &OwnBroker) {
    const BOUND: i64 = 1000;
    let mut it = WordCount::new(broker, 1).await;
    let words = (0..150_000)
        .map(|index| format!("w{}{}", index % 5000, if index % 10 == 0 { '\n' } else { ' ' }));
    it.feed(words.collect::<String>().as_bytes());
    // As a static member, it does not wait for its own old session either.
    let settings = format!(
        "checkpoint.max.replay.records={BOUND}\ngroup.instance.id=a\nsession.timeout.ms=600000"
    );
    let changelog = it.bed.name("counts-changelog");
    let mut process = it.start("a", &settings);
    for length in [25, 35, 45].map(|times| times * BOUND) {
        rises_to(length, async || it.progress(&changelog).map_or(0, |(_, end)| end)).await;
        drop(process);
        let logged = it.bed.records(&changelog).await.len() as i64;
        process = it.start("a", &settings);
        let replayed = eventually(async || {
            it.log("a").split_once("replayed=")?.1.split_once('\n')?.0.parse::<i64>().ok()
        })
        .await;
        println!("replayed {replayed} of {logged} changelog records");
        assert!(replayed <= BOUND && logged >= 20 * BOUND);
    }
    it.assert_exact("a", process).await;
}

async fn a_full_disk_is_an_error_that_loses_nothing(broker: &OwnBroker) {
    let mut it = WordCount::new(broker, 1).await;
    it.feed((0..30_000).map(|index| format!("word-{index:030}\n")).collect::<String>().as_bytes());
    // A limit on the size of files makes writes fail as a full disk does.
    let mut limited = Command::new("bash");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 500; exec \"$@\"", "bash"])
        .arg(example("word_count"));
    assert!(
        !it.start_as(limited, "a", "checkpoint.max.replay.records=2000").ended().await.success()
    );
    assert_mentions(&it.log("a"), &["cannot write a checkpoint", "0.redb", "free space"]);
    it.assert_exact("a", it.start("a", "")).await;
}

async fn a_frozen_instance_is_fenced(broker: &OwnBroker) {
    let mut it = WordCount::new(broker, 2).await;
    let text = text();
    let lines: Vec<&[u8]> = text.split_inclusive(|&byte| byte == b'\n').collect();
    it.feed(&lines[..lines.len() / 2].concat());
    let a = it.start("a", "");
    let position = it.new_commit("a", 0).await;
    a.signal("STOP");
    let b = it.start("b", "");
    it.new_commit("b", position).await;
    a.signal("CONT");
    until(async || it.log("a").contains("going back to the last commit")).await;
    // Whatever it wrote when it woke would show once it takes over again, from its old files.
    it.feed(&lines[..1000].concat());
    drop(b);
    it.feed(&lines[..1000].concat());
    it.assert_exact("a", a).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn word_count_stays_exact() {
    let mut broker = OwnBroker::new();
    broker.start().await;
    five_kills(&broker, true).await;
    five_kills(&broker, false).await;
    a_restart_replays_a_bounded_tail(&broker).await;
    a_full_disk_is_an_error_that_loses_nothing(&broker).await;
    a_frozen_instance_is_fenced(&broker).await;
}

#[test]
fn word_count_counts_a_file_in_memory() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"to be, or\tnot\r\n\n to be, caf\xe9 To").unwrap();
    let output = Command::new(example("word_count")).arg(file.path()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<&str> = printed.lines().map(str::trim).collect();
    assert_eq!(
        lines,
        ["8 words, 6 different", "2 be,", "2 to", "1 To", "1 caf\u{fffd}", "1 not", "1 or"]
    );
    assert!(Command::new(example("word_count")).output().unwrap().status.success());
}
