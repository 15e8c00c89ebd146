//! Writes records once and in order, and commits them together with a group's offsets.
//!
//! A [`Producer`] is the handle to a task, the `sender`, which has a `queue` of record batches for each
//! partition. `coordinator` has the requests that give the producer its id and that make up a commit.
//!
//! A batch is sent again for as long as its sequence number makes that safe. Any other doubt fails the producer
//! for good. With a transactional id, its successor gets a new epoch, which shuts out the requests that are still
//! on their way.

mod coordinator;
mod queue;
mod queues;
mod sender;
mod spares;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use millbeck_core::{Batch, LogPosition, TopicPartition};
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use self::coordinator::Identity;
use self::sender::Sender;
use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lookup::Committed;
use crate::records::Compression;
use crate::settings::Settings;

/// How a [`Producer`] batches its records, and how long it tries to deliver them.
#[derive(Clone, Debug)]
pub struct ProduceSettings {
    /// `None` for a producer without transactions.
    pub transactional_id: Option<String>,
    /// How long a record's delivery or a commit may take. It is also the transactions' timeout.
    pub timeout: Duration,
    /// The bytes that unacknowledged batches may take.
    pub allowance: usize,
    /// How long a batch that is not full waits for more records.
    pub linger: Duration,
    /// The size of a full batch, before compression. A single record can exceed it.
    pub batch_bytes: usize,
    /// The most bytes of batches in a request. A single batch can exceed it.
    pub request_bytes: usize,
    /// How many requests may be under way to one broker. More than five count as five.
    pub requests_in_flight: usize,
    /// The codec of the batches.
    pub compression: Compression,
}

impl ProduceSettings {
    /// The defaults, for a producer without transactions.
    pub fn new(allowance: usize) -> Self {
        Self {
            transactional_id: None,
            timeout: Duration::from_secs(120),
            allowance,
            linger: Duration::from_millis(20),
            batch_bytes: 256 << 10,
            request_bytes: 1 << 20,
            requests_in_flight: 5,
            compression: Compression::None,
        }
    }
}

/// The member of a consumer group in whose name offsets are committed. The broker refuses them if the group has
/// evicted that member (KIP-447).
#[derive(Clone)]
pub struct GroupMember {
    /// The group's id.
    pub group: String,
    /// The member's id. Empty for a commit from outside the group.
    pub id: String,
    /// The member's `group.instance.id`.
    pub instance_id: Option<String>,
    /// Gives the group's latest generation, or `None` once the caller is no longer this member.
    pub generation: Arc<dyn Fn() -> Option<i32> + Send + Sync>,
}

type Ends = BTreeMap<TopicPartition, LogPosition>;
type Offsets = Vec<(TopicPartition, Committed)>;

/// A reply is sent only on success. After a failure its channel closes.
enum Command {
    Send { topic: Arc<str>, records: Batch<u32>, track: bool },
    Flush(oneshot::Sender<Ends>),
    Commit(Offsets, GroupMember, oneshot::Sender<()>),
}

/// A client that writes records. After any error, only [`abort`](Self::abort) is of use. Dropping it discards
/// what has not been sent.
pub struct Producer {
    commands: mpsc::Sender<Command>,
    failure: Arc<OnceLock<Error>>,
    /// Stops the sender, whatever it is doing. If a channel is sent, it aborts its transaction and replies.
    stop: Option<oneshot::Sender<oneshot::Sender<()>>>,
}

millbeck_core::debug_by_name!(GroupMember);
millbeck_core::debug_by_name!(Producer);

impl Producer {
    /// Gets the producer its id and epoch. With a transactional id, that fences the id's previous producer and
    /// ends its open transaction.
    ///
    /// # Errors
    /// If the brokers refuse, or do not answer within the timeout.
    pub async fn new(
        host: Arc<dyn Host>,
        settings: Settings,
        produce: ProduceSettings,
    ) -> Result<Self> {
        let ((commands, inbox), (stop, mut stopped)) = (mpsc::channel(1), oneshot::channel());
        let (ready, initialized) = oneshot::channel();
        let producer = Self { commands, failure: Arc::default(), stop: Some(stop) };
        let (cluster, failure) = (Cluster::new(host.clone(), settings), producer.failure.clone());
        let run = async move {
            let identity = tokio::select! {
                biased;
                _ = &mut stopped => return,
                identity = Identity::obtain(cluster.clone(), &produce) => identity,
            };
            let mut sender = match identity {
                Ok(identity) => Sender::new(cluster, produce, identity),
                Err(error) => return drop(failure.set(error)),
            };
            let _ = ready.send(());
            let stop = tokio::select! {
                biased;
                stop = &mut stopped => stop,
                () = sender.serve(inbox, &failure) => stopped.await,
            };
            if let Ok(reply) = stop {
                sender.abort().await;
                let _ = oneshot::Sender::send(reply, ());
            }
        };
        host.spawn(Box::pin(run.in_current_span()));
        initialized.await.map_err(|_| producer.failure())?;
        Ok(producer)
    }

    fn failure(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(Error::closed)
    }

    async fn order(&self, command: Command) -> Result<()> {
        self.commands.send(command).await.map_err(|_| self.failure())
    }

    /// Queues records, each tagged with its partition, and waits while the allowance is used up. A transactional
    /// producer begins a transaction if none is open. With `track`, the next `flush` reports where they end.
    ///
    /// # Errors
    /// If the producer has failed, perhaps over earlier records.
    pub async fn send(&mut self, topic: Arc<str>, records: Batch<u32>, track: bool) -> Result<()> {
        self.order(Command::Send { topic, records, track }).await
    }

    /// Waits until every record is acknowledged. Returns the position after the last record of each partition that
    /// has had tracked records since the last call.
    ///
    /// # Errors
    /// If a broker refuses a record, or has not acknowledged it within the timeout.
    pub async fn flush(&mut self) -> Result<Ends> {
        let (reply, ends) = oneshot::channel();
        self.order(Command::Flush(reply)).await?;
        ends.await.map_err(|_| self.failure())
    }

    /// Delivers every record, and then commits `offsets` and any open transaction.
    ///
    /// # Errors
    /// If that is refused or gets no answer. The commit may have happened all the same.
    pub async fn commit(&mut self, offsets: Offsets, member: GroupMember) -> Result<()> {
        let (reply, committed) = oneshot::channel();
        self.order(Command::Commit(offsets, member, reply)).await?;
        committed.await.map_err(|_| self.failure())
    }

    /// Drops what is unsent and, as far as the broker allows, aborts the transaction.
    pub async fn abort(&mut self) {
        let (reply, aborted) = oneshot::channel();
        if self.stop.take().is_some_and(|stop| stop.send(reply).is_ok()) {
            let _ = aborted.await;
        }
    }
}
