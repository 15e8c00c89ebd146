//! The options that say which application and cluster a command is for. They yield its `Config`, or an
//! `Operator`, the runtime's client for an application's status and reset.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use millbeck_runtime::Config;
use millbeck_runtime::admin::Operator;

/// Short timeouts, because a person is waiting. The `--config` file can set other values.
const IMPATIENT: [(&str, u32); 2] = [("start.timeout.ms", 10_000), ("request.timeout.ms", 10_000)];

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The application's .properties file, for its brokers and credentials
    #[arg(long, global = true, alias = "config-file", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The brokers, in place of the file's
    #[arg(long, global = true, alias = "bootstrap-servers", value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// Keys of the file that are not Millbeck's, to pass over
    #[arg(long, global = true, value_delimiter = ',', value_name = "KEY")]
    unset: Vec<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Application {
    /// The application's application.id
    app: Option<String>,
    /// The application.id, as an option like that of Kafka's tools
    #[arg(long, value_name = "APP")]
    application_id: Option<String>,
}

impl Application {
    pub fn id(&self) -> &str {
        self.app.as_deref().or(self.application_id.as_deref()).unwrap_or_default()
    }
}

impl Options {
    pub fn operator(&self, application: &Application) -> Result<Operator> {
        self.config(application).map(Operator::new)
    }

    pub fn config(&self, application: &Application) -> Result<Config> {
        ensure!(
            self.config.is_some() || self.bootstrap_server.is_some(),
            "there is no cluster to ask. Give --config FILE or --bootstrap-server HOST:PORT"
        );
        let mut config = Config::builder(application.id());
        config = IMPATIENT.iter().fold(config, |config, (key, millis)| config.set(key, millis));
        if let Some(file) = &self.config {
            config = config.properties_file(file)?;
        }
        config = self.unset.iter().fold(config, |config, key| config.unset(key));
        if let Some(servers) = &self.bootstrap_server {
            config = config.bootstrap_servers(servers);
        }
        Ok(config.set("application.id", application.id()).build()?)
    }
}
