//! The fetch thread, which moves records from librdkafka into mailboxes, a batch at a time.
//!
//! Each partition has its own queue in librdkafka and its own mailbox, from which its `Feed` reads. When a
//! mailbox is full, its queue fills up, and librdkafka stops fetching that partition and no other. That
//! limits each partition to about one fetch. [`FetchScheduler`] limits their total, by unassigning some for a
//! while (librdkafka has no such limit: confluentinc/librdkafka#5076).
//!
//! A *mailbox* is a bounded channel of batches, and a `Feed` is the stream that reads it. `Shares` has the
//! fetch and batch sizes that follow from the consumer's memory allowance.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, select};
use futures::StreamExt;
use millbeck_core::{LogPosition, TopicPartition};
use millbeck_native::Queue;
use rdkafka::consumer::Consumer as _;
use rdkafka::{ClientConfig, Offset};
use tokio::sync::oneshot;

use super::context::KafkaContext;
use super::errors::{from_code, from_kafka};
use super::fetch_scheduler::{Account, FetchScheduler, LULL};
use super::mailbox::{Mailbox, mailbox};
use super::partition_queue::PartitionQueue;
use super::shares::Shares;
use super::{KafkaConsumer, new_consumer, partition_list, serve_events};
use crate::base::blocking::{spawn_thread, thread_gone};
use crate::base::pace::give_way;
use crate::cluster::{Consumer, Feed, Result};

const EVENT_INTERVAL: Duration = Duration::from_millis(500);

struct Assignment {
    partition: TopicPartition,
    offset: i64,
    mailbox: Mailbox,
}

/// A handle to the fetch thread, which ends when this handle and every feed have been dropped.
#[derive(Clone)]
pub(super) struct Fetcher {
    assignments: Sender<Assignment>,
    wake: Sender<()>,
}

impl Fetcher {
    pub async fn spawn(
        settings: ClientConfig,
        context: KafkaContext,
        shares: Shares,
        nicer_by: i32,
    ) -> Result<Self> {
        // Unbounded is safe: each feed sends one assignment, so there are no more than there are
        // partitions.
        let (assignments, requests) = crossbeam_channel::unbounded();
        let (wake, woken) = crossbeam_channel::bounded(1);
        let (created, outcome) = oneshot::channel();
        let waker = wake.clone();
        spawn_thread("fetch", move || {
            give_way(nicer_by);
            match new_consumer(&settings, context) {
                Ok(consumer) => {
                    let _ = created.send(Ok(()));
                    Worker::new(consumer, shares, waker).run(&requests, &woken);
                }
                Err(error) => drop(created.send(Err(error))),
            }
        })?;
        outcome.await.map_err(|_| thread_gone())??;
        Ok(Self { assignments, wake })
    }
}

impl Consumer for Fetcher {
    fn read(&self, partition: TopicPartition, LogPosition { offset, .. }: LogPosition) -> Feed {
        let (mailbox, reader) = mailbox(offset, self.wake.clone());
        // If the thread is gone, the feed just ends.
        let _ = self.assignments.send(Assignment { partition, offset, mailbox });
        // The feed keeps the thread alive.
        let fetcher = self.clone();
        Box::pin(reader.inspect(move |_| _ = &fetcher))
    }
}

struct Worker {
    /// One entry for each partition that has a feed.
    partitions: Vec<PartitionQueue>,
    /// The scheduler's account for each entry of `partitions`, in the same order.
    accounts: Vec<Account>,
    /// The queues of the partitions that are assigned.
    queues: HashMap<TopicPartition, Queue<KafkaContext>>,
    /// The queues of unassigned partitions, where a fetch that was in flight can still land.
    unassigned: HashMap<TopicPartition, Queue<KafkaContext>>,
    scheduler: FetchScheduler,
    shares: Shares,
    consumer: Arc<KafkaConsumer>,
    wake: Sender<()>,
}

impl Worker {
    fn new(consumer: KafkaConsumer, shares: Shares, wake: Sender<()>) -> Self {
        Self {
            partitions: Vec::new(),
            accounts: Vec::new(),
            queues: HashMap::new(),
            unassigned: HashMap::new(),
            scheduler: FetchScheduler::new(shares.allowance, Instant::now()),
            shares,
            consumer: Arc::new(consumer),
            wake,
        }
    }

    fn run(mut self, requests: &Receiver<Assignment>, woken: &Receiver<()>) {
        serve_events(&self.consumer);
        let mut served_events = Instant::now();
        loop {
            let patience = self.sweep();
            select! {
                recv(requests) -> request => match request {
                    Ok(assignment) => self.open(assignment),
                    Err(_) => return,
                },
                recv(woken) -> _ => {}
                default(patience) => {}
            }
            if served_events.elapsed() >= EVENT_INTERVAL {
                serve_events(&self.consumer);
                served_events = Instant::now();
            }
        }
    }

    fn open(&mut self, Assignment { partition, offset, mailbox }: Assignment) {
        if let Some(index) = self.partitions.iter().position(|reader| reader.partition == partition)
        {
            self.close(index);
        }
        self.partitions.push(PartitionQueue::new(partition, offset, mailbox, self.shares.batch()));
        self.accounts.push(Account::default());
    }

