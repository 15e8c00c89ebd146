//! What Millbeck writes to the broker, beside what Kafka Streams wrote for the same input.

mod adopted;
mod dsl;
mod stores;

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millbeck::{Config, ConfigBuilder, Guarantee, Record, Timestamp, Topology};
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, ResourceSpecifier};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::bed::*;
use crate::kafka::{Raw, blocking, committed_offsets};
use crate::topologies::*;

/// Stands for the time of writing, where Java gives a record that.
const WALL_CLOCK: Timestamp = Timestamp::from_millis(-1);

pub fn from_vector(record: &Value, decode: fn(&str) -> Vec<u8>) -> Raw {
    let headers = record["headers"].as_array().unwrap().iter();
    let headers = headers.map(|pair| {
        (pair[0].as_str().unwrap(), pair[1].as_str().map(|text| hex::decode(text).unwrap()))
    });
    let (key, value) = (record["key"].as_str().map(decode), record["value"].as_str().map(decode));
    Record::new(key, value, record["timestamp"].as_i64().map_or(WALL_CLOCK, at))
        .with_headers(headers.collect())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Java's, but for the time limit by which the broker would delete open windows of old data.
fn our_settings(topic: &Value) -> Value {
    let mut settings = topic["config"].clone();
    settings.get_mut("retention.ms").into_iter().for_each(|limit| *limit = json!("-1"));
    settings
}

/// Edits what Java wrote to a topic, which is named without the application's id, where `docs/` lists a departure.
type Depart = fn(&str, &mut Vec<Raw>);

struct Scenario {
    name: &'static str,
    java: Value,
    bed: Bed,
    /// The user's topics that the topology has asked for, by Java's names.
    topics: Vec<(String, i32)>,
}

impl Scenario {
    fn new(name: &'static str) -> Self {
        let java = vectors()["scenarios"][name].take();
        Self { name, java, bed: Bed::kafka(), topics: Vec::new() }
    }

    fn ours(&self, javas_topic: &str) -> String {
        javas_topic.replacen(self.name, &self.bed.id, 1)
    }

    fn topic(&mut self, short: &str, partitions: i32) -> String {
        let javas = format!("{}.{short}", self.name);
        self.topics.push((javas.clone(), partitions));
        self.ours(&javas)
    }

    fn configure(&self, config: ConfigBuilder) -> ConfigBuilder {
        let config = config.guarantee(Guarantee::AtLeastOnce).record_cache(false);
        // Millbeck has no other protocol, and writes no position to its changelogs.
        let settings = self.java["config"].as_object().unwrap().iter();
        let settings =
            settings.filter(|(key, _)| *key != "group.protocol" && !key.starts_with("__"));
        settings.fold(config, |config, (key, value)| config.set(key, text(value)))
    }

    /// Feeds the inputs one at a time, and compares all topics and offsets with Java's.
    async fn play(mut self, topology: Topology, depart: Depart) {
        for (topic, partitions) in &self.topics {
            self.bed.broker().create_topic(&self.ours(topic), *partitions, &[]).await;
        }
        let steps = Vec::from_iter(items(&self.java["steps"]).cloned());
        for (number, run) in steps.split(|step| step == "restart").enumerate() {
            let application = self.bed.start_with(&topology, |it| self.configure(it)).await;
            if number == 0 {
                self.compare_and_preserve_internal_topics().await;
            }
            for input in run.iter().map(|step| &step["input"]) {
                let record = from_vector(input, |text| text.into());
                self.bed.produce(&self.ours(text(&input["topic"])), [record]).await;
                within(application.drain()).await.unwrap();
            }
            await_sharing(&[&application], self.java["tasks"].as_object().unwrap().len()).await;
            application.close().await.unwrap();
            self.bed.lose_state();
        }
        let is_input = |topic: &&str| steps.iter().any(|step| step["input"]["topic"] == *topic);
        let internal = items(&self.java["internalTopics"]).map(|topic| text(&topic["topic"]));
        let own = self.topics.iter().map(|(topic, _)| &**topic).filter(|topic| !is_input(topic));
        for topic in internal.chain(own) {
            self.compare_records(topic, depart).await;
        }
        self.compare_offsets().await;
    }

    /// The records are from 1970, so the broker would compact them meanwhile.
    async fn compare_and_preserve_internal_topics(&self) {
        let broker = self.bed.broker();
        let admin: AdminClient<_> = broker.config(&[]).create().unwrap();
        for topic in items(&self.java["internalTopics"]) {
            let name = self.ours(text(&topic["topic"]));
            assert_eq!(json!(broker.topic_settings(&name).await), our_settings(topic), "{name}");
            assert_eq!(broker.watermarks(&name).await.len(), topic["partitions"], "{name}");
            let kept = AlterConfig::new(ResourceSpecifier::Topic(&name))
                .set("cleanup.policy", text(&topic["config"]["cleanup.policy"]))
                .set("retention.ms", "-1")
                .set("min.compaction.lag.ms", "9999999999999");
            admin.alter_configs([&kept], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
            until(async || {
                broker.topic_settings(&name).await.contains_key("min.compaction.lag.ms")
            })
            .await;
        }
    }

    /// A buffered record holds its topic's name, behind the length of that.
    fn with_our_topics(&self, record: &Value) -> Value {
        let sized = |name: &str| format!("{:08x}{}", name.len(), hex::encode(name));
        let renamed = self.topics.iter().fold(record.to_string(), |record, (topic, _)| {
            record.replace(&sized(topic), &sized(&self.ours(topic)))
        });
        serde_json::from_str(&renamed).unwrap()
    }

    async fn compare_records(&self, topic: &str, depart: Depart) {
        let mut ours = self.bed.broker().partitions(&self.ours(topic)).await;
        let mut javas = vec![Vec::new(); ours.len()];
        let wrote = items(&self.java["steps"]).flat_map(|step| items(&step["wrote"]));
        for record in wrote.filter(|record| record["topic"] == topic) {
            let raw = from_vector(&self.with_our_topics(record), |it| hex::decode(it).unwrap());
            javas[record["partition"].as_u64().unwrap() as usize].push(raw);
        }
        javas.iter_mut().for_each(|records| depart(&topic[self.name.len() + 1..], records));
        for partitions in [&mut ours, &mut javas] {
            // A record with no key may go to any partition.
            let keyless =
                partitions.iter_mut().flat_map(|all| all.extract_if(.., |it| it.key.is_none()));
            let keyless = keyless.collect();
            partitions.push(keyless);
        }
        for (mut ours, mut javas) in ours.into_iter().zip(javas) {
            if topic.ends_with("-changelog") {
                // Java has no copies of a versioned store's history.
                ours.retain(|it| !it.key.as_ref().unwrap().starts_with(b"\0millbeck.history\0"));
                // Only each key's own order counts.
                for all in [&mut ours, &mut javas] {
                    all.sort_by(|a, b| a.key.cmp(&b.key));
                }
                for (ours, javas) in ours.iter_mut().zip(&mut javas) {
                    javas.headers.remove("h");
                    if javas.timestamp == WALL_CLOCK {
                        ours.timestamp = WALL_CLOCK;
                    }
                }
            }
            assert_eq!(ours, javas, "{topic}");
        }
    }

    async fn compare_offsets(&self) {
        for javas in items(&self.java["committed"]) {
            let (consumer, mut wanted) =
                (self.bed.broker().consumer(&self.bed.id), TopicPartitionList::new());
            let (topic, partition) =
                (self.ours(text(&javas["topic"])), javas["partition"].as_u64().unwrap() as usize);
            wanted.add_partition(&topic, partition as i32);
            let found = blocking(move || committed_offsets(&consumer, &wanted)).await;
            let ours = &found.elements()[0];
            let ((time, memos), (mut javas_time, javas_memos)) =
                (metadata(ours.metadata()), metadata(text(&javas["metadata"])));
            let mut offset = javas["offset"].as_i64().unwrap();
            if self.has_keyless(&javas["topic"]) {
                // Such a record may be in another partition, and takes its offset and time along.
                let records = self.bed.broker().partitions(&topic).await.swap_remove(partition);
                let newest = records.iter().map(|it| it.timestamp.as_millis()).max();
                javas_time[1..].copy_from_slice(&newest.unwrap_or(-1).to_be_bytes());
                offset = records.len() as i64;
            }
            assert_eq!(time, javas_time, "{javas}");
            assert!(
                javas_memos.iter().all(|(name, it)| memos.get(name) == Some(it)),
                "{memos:?} {javas_memos:?}"
            );
            assert_eq!(ours.offset(), Offset::Offset(offset), "{javas}");
        }
    }

    fn has_keyless(&self, topic: &Value) -> bool {
        let mut wrote = items(&self.java["steps"]).flat_map(|step| items(&step["wrote"]));
        wrote.any(|record| record["topic"] == *topic && record["key"].is_null())
    }
}

/// The version with the partition time, and the named numbers.
fn metadata(encoded: &str) -> (Vec<u8>, BTreeMap<String, i64>) {
    let bytes = STANDARD.decode(encoded).unwrap();
    let (mut rest, mut memos) = (bytes.get(13..).unwrap_or_default(), BTreeMap::new());
    while let Some((&length, tail)) = rest.split_first_chunk() {
        let (name, tail) = tail.split_at(u32::from_be_bytes(length) as usize);
        let (&number, tail) = tail.split_first_chunk().unwrap();
        memos.insert(String::from_utf8(name.into()).unwrap(), i64::from_be_bytes(number));
        rest = tail;
    }
    (bytes[..9].into(), memos)
}

/// The partitioner's and the dead letter's are with the tests of those.
#[test]
fn every_scenario_is_played_or_refused() {
    let sources = [
        include_str!("dsl.rs"),
        include_str!("stores.rs"),
        include_str!("../topics.rs"),
        include_str!("../../api/dead_letters.rs"),
    ];
    for (name, scenario) in vectors()["scenarios"].as_object().unwrap() {
        if let Some(format) = scenario["config"]["dsl.store.format"].as_str() {
            let config = Config::builder("app").bootstrap_servers("127.0.0.1:1");
            assert_mentions(
                &config.set("dsl.store.format", format).build().unwrap_err(),
                &["dsl.store.format"],
            );
        } else {
            let uses = [format!("Scenario::new({name:?})"), format!("[\"scenarios\"][{name:?}]")];
            assert!(sources.iter().any(|it| uses.iter().any(|used| it.contains(used))), "{name}");
        }
    }
}
