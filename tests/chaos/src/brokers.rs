//! Three brokers that are also the controllers. They tell instances the proxy's ports.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};

use crate::{NODES, signal};

pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");

/// Each broker has a port for each of these.
#[derive(Clone, Copy)]
pub enum Port {
    /// For the other brokers, the feeder and the audit.
    Direct,
    Controller,
    Proxy,
    BehindProxy,
}

pub struct Brokers {
    first_port: u16,
    directory: PathBuf,
    logs: PathBuf,
    scripts: [Option<Child>; NODES],
    /// Those that a fault keeps down.
    pub held: [bool; NODES],
}

impl Brokers {
    pub fn start(directory: &Path, logs: &Path) -> Result<Self> {
        const PORTS: u16 = 4 * NODES as u16;
        // Below the ports that the system hands to clients, and above those of the tests' brokers.
        let mut firsts =
            (0..200).map(|step| 30_100 + (std::process::id() + step) as u16 % 200 * PORTS);
        let is_free = |first: &u16| {
            (0..PORTS).all(|next| TcpListener::bind(("127.0.0.1", first + next)).is_ok())
        };
        let mut brokers = Self {
            first_port: firsts.find(is_free).context("no free ports")?,
            directory: directory.into(),
            logs: logs.into(),
            scripts: Default::default(),
            held: [false; NODES],
        };
        for node in 0..NODES {
            std::fs::create_dir(brokers.home(node))?;
            std::fs::write(brokers.home(node).join("extra.properties"), brokers.settings(node))?;
        }
        brokers.restart_ended()?;
        Ok(brokers)
    }

    fn home(&self, node: usize) -> PathBuf {
        self.directory.join(format!("broker-{node}"))
    }

    fn port(&self, node: usize, port: Port) -> u16 {
        self.first_port + 4 * node as u16 + port as u16
    }

    pub fn address(&self, node: usize, port: Port) -> String {
        format!("127.0.0.1:{}", self.port(node, port))
    }

    pub fn addresses(&self, port: Port) -> String {
        Vec::from_iter((0..NODES).map(|node| self.address(node, port))).join(",")
    }

    fn settings(&self, node: usize) -> String {
        let [direct, controller, proxy, behind] =
            [Port::Direct, Port::Controller, Port::Proxy, Port::BehindProxy]
                .map(|it| self.address(node, it));
        let voters = (0..NODES).map(|it| format!("{it}@{}", self.address(it, Port::Controller)));
        let voters = Vec::from_iter(voters).join(",");
        // One partition of each coordinator's topic, so that its leader is the coordinator. Small
        // segments, so that a killed broker has little to recover.
        format!(
            "node.id={node}
             controller.quorum.voters={voters}
             listeners=DIRECT://{direct},PROXIED://{behind},CONTROLLER://{controller}
             advertised.listeners=DIRECT://{direct},PROXIED://{proxy}
             listener.security.protocol.map=DIRECT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT
             inter.broker.listener.name=DIRECT
             default.replication.factor=3
             min.insync.replicas=2
             offsets.topic.replication.factor=3
             offsets.topic.num.partitions=1
             transaction.state.log.replication.factor=3
             transaction.state.log.num.partitions=1
             transaction.state.log.min.isr=2
             transaction.abort.timed.out.transaction.cleanup.interval.ms=2000
             broker.session.timeout.ms=5000
             broker.heartbeat.interval.ms=500
             leader.imbalance.check.interval.seconds=20
             log.segment.bytes=16777216
             offsets.topic.segment.bytes=16777216
             transaction.state.log.segment.bytes=16777216
             "
        )
    }

    pub fn restart_ended(&mut self) -> Result<()> {
        for node in (0..NODES).filter(|&node| !self.held[node]) {
            if self.scripts[node].as_mut().is_some_and(|it| matches!(it.try_wait(), Ok(None))) {
                continue;
            }
            self.keep_log(node)?;
            let log = self.log(node)?;
            let mut script = Command::new(format!("{SCRIPTS}/broker"));
            script.arg(self.port(node, Port::Direct).to_string()).arg(self.home(node));
            // The optimizing compiler would take both cores after each restart.
            script.env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1");
            self.scripts[node] = Some(script.stdout(log.try_clone()?).stderr(log).spawn()?);
        }
        Ok(())
    }

    pub fn are_up(&self) -> bool {
        (0..NODES).all(|node| {
            let log = std::fs::read_to_string(self.home(node).join("broker.log"));
            self.scripts[node].is_some() && log.is_ok_and(|it| it.contains("Kafka Server started"))
        })
    }

    /// Prints what Kafka's own tool knows of the transactions, and of those in `postings`.
    pub fn show_transactions(&self) -> Result<()> {
        let script = format!(
            r#"tool() {{ java -cp "$({SCRIPTS}/kafka/classpath)" -Dorg.slf4j.simpleLogger.defaultLogLevel=off \
                 org.apache.kafka.tools.TransactionsCommand --bootstrap-server {} "$@"; }}
               tool list
               for it in 0 1 2; do tool describe-producers --topic postings --partition $it; done"#,
            self.addresses(Port::Direct)
        );
        Ok(Command::new("bash").args(["-c", &script]).status().map(drop)?)
    }

    fn log(&self, node: usize) -> std::io::Result<File> {
        File::options().append(true).create(true).open(self.logs.join(format!("broker-{node}.log")))
    }

    fn keep_log(&self, node: usize) -> Result<()> {
        if let Ok(mut latest) = File::open(self.home(node).join("broker.log")) {
            std::io::copy(&mut latest, &mut self.log(node)?)?;
            std::fs::remove_file(self.home(node).join("broker.log"))?;
        }
        Ok(())
    }

    pub fn kill(&mut self, node: usize) -> Result<()> {
        let Some(mut script) = self.scripts[node].take() else { return Ok(()) };
        if script.try_wait()?.is_none() {
            // The script has this file for as long as it has a broker.
            let java = std::fs::read_to_string(self.home(node).join("pid"));
            match java.ok().and_then(|text| text.trim().parse().ok()) {
                Some(java) => signal("KILL", java)?,
                None => signal("TERM", script.id())?,
            }
            script.wait()?;
        }
        Ok(())
    }
}

impl Drop for Brokers {
    fn drop(&mut self) {
        for node in 0..NODES {
            let _ = self.kill(node).and(self.keep_log(node));
        }
    }
}
