//! One test's cluster, names and state directory.

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use millbeck::serdes::{Bytes, Nullable};
use millbeck::{
    Application, Config, ConfigBuilder, Error, Guarantee, MemoryCluster, Record, Timestamp, Topic,
    Topology,
};
use tempfile::TempDir;

use crate::kafka::{Kafka, Raw};
use crate::topologies::at;

pub const PATIENCE: Duration = Duration::from_secs(90);
pub const GUARANTEES: [Guarantee; 2] = [Guarantee::AtLeastOnce, Guarantee::ExactlyOnce];

/// The `client.path` that `scripts/test` asks for, or else the default.
pub fn client_path() -> String {
    std::env::var("MILLBECK_TEST_PATH").unwrap_or("batch".into())
}

pub async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("it took too long")
}

pub async fn eventually<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    within(async {
        // Many probes make a Kafka client, so a long wait must not take the cores that it waits for.
        let began = tokio::time::Instant::now();
        loop {
            match probe().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(10) + began.elapsed() / 100).await,
            }
        }
    })
    .await
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    eventually(async || condition().await.then_some(())).await;
}

/// Waits until `position` is at least `goal`, for as long as it keeps rising: how long a big job takes
/// depends on the machine.
pub async fn rises_to(goal: i64, mut position: impl AsyncFnMut() -> i64) -> i64 {
    let mut reached = i64::MIN;
    while reached < goal {
        let before = reached;
        reached = eventually(async || Some(position().await).filter(|&now| now > before)).await;
    }
    reached
}

pub fn raw(key: &str, value: impl AsRef<[u8]>, millis: i64) -> Raw {
    Record::new(Some(key.into()), Some(value.as_ref().into()), at(millis))
}

pub fn utf8(bytes: &Option<Vec<u8>>) -> String {
    String::from_utf8(bytes.clone().unwrap()).unwrap()
}

pub fn long(bytes: &Option<Vec<u8>>) -> i64 {
    i64::from_be_bytes(bytes.as_deref().unwrap().try_into().unwrap())
}

/// Processes all input there is, closes, and tells what the application did.
pub async fn finish(application: Application) -> millbeck::Stats {
    within(application.drain()).await.unwrap();
    let stats = application.stats();
    application.close().await.unwrap();
    stats
}

/// Waits until the instances are running all `tasks`, in even shares.
pub async fn await_sharing(instances: &[&Application], tasks: usize) {
    until(async || {
        let even = |it: &&Application| {
            it.state() == millbeck::State::Running && it.tasks().len() == tasks / instances.len()
        };
        instances.iter().all(even)
    })
    .await;
}

pub enum Cluster {
    Memory(MemoryCluster),
    Kafka(Kafka),
}

pub struct Bed {
    pub cluster: Cluster,
    /// The application's id, and the prefix of the test's topics.
    pub id: String,
    pub state: TempDir,
}

fn raw_topic(name: &str) -> Topic<Option<Vec<u8>>, Option<Vec<u8>>> {
    Topic::new(name, Nullable(Bytes), Nullable(Bytes))
}

impl Bed {
    pub fn on(cluster: Cluster) -> Self {
        static BEDS: AtomicU32 = AtomicU32::new(0);
        let filter = tracing_subscriber::EnvFilter::try_from_default_env()
            .unwrap_or_else(|_| "info,rdkafka=off".into());
        let _ = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_ansi(false)
            .with_test_writer()
            .try_init();
        let id = format!("t{}-{}", Timestamp::now(), BEDS.fetch_add(1, Ordering::Relaxed));
        Self { cluster, id, state: TempDir::new().unwrap() }
    }

    pub fn memory() -> Self {
        Self::on(Cluster::Memory(MemoryCluster::new()))
    }

    pub fn kafka() -> Self {
        Self::on(Cluster::Kafka(Kafka::shared()))
    }

    /// The same cluster, for another application.
    pub fn sibling(&self) -> Self {
        Self::on(match &self.cluster {
            Cluster::Memory(cluster) => Cluster::Memory(cluster.clone()),
            Cluster::Kafka(kafka) => Cluster::Kafka(kafka.clone()),
        })
    }

    pub fn broker(&self) -> &Kafka {
        let Cluster::Kafka(kafka) = &self.cluster else { panic!("this test needs a real broker") };
        kafka
    }

