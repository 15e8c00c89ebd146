//! Reads any number of partitions within one memory allowance.
//!
//! Each partition's reader has a [`Feed`], which takes *pieces* (runs of records) from that partition's
//! `inbox`. One `worker` task fills all the inboxes:
//!
//! - `reading` has what the worker knows of one partition, and applies a broker's answer to it.
//! - `budget` decides how much may be asked for, and `request` asks for it.
//! - `unpack` turns the fetched record batches into pieces.

mod budget;
mod inbox;
mod reading;
mod request;
mod unpack;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{LogPosition, TopicPartition};
use tracing::Instrument;

pub use self::inbox::Feed;
use self::inbox::{Inboxes, Readers};
#[cfg(feature = "harness")]
pub(crate) use self::unpack::{Room, Unpacker};
use self::worker::Worker;
use crate::cluster::Cluster;
use crate::host::Host;
use crate::settings::{Isolation, Settings};

/// What a [`Fetcher`] reads, and how much of it at a time.
#[derive(Clone, Debug)]
pub struct FetchSettings {
    /// Whether aborted records are skipped.
    pub isolation: Isolation,
    /// The bytes that responses and unread records may take. Beyond it are only the one batch that is being
    /// decompressed, and the records that readers keep while they wait for each other.
    pub allowance: usize,
    /// The number of partitions to expect. More can be read.
    pub partitions: usize,
    /// Whether a reader may stop taking one partition's records until another partition has been fetched.
    pub abreast: bool,
    /// For how long a broker holds a fetch of partitions that have nothing new.
    pub max_wait: Duration,
    /// A broker holds that fetch until it has this many bytes.
    pub min_bytes: i32,
    /// A limit on a response, besides the one that follows from the allowance.
    pub max_response_bytes: usize,
    /// A limit on one partition's part of a response.
    pub max_partition_bytes: usize,
    /// The client's rack, by which a broker may send it to a nearer replica (KIP-392). It can be empty.
    pub rack: String,
    /// Whether batches are compared with their checksums.
    pub checks_crcs: bool,
    /// How often the partitions' leaders are looked up although nothing has failed.
    pub metadata_max_age: Duration,
}

impl FetchSettings {
    /// The defaults, for a read-committed reader of a few independent partitions.
    pub fn new(allowance: usize) -> Self {
        Self {
            isolation: Isolation::ReadCommitted,
            allowance,
            partitions: 1,
            abreast: false,
            max_wait: Duration::from_millis(500),
            min_bytes: 1,
            max_response_bytes: 16 << 20,
            max_partition_bytes: 4 << 20,
            rack: String::new(),
            checks_crcs: true,
            // A leader that is cut off from the other brokers answers without error, and with nothing new.
            metadata_max_age: Duration::from_secs(30),
        }
    }
}

/// A client that reads partitions. It runs until this handle and all its feeds have been dropped.
pub struct Fetcher(Arc<Readers>);

millbeck_core::debug_by_name!(Fetcher);

impl Fetcher {
    /// A client that connects when it is first given a partition.
    pub fn new(host: Arc<dyn Host>, settings: Settings, fetch: FetchSettings) -> Self {
        let inboxes = Arc::new(Inboxes::default());
        let worker = Worker::new(Cluster::new(host.clone(), settings), fetch, inboxes.clone());
        host.spawn(Box::pin(worker.run().in_current_span()));
        Self(Arc::new(Readers(inboxes)))
    }

    /// Reads a partition until the feed is dropped. An earlier feed of the same partition ends.
    ///
    /// A broker that is down is waited for. The feed fails if the position is outside the log or has been
    /// truncated away, the topic is deleted or may not be read, or a batch is damaged.
    pub fn read(&self, partition: TopicPartition, from: LogPosition) -> Feed {
        Feed::open(self.0.clone(), partition, from)
    }
}
