//! Counts words, exactly once: split lines, repartition by word, count in a store.
//!
//! `word_count [FILE]` counts a file on the in-memory cluster. `word_count --config FILE` runs on
//! Kafka, from the topic `lines` to `word-counts`, until it is interrupted.

mod support;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use clap::Parser;
use millbeck::serdes::{Bytes, I64, Ignore, Nullable};
use millbeck::{
    Application, Change, Config, ConfigBuilder, Context, Every, KeyValue, MemoryCluster, Processor,
    Record, Result, StoreBuilder, Timestamp, Topic, Topology,
};

// Records are allocated on one thread and freed on another, which glibc's malloc does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Bytes rather than a `String`, so that text in any encoding is counted unchanged.
type Text = Vec<u8>;

struct Split;

impl Processor for Split {
    type In = Record<(), Option<Text>>;
    type Out = Record<Text, ()>;

    fn process(&mut self, ctx: &mut Context<'_, Self>, line: Self::In) -> Result<()> {
        let text = line.value.unwrap_or_default();
        for word in text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()) {
            ctx.forward(Record::new(word.to_vec(), (), line.timestamp))?;
        }
        Ok(())
    }
}

struct Count {
    counts: KeyValue<Text, i64>,
    unreported: u64,
}

impl Processor for Count {
    type In = Record<Text, ()>;
    type Out = Record<Text, i64>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        ctx.schedule(Every::wall_clock(Duration::from_secs(1)), Self::report)?;
        ctx.on_change(self.counts, Self::emit)
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, word: Self::In) -> Result<()> {
        self.unreported += 1;
        let mut counts = ctx.store(self.counts);
        let count = counts.get(&word.key)?.unwrap_or(0);
        counts.put(&word.key, &(count + 1))
    }
}

impl Count {
    /// The store's cache calls this once per commit for each word that was counted.
    fn emit(
        &mut self,
        ctx: &mut Context<'_, Self>,
        change: Record<Text, Change<i64>>,
    ) -> Result<()> {
        ctx.forward(change.map_value(|count| count.new.unwrap_or(0)))
    }

    fn report(&mut self, ctx: &mut Context<'_, Self>, _now: Timestamp) -> Result<()> {
        if self.unreported > 0 {
            eprintln!("task {} counted {} more words", ctx.task(), self.unreported);
            self.unreported = 0;
        }
        Ok(())
    }
}

fn topology() -> Result<Topology> {
    let mut builder = Topology::builder();
    let store = builder.store(StoreBuilder::key_value("counts", Bytes, I64).with_cache());

    let lines = builder.source("lines", Ignore, Nullable(Bytes));
    let words = builder.processor("split", lines).build(|| Split);
    let words = builder.repartition("words", words, Bytes, Ignore);

    let mut count = builder.processor("count", words);
    let counts = count.attach(&store);
    let updates = count.build(move || Count { counts, unreported: 0 });

    builder.sink("word-counts", updates, Bytes, I64);
    Ok(builder.build()?)
}

/// Counts words with Millbeck, in a file or on Kafka.
#[derive(Parser)]
struct Arguments {
    /// A text file to count on the in-memory cluster [default: the README]
    #[arg(conflicts_with = "config")]
    file: Option<PathBuf>,
    /// Run on Kafka with this .properties file, from the topic `lines` to `word-counts`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let config = Config::builder("word-count");
    support::log(if arguments.config.is_some() { "info" } else { "warn" });

    match (arguments.config, arguments.file) {
        (Some(properties), _) => run_on_kafka(config, &properties).await,
        (None, Some(file)) => {
            let text = std::fs::read(&file).with_context(|| format!("cannot read {file:?}"))?;
            count_in_memory(config, &text).await
        }
        (None, None) => count_in_memory(config, include_bytes!("../README.md")).await,
    }
}

async fn run_on_kafka(config: ConfigBuilder, properties: &Path) -> Result<()> {
    let application =
        Application::start(topology()?, config.properties_file(properties)?.build()?).await?;
    Ok(application.run_until(support::interrupted()).await?)
}

async fn count_in_memory(config: ConfigBuilder, text: &[u8]) -> Result<()> {
    let (lines, word_counts) =
        (Topic::new("lines", Ignore, Bytes), Topic::new("word-counts", Bytes, I64));
    let cluster = MemoryCluster::new();
    cluster.create_topic(lines.name(), 4)?;
    cluster.create_topic(word_counts.name(), 4)?;
    for line in text.split(|&byte| byte == b'\n') {
        cluster.produce(&lines, Record::new((), line.to_vec(), Timestamp::now()))?;
    }

    let application =
        Application::start(topology()?, config.memory_cluster(&cluster).build()?).await?;
    application.drain().await?;
    application.close().await?;

    // A word's later count replaces its earlier one.
    let updates = cluster.records(&word_counts)?.into_iter();
    let counts: HashMap<Text, i64> = updates.map(|update| (update.key, update.value)).collect();
    println!("{} words, {} different", counts.values().sum::<i64>(), counts.len());
    let mut ranking = Vec::from_iter(counts);
    ranking.sort_by(|(a, a_count), (b, b_count)| b_count.cmp(a_count).then(a.cmp(b)));
    for (word, count) in ranking.iter().take(10) {
        println!("{count:>8} {}", String::from_utf8_lossy(word));
    }
    Ok(())
}
