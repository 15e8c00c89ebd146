//! The PostgreSQL server to which the bank writes its results too, and the audit of its tables.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use millbeck_chaos::{Audit, Findings, Ledger};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use crate::brokers::SCRIPTS;
use crate::clients::wait;
use crate::{STEP, signal};

/// `postings` has no constraint that would keep a duplicate out. Its `id` records the order of the writes.
const TABLES: &str = "
    CREATE TABLE postings (id bigserial, account text, posting text);
    CREATE TABLE turnover (account text, start bigint, cents bigint, PRIMARY KEY (account, start))";

pub struct Database {
    pub port: u16,
    /// Apart from the run's directory, which the server's user may not be able to enter.
    directory: TempDir,
    log: PathBuf,
    server: Option<Child>,
}

impl Database {
    /// Starts a server, and creates the bank's tables.
    pub fn start(logs: &Path) -> Result<Self> {
        // Below the ports that the system hands to clients, and above those of the run's brokers.
        let mut ports = (0..200).map(|step| 32_550 + ((std::process::id() + step) % 200) as u16);
        let port = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
        let (directory, log) =
            (TempDir::with_prefix("chaos-postgres-")?, logs.join("postgres.log"));
        let mut database =
            Self { port: port.context("no free port")?, directory, log, server: None };
        database.restart()?;
        database.with_client(async |client| Ok(client.batch_execute(TABLES).await?))?;
        Ok(database)
    }

    pub fn is_up(&self) -> bool {
        self.server.is_some()
    }

    /// Starts the server, and does not wait for it to recover.
    pub fn restart(&mut self) -> Result<()> {
        let log = File::options().append(true).create(true).open(&self.log)?;
        let mut command = Command::new(format!("{SCRIPTS}/postgres"));
        command.arg(self.port.to_string()).arg(self.directory.path());
        self.server = Some(command.stdout(log.try_clone()?).stderr(log).spawn()?);
        Ok(())
    }

    /// Ends the server with no checkpoint, in the middle of whatever it is doing.
    pub fn crash(&mut self) -> Result<()> {
        let Some(mut server) = self.server.take() else { return Ok(()) };
        // Until the script has become the server, it ignores this signal.
        while server.try_wait()?.is_none() {
            signal("QUIT", server.id())?;
            std::thread::sleep(STEP / 5);
        }
        Ok(())
    }

    /// Audits the tables as if they were the topics of the same names. Also gives the number of postings.
    pub fn audit(&self, ledger: Ledger) -> Result<(u64, Findings)> {
        self.with_client(async |client| {
            let (mut audit, mut postings) = (Audit::of(ledger), 0);
            let query = "SELECT account, posting FROM postings ORDER BY id";
            let mut rows = std::pin::pin!(client.query_raw(query, [0; 0]).await?);
            while let Some(row) = rows.try_next().await? {
                audit.posting(row.get::<_, &str>(0).as_bytes(), row.get::<_, &str>(1).as_bytes());
                postings += 1;
            }
            for row in client.query("SELECT account, start, cents FROM turnover", &[]).await? {
                let (account, start, cents): (&str, i64, i64) =
                    (row.get(0), row.get(1), row.try_get(2)?);
                audit.turnover(
                    &[account.as_bytes(), &start.to_be_bytes()].concat(),
                    &cents.to_be_bytes(),
                );
            }
            Ok((postings, audit.finish()))
        })
    }

    /// Waits until the server takes a connection, and does `work` with it.
    fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (url, mut connected) = (format!("postgresql://postgres@127.0.0.1:{}", self.port), None);
        wait("PostgreSQL", || {
            connected = runtime.block_on(tokio_postgres::connect(&url, NoTls)).ok();
            connected.is_some()
        })?;
        let (client, traffic) = connected.context("no connection")?;
        runtime.spawn(traffic);
        runtime.block_on(work(&client))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.crash();
    }
}
