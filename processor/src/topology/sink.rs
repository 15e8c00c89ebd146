//! `Sink` and `Repartition`, which say where records are written, and the node that encodes and writes them.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use millbeck_core::{
    Codec, Error, ErrorKind, Record, Timestamp, catch_panic, check_name, partitioner,
};

use super::renames::Renames;
use crate::flow::graph::Role;
use crate::flow::{Flow, Halted, Parcel, Step};
use crate::output::{Route, check_size};
use crate::plan::{Destination, repartition_topic};
use crate::settings::TaskSettings;

type Partitioner<K, V> = Arc<dyn Fn(&Record<K, V>, u32) -> u32 + Send + Sync>;
type TopicChooser<K, V> = Arc<dyn Fn(&Record<K, V>) -> String + Send + Sync>;

/// Where a sink writes. A topic's name converts to one.
///
/// A record goes to the partition that Java's producer would choose for its key, unless the setting
/// `partitioners` names another.
///
/// ```
/// use millbeck::serdes::Utf8;
/// use millbeck::{Record, Sink, TestDriver, Timestamp, Topic, Topology};
///
/// let mut builder = Topology::builder();
/// let orders = builder.source("orders", Utf8, Utf8);
/// let by_region = Sink::dynamic(|order: &Record<String, String>| format!("orders-{}", order.key));
/// builder.sink(by_region, orders, Utf8, Utf8);
///
/// let mut driver = TestDriver::new(&builder.build()?)?;
/// let order = Record::new("eu".into(), "tea".into(), Timestamp::from_millis(1_000));
/// driver.pipe(&Topic::new("orders", Utf8, Utf8), order.clone())?;
/// assert_eq!(driver.read(&Topic::new("orders-eu", Utf8, Utf8))?, [order]);
/// # millbeck::Result::<()>::Ok(())
/// ```
#[must_use]
pub struct Sink<K, V> {
    pub(crate) destination: Destination,
    pub(crate) name: Option<String>,
    chooser: Option<TopicChooser<K, V>>,
    partitioner: Option<Partitioner<K, V>>,
}

millbeck_core::debug_by_name!(Sink<K, V>);

impl<K, V> Sink<K, V> {
    fn new(destination: Destination) -> Self {
        Self { destination, name: None, chooser: None, partitioner: None }
    }

    /// One topic, which must exist when the application starts.
    pub fn topic(topic: impl Into<String>) -> Self {
        Self::new(Destination::Topic(topic.into()))
    }

    /// The topic that `choose` names for each record. If that topic does not exist, the application stops.
    pub fn dynamic(choose: impl Fn(&Record<K, V>) -> String + Send + Sync + 'static) -> Self {
        Self { chooser: Some(Arc::new(choose)), ..Self::new(Destination::Dynamic) }
    }

    /// The node's name in logs, errors and the description.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Lets `partition` choose each record's partition, given the topic's partition count. An answer out of
    /// range, or a panic, stops the application.
    pub fn partitioner(
        self,
        partition: impl Fn(&Record<K, V>, u32) -> u32 + Send + Sync + 'static,
    ) -> Self {
        Self { partitioner: Some(Arc::new(partition)), ..self }
    }
}

impl<K: Send + 'static, V: Send + 'static> Sink<K, V> {
    pub(crate) fn has_partitioner(&self) -> bool {
        self.partitioner.is_some()
    }

    /// Turns the settings into a node of the graph, with the factory that makes each task's `SinkStep`.
    pub(crate) fn into_role(self, codec: Codec<K, V>) -> Role {
        let Self { destination, chooser, partitioner, .. } = self;
        let planned = destination.clone();
        let new_step = move |settings: &TaskSettings| -> Box<dyn Step> {
            let (topic, internal) = match &destination {
                Destination::Topic(topic) => (topic.clone(), false),
                Destination::Repartition(name) => {
                    (repartition_topic(&settings.application_id, name), true)
                }
                Destination::Dynamic => (String::new(), false),
            };
            let (codec, chooser, partitioner) =
                (codec.clone(), chooser.clone(), partitioner.clone());
            let by_key = settings.partitioners.for_writing(&topic);
            Box::new(SinkStep { codec, topic, internal, chooser, partitioner, by_key })
        };
        Role::Sink(planned, Box::new(new_step))
    }
}

impl<K, V> From<&str> for Sink<K, V> {
    fn from(topic: &str) -> Self {
        Self::topic(topic)
    }
}

impl<K, V> From<String> for Sink<K, V> {
    fn from(topic: String) -> Self {
        Self::topic(topic)
    }
}

/// An internal topic through which records reach the task that owns their key. A name converts to one.
///
/// ```
/// use millbeck::serdes::Utf8;
/// use millbeck::{Repartition, Topology};
///
/// let mut builder = Topology::builder();
/// let orders = builder.source("orders", Utf8, Utf8);
/// let spread = builder.repartition(Repartition::named("spread").partitions(12), orders, Utf8, Utf8);
/// builder.sink("invoices", spread, Utf8, Utf8);
///
/// // The repartition topic cuts the graph in two.
/// let description = builder.build()?.describe();
/// assert!(description.contains("(topic: spread-repartition)"));
/// assert_eq!(description.matches("Sub-topology").count(), 2);
/// # millbeck::Result::<()>::Ok(())
/// ```
#[must_use]
pub struct Repartition<K, V> {
    pub(crate) name: String,
    pub(crate) partitions: Option<u32>,
    pub(crate) sink: Sink<K, V>,
}

