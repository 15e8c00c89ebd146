//! Kafka Streams for Rust: stateful stream processing on Apache Kafka, inside your own tokio service.
//!
//! Implement [`Processor`], declare stores with [`StoreBuilder`], and wire them into a [`Topology`].
//! Or write the same in the [`dsl`].
//! Test it with a [`TestDriver`] or on a [`MemoryCluster`], and run it as an [`Application`].
//! The [`manual`] explains each part.
//!
//! ```
//! use millbeck::serdes::{I64, Utf8};
//! use millbeck::{Context, Processor, Record, Result, TestDriver, Timestamp, Topic, Topology};
//!
//! struct Length;
//!
//! impl Processor for Length {
//!     type In = Record<String, String>;
//!     type Out = Record<String, i64>;
//!
//!     fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
//!         ctx.forward(record.map_value(|text| text.len() as i64))
//!     }
//! }
//!
//! let mut builder = Topology::builder();
//! let texts = builder.source("texts", Utf8, Utf8);
//! let lengths = builder.processor("length", texts).build(|| Length);
//! builder.sink("lengths", lengths, Utf8, I64);
//!
//! let mut driver = TestDriver::new(&builder.build()?)?;
//! let text = Record::new("greeting".into(), "hello".into(), Timestamp::now());
//! driver.pipe(&Topic::new("texts", Utf8, Utf8), text)?;
//! assert_eq!(driver.read(&Topic::new("lengths", Utf8, I64))?[0].value, 5);
//! # Result::<()>::Ok(())
//! ```
//!
//! # Mistakes that do not compile
//!
//! A sink whose serdes are not those of its parent's records:
//!
//! ```compile_fail,E0271
//! # use millbeck::{Topology, serdes::{I64, Utf8}};
//! let mut builder = Topology::builder();
//! let texts = builder.source("texts", Utf8, Utf8);
//! builder.sink("numbers", texts, Utf8, I64);
//! ```
//!
//! A processor that takes other records than its parent gives:
//!
//! ```compile_fail,E0271
//! # use millbeck::{Context, Processor, Record, Result, Topology, serdes::Utf8};
//! struct Numbers;
//! impl Processor for Numbers {
//!     type In = Record<String, i64>;
//!     // ...
//! #   type Out = ();
//! #   fn process(&mut self, _: &mut Context<'_, Self>, _: Self::In) -> Result<()> { Ok(()) }
//! }
//! let mut builder = Topology::builder();
//! let texts = builder.source("texts", Utf8, Utf8);
//! builder.processor("numbers", texts).build(|| Numbers);
//! ```
//!
//! A store kept open across `forward`, during which a child may write to it:
//!
//! ```compile_fail,E0499
//! # use millbeck::{Context, KeyValue, Processor, Record, Result};
//! # struct Keep(KeyValue<String, i64>);
//! # impl Processor for Keep {
//! #   type In = Record<String, i64>;
//! #   type Out = Record<String, i64>;
//! fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
//!     let mut store = ctx.store(self.0);
//!     ctx.forward(record.clone())?;
//!     store.put(&record.key, &record.value)
//! }
//! # }
//! ```
//!
//! A write to a global or read-only store:
//!
//! ```compile_fail,E0596
//! # use millbeck::{Context, KeyValue, Processor, ReadOnly, Result};
//! fn set(ctx: &mut Context<'_, impl Processor>, rates: ReadOnly<KeyValue<i64, i64>>) -> Result<()> {
//!     ctx.store(rates).put(&1, &2)
//! }
//! ```

/// The result of your own code, such as a processor, a serde, a closure of the DSL or `main`. Its error is an
/// `anyhow::Error`, so `?` works on any error.
///
/// Millbeck's own functions fail with a [`StreamsError`] instead, which `?` converts too. To return such a
/// function's result from one of yours, write `Ok(application.close().await?)`.
pub type Result<T, E = anyhow::Error> = std::result::Result<T, E>;

pub use millbeck_core::partitioner::{Partitioner, partition_for_key};
pub use millbeck_core::{
    AnyRecord, AsKey, DropReason, Drops, Error, ErrorKind, Headers, Optimization, Record, Serde,
    StreamsError, TaskId, Timestamp, Topic,
};
pub use millbeck_processor::store::{
    Attach, Change, Cursor, Entries, KeyValue, KeyValueStore, Placement, ReadOnly, ReadOnlyStore,
    RowKind, SessionStore, Sessions, Store, StoreBuilder, StoreKind, Timer, Timers, Timestamped,
    Ttl, Version, VersionedStore, Versions, WindowStore, Windowed, Windows,
};
pub use millbeck_processor::topology::{
    Branch, IntoTopology, Node, OffsetReset, ProcessorBuilder, Repartition, Sink, Source,
    StateLoss, TimestampExtractor, Topology, TopologyBuilder,
};
pub use millbeck_processor::{
    Async, AsyncContext, AsyncProcessor, CallKind, CallOutcome, Calls, Clock, Context, ErrorPolicy,
    Every, FnProcessor, Keyed, Memo, Origin, Processor, ProcessorCall, Punctuator, Reaction,
    TestDriver, TestDriverBuilder,
};
#[cfg(feature = "axum")]
pub use millbeck_runtime::Routes;
pub use millbeck_runtime::{
    Adoption, Answer, Application, Config, ConfigBuilder, Fault, Guarantee, Handle,
    InstanceMetadata, MemoryCluster, Metadata, OAuthToken, Position, Query, Queryable,
    RestoreProgress, Shadow, State, Stats,
};