    fn close(&mut self, index: usize) {
        let reader = self.partitions.swap_remove(index);
        self.accounts.swap_remove(index);
        if let Some(queue) = self.queues.remove(&reader.partition) {
            self.unassign([&reader.partition]);
            self.unassigned.insert(reader.partition, queue);
        }
    }

    /// Moves one batch into every mailbox that has room, and stops and starts partitions as the scheduler
    /// says. Returns how long the next sweep can wait.
    fn sweep(&mut self) -> Duration {
        let mut more = false;
        for (reader, account) in self.partitions.iter_mut().zip(&mut self.accounts) {
            if let Some(queue) = self.queues.get(&reader.partition) {
                more |= reader.fill(queue, account);
            }
        }
        self.take_stock();
        let stops = self.scheduler.stops(&mut self.accounts, Instant::now());
        if !stops.is_empty() {
            self.stop(&stops);
            self.take_stock();
        }
        // librdkafka frees a queue's outdated messages only when the queue is consumed from
        // (see `rd_kafka_q_serve_rkmessages`).
        for queue in self.unassigned.values() {
            queue.consume(queue.length(), Duration::ZERO);
        }

        let starts = self.scheduler.starts(&mut self.accounts, Instant::now());
        for index in starts.take_back {
            let reader = &mut self.partitions[index];
            reader.next_offset =
                reader.mailbox.as_ref().map_or(reader.next_offset, Mailbox::take_back);
        }
        for index in starts.start {
            if let Err(error) = self.start(index) {
                self.partitions[index].fail(error);
                more = true;
            }
        }
        match (more, starts.waiting) {
            (true, _) => Duration::ZERO,
            (false, true) => LULL,
            (false, false) => EVENT_INTERVAL,
        }
    }

    /// Copies each mailbox's usage into its account, and closes the partitions whose feeds have ended.
    fn take_stock(&mut self) {
        for index in (0..self.partitions.len()).rev() {
            match self.partitions[index].mailbox.as_ref().and_then(Mailbox::held) {
                Some(held) => self.accounts[index].held = held,
                None => self.close(index),
            }
        }
    }

    fn start(&mut self, index: usize) -> Result<()> {
        const DOING: &str = "start reading a partition";
        let PartitionQueue { partition, next_offset, mailbox, .. } = &self.partitions[index];
        // Drop the old queue handle first. Dropping it later would remove the new handle's wake-up
        // callback.
        self.unassigned.remove(partition);
        let wake = self.wake.clone();
        let wake = Box::new(move || _ = wake.try_send(()));
        let number = partition.partition.cast_signed();
        let queue = Queue::of_partition(&self.consumer, &partition.topic, number, wake)
            .map_err(|(code, detail)| from_code(DOING, code, &detail))?;
        partition_list([(partition, Offset::Offset(*next_offset))])
            .and_then(|list| self.consumer.incremental_assign(&list))
            .map_err(|error| from_kafka(DOING, &error))?;
        mailbox.iter().for_each(Mailbox::start_fetching);
        self.queues.insert(partition.clone(), queue);
        // The callback fires only when an empty queue gets a message, and this queue may not be empty.
        let _ = self.wake.try_send(());
        Ok(())
    }

    /// Unassigns these partitions, and moves what they have already fetched into their mailboxes.
    fn stop(&mut self, indices: &[usize]) {
        let mut stopped = Vec::new();
        for &index in indices {
            let entry = self.queues.remove_entry(&self.partitions[index].partition);
            stopped
                .extend(entry.map(|(partition, queue)| (queue.length(), index, partition, queue)));
        }
        // Stop the shortest queues first, because librdkafka keeps fetching for them in the meantime.
        stopped.sort_by_key(|&(length, ..)| length);
        for group in stopped.chunk_by(|(a, ..), (b, ..)| (*a, *b) == (0, 0)) {
            // Take the messages out before unassigning, which would discard them. Copy them only
            // afterwards, because librdkafka starts a new fetch for an assigned queue as soon as it is
            // empty.
            let rests = Vec::from_iter(
                group.iter().map(|(length, .., queue)| queue.consume(*length, Duration::ZERO)),
            );
            self.unassign(group.iter().map(|(_, _, partition, _)| partition));
            for (&(_, index, ..), rest) in group.iter().zip(rests) {
                self.partitions[index].drain(rest, &mut self.accounts[index]);
            }
        }
        self.unassigned
            .extend(stopped.into_iter().map(|(_, _, partition, queue)| (partition, queue)));
    }

    fn unassign<'a>(&self, partitions: impl IntoIterator<Item = &'a TopicPartition>) {
        let list = partition_list(partitions.into_iter().map(|at| (at, Offset::Invalid)));
        if let Err(error) = list.and_then(|list| self.consumer.incremental_unassign(&list)) {
            tracing::warn!("{}", from_kafka("stop reading a partition", &error));
        }
    }
}
