//! The bank's processes. One that ends is started again, as a service manager would do.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::brokers::{Brokers, Port};
use crate::database::Database;
use crate::{NODES, Options, signal};

/// The bank's exit code after a storage error, and after one that kept it from starting or closing.
const STORAGE: i32 = 2;
const UNAVAILABLE: i32 = 3;

/// Of the windows. It is shorter than an outage, and yet no transfer may be late.
const GRACE_SECONDS: u64 = 1;

pub struct Instances {
    arguments: Vec<String>,
    directory: PathBuf,
    logs: PathBuf,
    processes: [Option<Child>; NODES],
    /// Those that a fault keeps down.
    pub held: [bool; NODES],
    /// Those whose disk has been tampered with while they ran, and that may stop for that.
    pub excused: [bool; NODES],
    unexpected: usize,
}

impl Instances {
    pub fn new(
        options: &Options,
        brokers: &Brokers,
        database: Option<&Database>,
        directory: &Path,
        logs: &Path,
    ) -> Self {
        let guarantee = if options.at_least_once { "at_least_once" } else { "exactly_once_v2" };
        let arguments = format!(
            "{GRACE_SECONDS} bootstrap.servers={} processing.guarantee={guarantee} commit.interval.ms=200 \
             session.timeout.ms=4000 transaction.timeout.ms=6000 delivery.timeout.ms=6000 \
             num.standby.replicas={} checkpoint.interval.ms=3000 memory.budget.bytes=67108864 \
             repartition.purge.interval.ms=10000 state.cleanup.delay.ms=60000 compression.type={} client.path={}",
            brokers.addresses(Port::Proxy),
            options.seed % 2,
            options.compression,
            options.client_path,
        );
        let mut arguments = Vec::from_iter(arguments.split(' ').map(String::from));
        arguments.extend(database.map(|it| format!("postgres:{}", it.port)));
        if options.tls {
            let trusted =
                format!("ssl.truststore.location={}", directory.join("cert.pem").display());
            arguments.extend(["security.protocol=SSL".into(), trusted]);
        }
        let (processes, held, excused) = Default::default();
        let (directory, logs) = (directory.into(), logs.into());
        Self { arguments, directory, logs, processes, held, excused, unexpected: 0 }
    }

    pub fn state_dir(&self, node: usize) -> PathBuf {
        self.directory.join(format!("state-{node}"))
    }

    pub fn files(&self, node: usize) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.state_dir(node).join("bank/millbeck"));
        let mut files = Vec::from_iter(entries.into_iter().flatten().flatten().map(|it| it.path()));
        files.sort();
        files
    }

    pub fn id(&self, node: usize) -> Option<u32> {
        self.processes[node].as_ref().map(Child::id)
    }

    pub fn signal(&self, node: usize, name: &str) -> Result<()> {
        self.id(node).map_or(Ok(()), |id| signal(name, id))
    }

    pub fn kill(&mut self, node: usize) {
        if let Some(mut process) = self.processes[node].take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    pub fn restart_ended(&mut self) -> Result<()> {
        crate::termination::check()?;
        for node in 0..NODES {
            if let Some(Ok(Some(status))) = self.processes[node].as_mut().map(Child::try_wait) {
                let excused = self.excused[node] && status.code() == Some(STORAGE);
                let expected = excused || matches!(status.code(), Some(0 | UNAVAILABLE));
                eprintln!(
                    "  instance {node} ended{}: {status}",
                    if expected { "" } else { " UNEXPECTEDLY" }
                );
                self.unexpected += usize::from(!expected);
                self.processes[node] = None;
            }
            if self.processes[node].is_none() && !self.held[node] {
                (self.processes[node], self.excused[node]) = (Some(self.spawn(node)?), false);
            }
        }
        Ok(())
    }

    fn spawn(&self, node: usize) -> Result<Child> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name("bank"));
        command.args(&self.arguments).arg(format!("client.id={node}"));
        command.arg(format!("state.dir={}", self.state_dir(node).display()));
        command.args((node == 0).then_some("group.instance.id=static"));
        let mut process =
            command.stderr(Stdio::piped()).spawn().context("cannot start the bank")?;
        // Through a pipe, which a full disk leaves alone.
        let mut output = process.stderr.take().context("no pipe")?;
        let log = self.logs.join(format!("instance-{node}.log"));
        let mut log = File::options().append(true).create(true).open(log)?;
        std::thread::spawn(move || std::io::copy(&mut output, &mut log));
        Ok(process)
    }

    /// Tells how often one has ended for no fault's sake.
    pub fn stop(self) -> usize {
        self.unexpected
    }
}

impl Drop for Instances {
    fn drop(&mut self) {
        (0..NODES).for_each(|node| self.kill(node));
    }
}
