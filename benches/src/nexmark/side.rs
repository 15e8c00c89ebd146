//! What the harness tells a side, and Millbeck's side.

use std::path::PathBuf;

use millbeck::dsl::StreamsBuilder;
use millbeck::{Application, Config, Result};

use super::queries::{Query, define};
use crate::job::name;
use crate::ours;

/// The arguments of every side, in this order. A side runs until it is killed.
#[derive(clap::Args)]
pub struct Job {
    pub query: Query,
    pub broker: String,
    /// Also the name of the consumer group and of the output topic.
    pub application_id: String,
    pub input: String,
    pub state_dir: PathBuf,
    pub commit_interval_ms: u64,
    /// For the windows of Kafka Streams. The other sides need none.
    pub grace_ms: u64,
}

impl Job {
    pub fn arguments(&self) -> [String; 7] {
        [
            name(&self.query),
            self.broker.clone(),
            self.application_id.clone(),
            self.input.clone(),
            self.state_dir.display().to_string(),
            self.commit_interval_ms.to_string(),
            self.grace_ms.to_string(),
        ]
    }

    pub fn run_on_millbeck(&self) -> Result<()> {
        let runtime = ours::runtime(1)?;
        let config = Config::builder(&self.application_id)
            .bootstrap_servers(&self.broker)
            .state_dir(&self.state_dir)
            .set("commit.interval.ms", self.commit_interval_ms.to_string())
            .set("compression.type", "lz4");
        let config = ours::build_with_overrides(config)?;
        let builder = StreamsBuilder::new();
        define(self.query, &builder, &self.input, &self.application_id);
        runtime.block_on(async {
            let application = Application::start(builder, config).await?;
            Err(application.failed().await.into())
        })
    }
}
