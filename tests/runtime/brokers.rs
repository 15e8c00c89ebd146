//! Brokers that are down, come back, or are out of reach. Each test has a broker of its own.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use millbeck::{Application, ConfigBuilder, ErrorKind};
use rdkafka::consumer::Consumer;
use tempfile::TempDir;

use crate::bed::*;
use crate::kafka::{Kafka, blocking};
use crate::process::{Process, repository};
use crate::relay::Relay;
use crate::topologies::*;

const RELEASE: &str = "MILLBECK_KAFKA_VERSION";

pub struct OwnBroker {
    /// It may use this and the next three.
    pub port: u16,
    process: Option<Process>,
    pub directory: TempDir,
    release: Option<&'static str>,
    pub java_options: String,
}

impl OwnBroker {
    pub fn new() -> Self {
        static TRIED: AtomicU16 = AtomicU16::new(0);
        // Below the ports of the shared broker, and those that the system hands to clients.
        let candidate = || {
            10_000 + (std::process::id() % 200) as u16 * 40 + TRIED.fetch_add(4, Ordering::Relaxed)
        };
        let is_free =
            |port: &u16| (0..4).all(|next| TcpListener::bind(("127.0.0.1", port + next)).is_ok());
        let port = std::iter::repeat_with(candidate).find(is_free).unwrap();
        Self {
            port,
            process: None,
            directory: TempDir::new().unwrap(),
            release: None,
            java_options: String::new(),
        }
    }

    /// Kafka 4.3.0 to 4.4.0 write no transaction marker to a partition that has no leader (KAFKA-20734),
    /// which no client can mend. A commit that meets the start of an outage would hang for good.
    async fn for_outages() -> Self {
        // Fetched once, however many tests ask.
        static FETCHED: LazyLock<String> = LazyLock::new(|| {
            let release = std::env::var(RELEASE).unwrap_or("4.2.2".into());
            let mut fetch = Command::new(repository().join("scripts/kafka/classpath"));
            let fetched = fetch.env(RELEASE, &release).output().unwrap();
            assert!(fetched.status.success(), "{}", String::from_utf8_lossy(&fetched.stderr));
            release
        });
        Self { release: Some(blocking(|| FETCHED.as_str()).await), ..Self::new() }
    }

    /// A running broker, whose clients stay on the relay if they start there.
    pub async fn with_relay() -> (Self, Relay) {
        let mut broker = Self::new();
        let (port, relay) = (broker.port, Relay::to(broker.port + 2).await);
        let (direct, controller) = (format!("PLAINTEXT://127.0.0.1:{port}"), port + 1);
        let extra = format!(
            "listeners={direct},CONTROLLER://127.0.0.1:{controller},RELAYED://127.0.0.1:{}\n\
         advertised.listeners={direct},RELAYED://{}\n\
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,RELAYED:PLAINTEXT\n",
            port + 2,
            relay.address
        );
        std::fs::write(broker.directory.path().join("extra.properties"), extra).unwrap();
        broker.start().await;
        (broker, relay)
    }

    pub fn bed(&self) -> Bed {
        Bed::on(Cluster::Kafka(Kafka { address: format!("127.0.0.1:{}", self.port) }))
    }

    pub async fn start(&mut self) {
        let mut command = Command::new(repository().join("scripts/broker"));
        command.arg(self.port.to_string()).arg(self.directory.path()).stdout(Stdio::piped());
        let usual = std::env::var("JAVA_TOOL_OPTIONS").unwrap_or_default();
        command.env("JAVA_TOOL_OPTIONS", format!("{usual} {}", self.java_options));
        command.envs(self.release.map(|release| (RELEASE, release)));
        let process = self.process.insert(Process::spawn(&mut command).ending_gently());
        let output = BufReader::new(process.child.stdout.take().unwrap());
        assert!(
            blocking(move || output.lines().next())
                .await
                .expect("the broker did not start")
                .unwrap()
                .starts_with("ready")
        );
    }

    async fn names_itself(&self) -> bool {
        let client = self.bed().broker().consumer("unused");
        let ask = move || client.fetch_metadata(None, Duration::from_secs(1));
        blocking(move || ask().is_ok_and(|it| !it.brokers().is_empty())).await
    }

    pub async fn stop(&mut self) {
        let process = self.process.take();
        blocking(move || drop(process)).await;
    }
}

#[tokio::test]
async fn an_unreachable_broker_is_an_error_at_start() {
    let bed = OwnBroker::new().bed();
    let (topology, _) = counting("in", "out", counts_store());
    let error = within(bed.try_start(&topology, |config| config.set("start.timeout.ms", 1000)))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_mentions(
        &error,
        &[&format!("cannot reach a broker at {}", bed.broker().address), "Connection refused"],
    );
}