/// Streams and tables, which compile to a [`Topology`]. Start at [`StreamsBuilder`](dsl::StreamsBuilder).
pub mod dsl {
    #[cfg(feature = "calendar")]
    pub use millbeck_dsl::CalendarWindows;
    pub use millbeck_dsl::{
        AlignedWindows, Buffer, Cogrouped, CustomWindows, Data, FixedKey, FixedWindows,
        GlobalTable, Grouped, GroupedTable, HasKeySerde, HasSerde, HasValueSerde, JoinWindows,
        Joined, Known, Materialized, PanedWindows, Score, SessionWindows, SlidingWindows, Split,
        Stream, StreamsBuilder, Table, TimeWindows, Unknown, WindowKind, WindowRule,
        WindowedCogrouped, WindowedStream, WithValueSerde,
    };
}

/// Committed results into another system, exactly once. Start at [`Database`](database::Database).
pub mod database {
    pub use millbeck_processor::database::{Database, Refused, SinkBatch, SinkPartition};
    pub use millbeck_processor::topology::DatabaseSink;
}

/// Tables of PostgreSQL as [databases](database) for a sink. Start at [`Postgres`](postgres::Postgres).
#[cfg(feature = "postgres")]
pub mod postgres {
    pub use millbeck_postgres::{Postgres, PostgresConnection, PostgresTable};
}

/// Storage of your own under a store of any kind: see [`StoreBuilder::backend`].
pub mod backend {
    pub use millbeck_processor::store::{Backend, KeyRange, StorePart, Update};
}

/// Copies of an application's offsets and state, to go back to, to clone it from, or to give it more partitions.
/// [The manual](crate::manual::savepoints) has the recipes.
pub mod savepoint {
    #[cfg(feature = "object-store")]
    pub use millbeck_runtime::savepoint::object_store;
    pub use millbeck_runtime::savepoint::{
        Contents, Listed, Location, OffsetMove, Progress, Restore, RestorePlan, RestoredTopic,
        SavedInput, SavedTopic, Savepoint, Seed, UnsavedStore,
    };
}

/// Values to bytes and back. Those with a twin in Java's `Serdes` write the same bytes.
pub mod serdes {
    pub use millbeck_core::serdes::{
        Bool, Bytes, Envelope, EpochMillis, F32, F64, I16, I32, I64, Ignore, Json, Migrations,
        Nullable, Pending, Unit, Utf8, Uuid,
    };
    pub use millbeck_dsl::{List, SessionWindowed, TimeWindowed};
}

/// Serdes in the wire format of Confluent's schema registry. Start at [`Registry`](registry::Registry).
#[cfg(feature = "schema-registry")]
pub mod registry {
    #[cfg(feature = "avro")]
    pub use millbeck_registry::Avro;
    #[cfg(feature = "protobuf")]
    pub use millbeck_registry::Protobuf;
    pub use millbeck_registry::{
        JsonSchema, Registry, RegistryBuilder, RegistrySettings, Subject, SubjectStrategy,
    };
}

/// The manual. Start at the [tutorial](manual::tutorial) or the [guide](manual::guide).
#[cfg(any(doc, doctest))]
pub mod manual {
    #[doc = millbeck_manual::page!("architecture")]
    pub mod architecture {}
    #[doc = millbeck_manual::page!("async")]
    pub mod r#async {}
    #[doc = millbeck_manual::page!("changing")]
    pub mod changing {}
    #[doc = millbeck_manual::page!("cli")]
    pub mod cli {}
    #[doc = millbeck_manual::page!("configuration")]
    pub mod configuration {}
    #[doc = millbeck_manual::page!("clients")]
    pub mod clients {}
    #[cfg(any(not(doctest), feature = "postgres"))]
    #[doc = millbeck_manual::page!("databases")]
    pub mod databases {}
    #[doc = millbeck_manual::page!("development")]
    pub mod development {}
    #[doc = millbeck_manual::page!("differences")]
    pub mod differences {}
    #[doc = millbeck_manual::page!("dsl")]
    pub mod dsl {}
    #[doc = millbeck_manual::page!("failures")]
    pub mod failures {}
    #[doc = millbeck_manual::page!("formats")]
    pub mod formats {}
    #[doc = millbeck_manual::page!("from-java")]
    pub mod from_java {}
    #[doc = millbeck_manual::page!("guide")]
    pub mod guide {}
    #[doc = millbeck_manual::page!("instances")]
    pub mod instances {}
    #[doc = millbeck_manual::page!("keys")]
    pub mod keys {}
    #[doc = millbeck_manual::page!("performance")]
    pub mod performance {}
    #[doc = millbeck_manual::page!("recipes")]
    pub mod recipes {}
    #[cfg(any(not(doctest), feature = "avro"))]
    #[doc = millbeck_manual::page!("registry")]
    pub mod registry {}
    #[doc = millbeck_manual::page!("savepoints")]
    pub mod savepoints {}
    #[doc = millbeck_manual::page!("security")]
    pub mod security {}
    #[cfg(any(not(doctest), feature = "avro"))]
    #[doc = millbeck_manual::page!("service")]
    pub mod service {}
    #[doc = millbeck_manual::page!("stores")]
    pub mod stores {}
    #[doc = millbeck_manual::page!("time")]
    pub mod time {}
    // Its code blocks are parts of one program, which has a test of its own.
    #[cfg(not(doctest))]
    #[doc = millbeck_manual::page!("tutorial")]
    pub mod tutorial {}
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
