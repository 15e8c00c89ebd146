//! `TopologyBuilder`, which collects the sources, processors, sinks and stores of a topology. It notes each
//! *mistake* as it goes, and `build` reports them all together.

use millbeck_core::serdes::Nullable;
use millbeck_core::{Codec, Error, ErrorKind, Record, Serde, Timestamp, Topic, check_name};

use super::compile::{Draft, compile};
use super::node::{Node, Outlet};
use super::renames::Renames;
use super::sink::{Repartition, Sink};
use super::source::{MaxAhead, Source, TimestampExtractor, Wanted};
use super::{ProcessorBuilder, Topology};
use crate::access::StoreKind;
use crate::flow::graph::{MAIN_PORT, Role, SourcePlan};
use crate::plan::{Backing, Conduct, Destination, Id, OffsetReset, StorePlan, Subscription};
use crate::store::{Checked, Feeder, ReadOnly, Store, StoreBuilder};

/// Puts a [`Topology`] together. Types rule out mismatched edges and cycles, and
/// [`build`](Self::build) reports every other mistake.
///
/// ```
/// use millbeck::serdes::Utf8;
/// use millbeck::{ErrorKind, Topology};
///
/// let mut builder = Topology::builder();
/// let web = builder.source("web-orders", Utf8, Utf8);
/// let shop = builder.source("shop-orders", Utf8, Utf8);
/// builder.sink("orders", web.merge(shop), Utf8, Utf8);
/// assert!(builder.build().is_ok());
///
/// // A source with no child is a mistake.
/// let mut builder = Topology::builder();
/// let _unused = builder.source("web-orders", Utf8, Utf8);
/// assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::Topology);
/// ```
pub struct TopologyBuilder {
    nodes: Vec<Draft>,
    stores: Vec<StorePlan>,
    renames: Renames,
    pub(super) mistakes: Vec<String>,
}

millbeck_core::debug_by_name!(TopologyBuilder);

impl TopologyBuilder {
    pub(crate) fn new() -> Self {
        Self {
            nodes: Vec::new(),
            stores: Vec::new(),
            renames: Renames::default(),
            mistakes: Vec::new(),
        }
    }

    /// Gives another name to a store or a repartition topic that is added later. Users reach this through
    /// the DSL.
    #[doc(hidden)]
    pub fn rename(&mut self, from: &str, to: &str) {
        self.mistakes.extend(self.renames.add(from, to).err());
    }

    /// Registers a store. Processors that [attach](ProcessorBuilder::attach) it share its contents.
    pub fn store<S: StoreKind>(&mut self, store: StoreBuilder<S>) -> Store<S> {
        let store = store.finish(|name| self.renames.apply(name));
        self.check_name("store name", store.name());
        self.stores.push(store.plan().clone());
        store
    }

    /// Registers a store that holds all partitions of `topic` on every instance. It is loaded before any
    /// task starts. It then follows the topic at its own pace, with no ordering relative to the tasks'
    /// input.
    ///
    /// The store must be a key-value store. The topic's committed records are copied into it, and a record
    /// that does not decode goes to the error policy. Any processor may attach the store, whatever its
    /// task.
    pub fn global_store<S: StoreKind>(
        &mut self,
        topic: &str,
        store: StoreBuilder<S>,
    ) -> Store<ReadOnly<S>> {
        self.check_name("topic name", topic);
        self.store(store.read_only(Backing::Global(topic.into())))
    }

