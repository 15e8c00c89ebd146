//! A PostgreSQL server of one test's own, which `scripts/postgres` runs.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::bed::eventually;
use crate::process::{Process, repository};

pub struct Server {
    pub port: u16,
    process: Process,
    pub directory: TempDir,
}

fn spawn(port: u16, directory: &Path) -> Process {
    let log = std::fs::File::options().create(true).append(true).open(directory.join("log"));
    let mut command = Command::new(repository().join("scripts/postgres"));
    Process::spawn(command.arg(port.to_string()).arg(directory).stderr(log.unwrap()))
}

impl Server {
    /// Starts a server, and runs `setup` in it. With `tls` it has the certificate `cert.pem` in its directory.
    pub async fn start(tls: bool, setup: &str) -> Self {
        static TRIED: AtomicU32 = AtomicU32::new(0);
        // Below the ports of the tests' brokers, and those that the system hands to clients.
        let next = || (std::process::id() * 16 + TRIED.fetch_add(1, Ordering::Relaxed)) % 3000;
        let mut ports = std::iter::repeat_with(|| 15_000 + next() as u16);
        let port = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap();
        let directory = TempDir::new().unwrap();
        if tls {
            let mut script = Command::new(repository().join("scripts/kafka/certificate"));
            assert!(script.arg(directory.path()).status().unwrap().success());
        }
        let server = Self { port, process: spawn(port, directory.path()), directory };
        server.rows(setup).await;
        server
    }

    pub fn url(&self, user: &str) -> String {
        format!("postgresql://{user}@127.0.0.1:{}/postgres", self.port)
    }

    /// Waits until the server takes a connection.
    pub async fn connect(&self) -> Client {
        let url = self.url("postgres");
        let (client, traffic) =
            eventually(async || tokio_postgres::connect(&url, NoTls).await.ok()).await;
        tokio::spawn(traffic);
        client
    }

    /// Runs SQL, and gives each row as text, with a `|` between its values.
    pub async fn rows(&self, sql: &str) -> Vec<String> {
        let answers = self.connect().await.simple_query(sql).await.unwrap();
        let text = |answer| {
            let SimpleQueryMessage::Row(row) = answer else { return None };
            Some(Vec::from_iter((0..row.len()).map(|it| row.get(it).unwrap_or("null"))).join("|"))
        };
        answers.into_iter().filter_map(text).collect()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    /// Ends the server with no checkpoint, and starts it again.
    pub async fn crash_and_restart(&mut self) {
        self.process.signal("QUIT");
        self.process.ended().await;
        self.process = spawn(self.port, self.directory.path());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Unlike a kill, this lets the server end its sessions and free its shared memory. Until the script has
        // become the server, it ignores the signal.
        while matches!(self.process.child.try_wait(), Ok(None)) {
            self.process.signal("QUIT");
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        if std::thread::panicking() {
            println!("the log of PostgreSQL:\n{}", self.log());
        }
    }
}