/// Has an application of each guarantee in the middle of its input when the broker `fails`, and
/// checks its results once that `recovers`.
async fn ride_out(
    broker: &mut OwnBroker,
    adjust: fn(ConfigBuilder) -> ConfigBuilder,
    fails: impl AsyncFnOnce(&mut OwnBroker, &[&Application]),
    recovers: impl AsyncFnOnce(&mut OwnBroker),
) -> Vec<(Bed, Application)> {
    let mut runs = Vec::new();
    for guarantee in GUARANTEES {
        let bed = broker.bed();
        let (input, output) = bed.in_and_out(2).await;
        bed.produce_keys(&input, 10, 300).await;
        let gate = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(true));
        let topology = slow_count(&input, &output, gate.clone());
        let tuned = |config: ConfigBuilder| {
            adjust(config)
                .guarantee(guarantee)
                .commit_interval(Duration::from_millis(100))
                .set("close.timeout.ms", 2000)
        };
        let application = bed.start_with(&topology, tuned).await;
        runs.push((guarantee, bed, input, output, application, gate));
    }
    until(async || runs.iter().all(|run| run.4.stats().commits > 1)).await;
    fails(broker, &Vec::from_iter(runs.iter().map(|run| &run.4))).await;
    assert!(
        runs.iter().all(|run| run.4.stats().processed < 3000),
        "the input ran out before the broker failed"
    );
    runs.iter().for_each(|run| run.5.store(false, Ordering::Relaxed));
    recovers(broker).await;

    for (guarantee, bed, input, output, application, _) in &runs {
        bed.produce_keys(input, 10, 100).await;
        within(application.drain()).await.unwrap();
        if *guarantee == GUARANTEES[1] {
            bed.assert_counted(output, 10, 400).await;
        }
        assert!(
            bed.counts(output)
                .await
                .values()
                .all(|counts| (1..=400).all(|count| counts.contains(&count)))
        );
    }
    runs.into_iter().map(|(_, bed, .., application, _)| (bed, application)).collect()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn applications_ride_out_a_broker_restart_and_close_without_a_broker() {
    let mut broker = OwnBroker::for_outages().await;
    broker.start().await;
    let runs =
        ride_out(&mut broker, |it| it, async |it, _| it.stop().await, async |it| it.start().await)
            .await;
    broker.stop().await;
    for (_bed, application) in runs {
        // With nothing to commit it may close cleanly, or run into its deadline as it leaves the group.
        let outcome = within(application.close()).await;
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Unavailable),
            "{outcome:?}"
        );
    }
}

/// A broker that misses its heartbeats is fenced. It goes on answering, and names no broker at all.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn applications_ride_out_a_cluster_whose_every_broker_is_fenced() {
    let mut broker = OwnBroker::for_outages().await;
    let heartbeats = Relay::to(broker.port + 1).await;
    let extra = format!(
        "controller.quorum.voters=1@{}\n\
         broker.heartbeat.interval.ms=500\n\
         broker.session.timeout.ms=4000\n\
         controlled.shutdown.enable=false\n",
        heartbeats.address
    );
    std::fs::write(broker.directory.path().join("extra.properties"), extra).unwrap();
    broker.start().await;
    // Every client asks for the brokers meanwhile, and at least once none is replaced.
    let adjust = |config: ConfigBuilder| {
        config.session_timeout(Duration::from_secs(60)).set("topics.check.interval.ms", 500)
    };
    let fails = async |broker: &mut OwnBroker, applications: &[&Application]| {
        heartbeats.set_open(false);
        until(async || !broker.names_itself().await).await;
        // Until a transaction has timed out.
        until(async || applications.iter().any(|it| it.stats().rollbacks > 0)).await;
    };
    let recovers = async |broker: &mut OwnBroker| {
        heartbeats.set_open(true);
        until(async || broker.names_itself().await).await;
    };
    for (_bed, application) in ride_out(&mut broker, adjust, fails, recovers).await {
        within(application.close()).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn an_instance_that_is_cut_off_is_fenced_and_comes_back_by_itself() {
    let (broker, relay) = OwnBroker::with_relay().await;
    let bed = broker.bed();
    let (input, output) = bed.in_and_out(2).await;
    let slow = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(true));
    let topology = slow_count(&input, &output, slow.clone());
    let near = bed.start_in("near", &topology, |config| config).await;
    let relayed = |config: ConfigBuilder| {
        config.bootstrap_servers(&relay.address.to_string()).session_timeout(Duration::from_secs(3))
    };
    let far = bed.start_in("far", &topology, relayed).await;
    await_sharing(&[&near, &far], 2).await;
    bed.produce_keys(&input, 20, 500).await;
    until(async || far.stats().processed > 10).await;

    relay.set_open(false);
    await_sharing(&[&near], 2).await;
    slow.store(false, Ordering::Relaxed);
    within(near.drain()).await.unwrap();
    relay.set_open(true);
    await_sharing(&[&near, &far], 2).await;
    bed.produce_keys(&input, 20, 5).await;
    assert!(finish(far).await.rollbacks > 0);
    finish(near).await;
    bed.assert_counted(&output, 20, 505).await;
}

fn slow_count(
    input: &str,
    output: &str,
    slow: std::sync::Arc<std::sync::atomic::AtomicBool>,
) -> millbeck::Topology {
    use millbeck::serdes::{I64, Utf8};
    let mut builder = millbeck::Topology::builder();
    let (store, source) = (builder.store(counts_store()), builder.source(input, Utf8, Utf8));
    let slowed = builder.processor("slow", source).build(run(slow, |slow, ctx, record| {
        if slow.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(20));
        }
        ctx.forward(record)
    }));
    let counted = count(&mut builder, slowed, &store);
    builder.sink(output, counted, Utf8, I64);
    builder.build().unwrap()
}