millbeck_core::debug_by_name!(Repartition<K, V>);

impl<K, V> Repartition<K, V> {
    /// The topic `<application.id>-<name>-repartition`. As in Java, the suffix is not added to a name that
    /// already ends in `-repartition`.
    pub fn named(name: impl Into<String>) -> Self {
        match name.into() {
            name if name.is_empty() || name.ends_with("-repartition") => Self::with_topic(name),
            name => Self::with_topic(name + "-repartition"),
        }
    }

    /// The topic `<application.id>-<name>`.
    pub fn with_topic(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { sink: Sink::new(Destination::Repartition(name.clone())), name, partitions: None }
    }

    /// Sets the topic's partition count. The default is the count of the other topics that feed the same
    /// store, or else the highest count upstream.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions: Some(partitions), ..self }
    }

    /// As [`Sink::partitioner`].
    pub fn partitioner(
        self,
        partition: impl Fn(&Record<K, V>, u32) -> u32 + Send + Sync + 'static,
    ) -> Self {
        Self { sink: self.sink.partitioner(partition), ..self }
    }

    pub(super) fn renamed(mut self, renames: &mut Renames) -> Self {
        self.name = renames.apply(&self.name);
        self.sink.destination = Destination::Repartition(self.name.clone());
        self
    }
}

impl<K, V> From<&str> for Repartition<K, V> {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl<K, V> From<String> for Repartition<K, V> {
    fn from(name: String) -> Self {
        Self::named(name)
    }
}

/// A sink as it runs in one task.
struct SinkStep<K, V> {
    codec: Codec<K, V>,
    /// The topic's full name. With a `chooser`, this is the topic of the latest record.
    topic: String,
    /// Whether the topic is a repartition topic.
    internal: bool,
    chooser: Option<TopicChooser<K, V>>,
    partitioner: Option<Partitioner<K, V>>,
    /// The partitioner that `topic` is configured with. It is used if the sink has no `partitioner` of its
    /// own.
    by_key: partitioner::Partitioner,
}

impl<K: Send + 'static, V: Send + 'static> SinkStep<K, V> {
    /// Encodes a record, checks it, and adds it to the task's output.
    #[inline]
    fn write(&mut self, flow: &mut Flow<'_>, mut parcel: Parcel<'_>) -> Result<()> {
        let record: &Record<K, V> = parcel.peek();
        flow.note_arrival(record.timestamp);
        ensure!(
            record.timestamp >= Timestamp::EPOCH,
            "its timestamp, {}, is negative",
            record.timestamp
        );
        if let Some(choose) = &self.chooser {
            self.topic = choose(record);
            check_name("topic name", &self.topic).map_err(|mistake| anyhow!(mistake))?;
            self.by_key = flow.env.settings.partitioners.for_writing(&self.topic);
        }
        let failure = self.partitioner.as_ref().map(|partitioner| {
            let message = format!("the partitioner for the topic {:?} failed", self.topic);
            (partitioner.clone(), flow.locate(Error::new(ErrorKind::Produce, message)))
        });
        let (env, timestamp) = (&mut *flow.env, record.timestamp);
        #[cfg_attr(
            not(feature = "opentelemetry"),
            expect(unused_mut, reason = "only tracing adds headers")
        )]
        let mut raw = self.codec.encode(&self.topic, record, env.tools.buffers.get_mut())?;
        #[cfg(feature = "opentelemetry")]
        if let Some(span) = &env.provenance.span {
            crate::flow::trace::pass_on(span, &mut raw.headers);
        }
        check_size(raw.wire_size(), &self.topic, env.settings.max_record_bytes)?;
        let route = match failure {
            Some((partitioner, failure)) => custom_route(partitioner, parcel.open(), failure),
            None if self.internal => Route::Hash(raw.key.map(|key| self.by_key.hash(key))),
            None => {
                Route::Hash(raw.key.map(|key| self.by_key.hash(self.codec.key.partition_key(key))))
            }
        };
        env.output.push(&self.topic, raw, route);
        flow.note_output(timestamp);
        Ok(())
    }
}

/// A route that runs the user's partitioner later. The task does not know the partition count, so the
/// record and the partitioner travel with the output to the code that sends it.
fn custom_route<K: Send + 'static, V: Send + 'static>(
    partitioner: Partitioner<K, V>,
    record: Record<K, V>,
    failure: Error,
) -> Route {
    Route::Custom(Box::new(move |partitions| {
        let chosen = catch_panic(move || {
            let partition = partitioner(&record, partitions);
            ensure!(
                partition < partitions,
                "it chose partition {partition}, and there are {partitions}"
            );
            Ok(partition)
        });
        chosen.map_err(|cause| failure.caused_by(cause))
    }))
}

impl<K: Send + 'static, V: Send + 'static> Step for SinkStep<K, V> {
    fn accept(&mut self, flow: &mut Flow<'_>, parcel: Parcel<'_>) -> Result<(), Halted> {
        let outcome = catch_panic(|| self.write(flow, parcel));
        flow.settle(outcome, ErrorKind::Produce, "cannot write a record")
    }
}
