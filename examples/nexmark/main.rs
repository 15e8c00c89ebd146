//! Runs one query of the Nexmark benchmark, an online auction, on a topic of its events.
//!
//! `scripts/bench nexmark` fills such a topic, and measures these same queries.

mod queries;

use clap::Parser;
use millbeck::dsl::StreamsBuilder;
use millbeck::{Application, Config, Result};

#[derive(Parser)]
struct Options {
    query: queries::Query,
    #[arg(long, default_value = "localhost:9092")]
    bootstrap_servers: String,
    /// The topic of events
    #[arg(long, default_value = "nexmark")]
    input: String,
    /// The topic of results, whose name is also the application's id
    #[arg(long)]
    output: String,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options { query, bootstrap_servers, input, output } = Options::parse();
    let builder = StreamsBuilder::new();
    queries::define(query, &builder, &input, &output);
    let config = Config::builder(&output).bootstrap_servers(&bootstrap_servers).build()?;
    let application = Application::start(builder, config).await?;
    Ok(application.run_until(tokio::signal::ctrl_c()).await?)
}
