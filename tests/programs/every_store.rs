//! Runs the topology with every kind of store, for a test to kill. Its arguments are `key=value` settings.

#[path = "../support/every_store.rs"]
mod every_store;

use millbeck::{Application, Config, Result};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter("info")
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let arguments: Vec<String> = std::env::args().collect();
    let settings = arguments.iter().filter_map(|argument| argument.split_once('='));
    let config = settings
        .fold(Config::builder(""), |config, (key, value)| config.set(key, value))
        .build()?;
    let topology = every_store::topology(config.application_id());
    Err(Application::start(topology, config).await?.failed().await.into())
}