    pub fn name(&self, short: &str) -> String {
        format!("{}-{short}", self.id)
    }

    pub async fn topic(&self, short: &str, partitions: u32) -> String {
        let name = self.name(short);
        match &self.cluster {
            Cluster::Memory(cluster) => cluster.create_topic(&name, partitions).unwrap(),
            Cluster::Kafka(kafka) => kafka.create_topic(&name, partitions as i32, &[]).await,
        }
        name
    }

    pub async fn in_and_out(&self, partitions: u32) -> (String, String) {
        tokio::join!(self.topic("in", partitions), self.topic("out", partitions))
    }

    pub async fn has_topic(&self, short: &str) -> bool {
        let name = self.name(short);
        match &self.cluster {
            Cluster::Memory(cluster) => cluster.records(&raw_topic(&name)).is_ok(),
            Cluster::Kafka(kafka) => kafka.topics(&name).await.contains(&name),
        }
    }

    pub fn config(&self) -> ConfigBuilder {
        let config = Config::builder(&self.id).state_dir(self.state.path());
        match &self.cluster {
            Cluster::Memory(cluster) => config.memory_cluster(cluster),
            Cluster::Kafka(kafka) if client_path() == "batch" => {
                config.bootstrap_servers(&kafka.address)
            }
            Cluster::Kafka(kafka) => {
                config.bootstrap_servers(&kafka.address).set("client.path", client_path())
            }
        }
    }

    pub async fn try_start(
        &self,
        topology: &Topology,
        adjust: impl FnOnce(ConfigBuilder) -> ConfigBuilder,
    ) -> Result<Application, Error> {
        Application::start(topology.clone(), adjust(self.config()).build()?).await
    }

    pub async fn start_with(
        &self,
        topology: &Topology,
        adjust: impl FnOnce(ConfigBuilder) -> ConfigBuilder,
    ) -> Application {
        self.try_start(topology, adjust).await.unwrap()
    }

    pub async fn start(&self, topology: &Topology) -> Application {
        self.start_with(topology, |config| config).await
    }

    /// One of several instances, with a state directory of its own.
    pub async fn start_in(
        &self,
        directory: &str,
        topology: &Topology,
        adjust: impl FnOnce(ConfigBuilder) -> ConfigBuilder,
    ) -> Application {
        self.start_with(topology, |config| {
            adjust(config.state_dir(self.state.path().join(directory)))
        })
        .await
    }

    pub fn lose_state(&mut self) {
        self.state = TempDir::new().unwrap();
    }

    pub async fn produce(&self, topic: &str, records: impl IntoIterator<Item = Raw>) {
        match &self.cluster {
            Cluster::Memory(cluster) => records
                .into_iter()
                .for_each(|record| cluster.produce(&raw_topic(topic), record).unwrap()),
            Cluster::Kafka(kafka) => kafka.produce(topic, records.into_iter().collect()).await,
        }
    }

    /// `each` records for each of the keys `k0`, `k1`, ...
    pub async fn produce_keys(&self, topic: &str, keys: usize, each: usize) {
        self.produce(
            topic,
            (0..keys * each).map(|index| raw(&format!("k{}", index % keys), "", 1000)),
        )
        .await;
    }

    pub async fn records(&self, topic: &str) -> Vec<Raw> {
        match &self.cluster {
            Cluster::Memory(cluster) => cluster.records(&raw_topic(topic)).unwrap(),
            Cluster::Kafka(kafka) => kafka.partitions(topic).await.concat(),
        }
    }

    pub async fn values(&self, topic: &str) -> Vec<String> {
        self.records(topic).await.iter().map(|record| utf8(&record.value)).collect()
    }

    /// Each key's counts, in order.
    pub async fn counts(&self, topic: &str) -> BTreeMap<String, Vec<i64>> {
        let mut counts = BTreeMap::<_, Vec<_>>::new();
        self.records(topic).await.iter().for_each(|record| {
            counts.entry(utf8(&record.key)).or_default().push(long(&record.value))
        });
        counts
    }

    /// Every key has counted from 1 to `each`, with no number lost or issued twice.
    pub async fn assert_counted(&self, topic: &str, keys: usize, each: i64) {
        let expected = (0..keys).map(|key| (format!("k{key}"), Vec::from_iter(1..=each)));
        assert_eq!(self.counts(topic).await, expected.collect());
    }
}
