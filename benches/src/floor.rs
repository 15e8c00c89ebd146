//! The least that copying a topic can cost with Millbeck's own client: whole batches from the fetcher to the
//! producer, with checksums and commits, and with no task, serde or partitioner between them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::select_all;
use millbeck_core::{LogPosition, TopicPartition};
use millbeck_wire::records::Compression;
use millbeck_wire::{
    Committed, FetchSettings, Fetcher, GroupMember, ProduceSettings, Producer, Settings, Thread,
    Tls,
};

use crate::job::{Guarantee, Job, Progress};

/// What Millbeck's default budget gives its input, and its producer.
const FETCH_BYTES: usize = 32 << 20;
const PRODUCE_BYTES: usize = 24 << 20;

pub fn run(job: &Job) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(copy(job))?;
    // The harness reads this process's figures, and then ends it.
    loop {
        std::thread::park();
    }
}

async fn copy(job: &Job) -> Result<()> {
    let is_transactional = job.guarantee == Guarantee::ExactlyOnceV2;
    let (fetcher, mut producer) = connect(job, is_transactional).await?;
    let input = |partition: usize| TopicPartition::new(&*job.input, partition as u32);
    let read = |partition| fetcher.read(input(partition), 0.into()).map(move |it| (partition, it));
    let mut feeds = select_all((0..job.ends.len()).map(read));
    let mut positions = vec![LogPosition::default(); job.ends.len()];

    let (group, output) = (job.application_id.clone(), Arc::<str>::from(&*job.application_id));
    let outsider = GroupMember {
        group,
        id: String::new(),
        instance_id: None,
        generation: Arc::new(|| Some(-1)),
    };
    let interval = Duration::from_millis(if is_transactional { 100 } else { 30_000 });
    let (progress, mut done) = (Progress::new(job), false);
    while !done {
        let began = Instant::now();
        while !done && began.elapsed() < interval {
            let (partition, fetched) = feeds.next().await.context("the feeds have ended")?;
            let fetched = fetched?;
            (done, positions[partition]) =
                (progress.add(fetched.records.len() as i64), fetched.end());
            let records = fetched.records.try_retag(|_| u32::try_from(partition))?;
            producer.send(output.clone(), records, false).await?;
        }
        let committed =
            positions.iter().map(|&position| Committed { position, metadata: String::new() });
        producer.commit((0..).map(input).zip(committed).collect(), outsider.clone()).await?;
    }
    Ok(())
}

async fn connect(job: &Job, is_transactional: bool) -> Result<(Fetcher, Producer)> {
    let setting = |key| job.settings().find(|&(other, _)| other == key).map(|(_, value)| value);
    let tls = setting("ssl.truststore.location")
        .map(|path| Tls { ca_location: Some(path.into()), ..Tls::default() });
    let thread = |name: &str| Thread::start(name.into(), tls.clone(), || ()).map(Arc::new);
    let settings = Settings::new(setting("bootstrap.servers").unwrap_or(&job.broker), "floor");
    let fetch = FetchSettings { partitions: job.ends.len(), ..FetchSettings::new(FETCH_BYTES) };
    let produce = ProduceSettings {
        transactional_id: is_transactional.then(|| job.application_id.clone()),
        compression: setting("compression.type").and_then(Compression::named).unwrap_or_default(),
        ..ProduceSettings::new(PRODUCE_BYTES)
    };
    let fetcher = Fetcher::new(thread("fetch")?, settings.clone(), fetch);
    Ok((fetcher, Producer::new(thread("produce")?, settings, produce).await?))
}