    /// Registers a store that each task fills from its own partition of `topic`, in timestamp order with
    /// its other input. The store has no changelog: it is restored from that topic, which should be
    /// compacted.
    ///
    /// The store must be a key-value or versioned store. The topic's records are copied into it, and a
    /// record that does not decode goes to the error policy. The topic must have as many partitions as the
    /// input of the processors that attach the store.
    pub fn read_only_store<S: StoreKind>(
        &mut self,
        topic: &str,
        store: StoreBuilder<S>,
    ) -> Store<ReadOnly<S>> {
        let store = self.store(store.read_only(Backing::Source(topic.into())));
        // A restore copies every record whatever its timestamp. So this source must not drop any for its
        // timestamp either, or the store would differ after a restore.
        let timestamps =
            TimestampExtractor::new(|record, _| Ok(Some(record.timestamp.max(Timestamp::EPOCH))));
        let source =
            Source::topic(topic).offset_reset(OffsetReset::Earliest).timestamps(timestamps);
        let source = Source { max_ahead: MaxAhead::Unlimited, ..source };
        let [key, value] =
            [Checked::Key, Checked::Value].map(|it| Nullable(it(store.plan().clone())));
        let records = self.source(source, key, value);
        let feeder = Role::Processor(Some(Box::new(|_| Box::new(Feeder))));
        self.add(None, format!("{}-feeder", store.name()), feeder, records.outlets);
        let (node, plan) = (self.nodes.last_mut().expect("just added"), store.plan());
        node.stores.push((plan.id, plan.name.clone()));
        node.conduct = Conduct::BuiltIn;
        store
    }

    /// Adds a node that reads topics.
    #[must_use = "records go nowhere until the node is given to a processor or a sink"]
    pub fn source<K: Send + 'static, V: Send + 'static>(
        &mut self,
        source: impl Into<Source<K, V>>,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
    ) -> Node<Record<K, V>> {
        let Source { wanted, name, offset_reset, timestamps, max_ahead } = source.into();
        let (label, subscription) = match wanted {
            Wanted::Topics(topics) => {
                topics.iter().for_each(|topic| self.check_name("topic name", topic));
                if topics.is_empty() {
                    self.mistakes.push("a source has an empty list of topics".into());
                }
                (topics.join("+"), Subscription::Topics(topics))
            }
            Wanted::Pattern(text) => ("pattern".into(), self.pattern(text)),
        };
        let plan = SourcePlan::new(
            subscription,
            offset_reset,
            Codec::new(key, value),
            timestamps,
            max_ahead,
        );
        Node::new(
            self.add(name, format!("{label}-source"), Role::Source(plan), Vec::new()),
            MAIN_PORT,
        )
    }

    /// As [`source`](Self::source), for a [`Topic`], which has its serdes.
    #[must_use = "records go nowhere until the node is given to a processor or a sink"]
    pub fn source_from<K: Send + 'static, V: Send + 'static>(
        &mut self,
        topic: &Topic<K, V>,
    ) -> Node<Record<K, V>> {
        self.source(topic.name(), topic.key_serde(), topic.value_serde())
    }

    /// Compiles a source's pattern. An invalid one is noted as a mistake, and subscribes to nothing.
    fn pattern(&mut self, text: String) -> Subscription {
        match Subscription::whole_names(&text) {
            Ok(regex) => Subscription::Pattern { text, regex },
            Err(error) => {
                self.mistakes.push(format!("the source pattern {text:?} is not valid: {error}"));
                Subscription::Topics(Vec::new())
            }
        }
    }

