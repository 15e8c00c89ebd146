//! `slow_reader PROPERTIES TOPICS MICROSECONDS` spends that long on each record, until it is killed.
//!
//! Commas separate the topics. Each value starts with its number within its task. The program fails
//! on one that is out of turn.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use millbeck::serdes::{Bytes, Ignore};
use millbeck::{Application, Config, Context, Processor, Record, Result, Topology};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Over all tasks: a pause for each record could not be short enough.
static OWED_MICROS: AtomicU64 = AtomicU64::new(0);

struct Slow {
    micros: u64,
    next: u64,
}

impl Processor for Slow {
    type In = Record<(), Vec<u8>>;
    type Out = Record<(), ()>;

    fn process(&mut self, _: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        let number = u64::from_be_bytes(*record.value.first_chunk().context("a short value")?);
        ensure!(number == self.next, "got record {number} instead of {}", self.next);
        self.next += 1;
        if OWED_MICROS.fetch_add(self.micros, Ordering::Relaxed) + self.micros >= 1000 {
            std::thread::sleep(Duration::from_micros(OWED_MICROS.swap(0, Ordering::Relaxed)));
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [properties, topics, micros] = &arguments[..] else {
        anyhow::bail!("usage: slow_reader PROPERTIES TOPICS MICROSECONDS")
    };
    let micros = micros.parse()?;
    tracing_subscriber::fmt().with_env_filter("warn").with_writer(std::io::stderr).init();
    let mut builder = Topology::builder();
    let sources = topics.split(',').map(|topic| builder.source(topic, Ignore, Bytes));
    let records = sources.reduce(|all, one| all.merge(one)).context("no topic")?;
    let _ = builder.processor("slow", records).build(move || Slow { micros, next: 0 });
    let config = Config::builder("slow-reader").properties_file(properties)?.build()?;
    let application = Application::start(builder.build()?, config).await?;
    Ok(application.run_until(std::future::pending::<std::io::Result<()>>()).await?)
}