    /// Starts a processor node that receives the records of `parent`.
    pub fn processor<In>(
        &mut self,
        name: impl Into<String>,
        parent: Node<In>,
    ) -> ProcessorBuilder<'_, In> {
        self.add(Some(name.into()), String::new(), Role::Processor(None), parent.outlets);
        ProcessorBuilder::new(self.nodes.last_mut().expect("just added"))
    }

    /// Adds a node that writes the records of `parent` to Kafka.
    pub fn sink<K: Send + 'static, V: Send + 'static>(
        &mut self,
        sink: impl Into<Sink<K, V>>,
        parent: Node<Record<K, V>>,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
    ) {
        let mut sink = sink.into();
        let mut label = "dynamic-sink".to_owned();
        if let Destination::Topic(topic) = &sink.destination {
            self.check_name("topic name", topic);
            label = format!("{topic}-sink");
        }
        self.add(sink.name.take(), label, sink.into_role(Codec::new(key, value)), parent.outlets);
    }

    /// As [`sink`](Self::sink), for a [`Topic`], which has its serdes.
    pub fn sink_to<K: Send + 'static, V: Send + 'static>(
        &mut self,
        topic: &Topic<K, V>,
        parent: Node<Record<K, V>>,
    ) {
        self.sink(topic.name(), parent, topic.key_serde(), topic.value_serde());
    }

    /// Sends the records of `parent` through an internal topic, so that all records of a key reach the same
    /// task. The nodes after the topic form another sub-topology.
    #[must_use = "records go nowhere until the node is given to a processor or a sink"]
    pub fn repartition<K: Send + 'static, V: Send + 'static>(
        &mut self,
        repartition: impl Into<Repartition<K, V>>,
        parent: Node<Record<K, V>>,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
    ) -> Node<Record<K, V>> {
        let Repartition { name, partitions, sink } = repartition.into().renamed(&mut self.renames);
        self.check_name("repartition name", &name);
        if partitions == Some(0) {
            self.mistakes.push(format!("the repartition {name:?} needs at least one partition"));
        }
        let (codec, is_placed_by_key) =
            (Codec::for_repartition(key, value), !sink.has_partitioner());
        self.add(None, format!("{name}-sink"), sink.into_role(codec.clone()), parent.outlets);
        let label = format!("{name}-source");
        let subscription = Subscription::Repartition { name, partitions };
        let plan = SourcePlan::new(
            subscription,
            Some(OffsetReset::Earliest),
            codec,
            TimestampExtractor::record_time(),
            MaxAhead::Unlimited,
        );
        let plan = SourcePlan { is_placed_by_key, ..plan };
        Node::new(self.add(None, label, Role::Source(plan), Vec::new()), MAIN_PORT)
    }

    /// Sends more records into a [`repartition`](Self::repartition) of the same name, which may be upstream.
    #[doc(hidden)]
    pub fn feed_repartition<K: Send + 'static, V: Send + 'static>(
        &mut self,
        repartition: impl Into<Repartition<K, V>>,
        parent: Node<Record<K, V>>,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
    ) {
        let Repartition { name, sink, .. } = repartition.into().renamed(&mut self.renames);
        let reads = |node: &Draft| {
            let Role::Source(source) = &node.role else { return false };
            matches!(&source.subscription, Subscription::Repartition { name: it, .. } if *it == name)
        };
        if !self.nodes.iter().any(reads) {
            self.mistakes.push(format!("there is no repartition {name:?} to feed: add that first"));
        }
        self.add(
            None,
            format!("{name}-sink"),
            sink.into_role(Codec::for_repartition(key, value)),
            parent.outlets,
        );
        self.nodes.last_mut().expect("just added").conduct = Conduct::FeedsBack;
    }

    /// Checks the wiring, and splits the graph into sub-topologies.
    ///
    /// # Errors
    /// [`ErrorKind::Topology`], with a message that lists every mistake. Examples are a name that is
    /// invalid or used twice, a topic that is read twice, a source or a branch with no child, and a store
    /// that no processor attaches.
    pub fn build(mut self) -> Result<Topology, Error> {
        self.mistakes.extend(self.renames.unused());
        compile(self.nodes, self.stores, self.mistakes).map_err(|mistakes| {
            Error::new(
                ErrorKind::Topology,
                format!("the topology is wired wrongly: {}", mistakes.join("; ")),
            )
        })
    }

    fn check_name(&mut self, what: &str, name: &str) {
        self.mistakes.extend(check_name(what, name).err());
    }

    /// Adds a node. `name` is the user's choice, and `label` is the default if there is none.
    pub(super) fn add(
        &mut self,
        name: Option<String>,
        label: String,
        role: Role,
        parents: Vec<Outlet>,
    ) -> Id {
        let (id, named) = (Id::fresh(), name.is_some());
        let is_processor = matches!(role, Role::Processor(_));
        self.nodes.push(Draft {
            id,
            name: name.unwrap_or(label),
            named,
            role,
            parents,
            ports: 1,
            stores: Vec::new(),
            calls: None,
            changed_key: None,
            reads_tables: false,
            conduct: if is_processor { Conduct::Unknown } else { Conduct::BuiltIn },
        });
        id
    }
}
