//! The thread that moves fetched records from librdkafka into mailboxes, a batch at a time.
//!
//! Each partition has its own queue in librdkafka and its own mailbox. A full mailbox is not served,
//! so that queue fills and librdkafka stops fetching that partition, and no other.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, select};
use futures::Stream;
use millbeck_core::{Batch, Error, ErrorKind, Headers, RawRecord, Timestamp, TopicPartition};
use millbeck_native::{Message, Queue};
use millbeck_processor::task::Fetched;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{ClientConfig, Offset};
use tokio::sync::{mpsc, oneshot};

use super::errors::{Listener, from_code, from_kafka};
use super::{KafkaConsumer, new_consumer, partition_list, serve_events};
use crate::blocking::{spawn_thread, thread_gone};
use crate::cluster::{Consumer, Feed, Result};

const BATCH_RECORDS: usize = 2500;
const MAILBOX_BATCHES: usize = 3;
const EVENT_INTERVAL: Duration = Duration::from_millis(500);

type Mailbox = mpsc::Sender<Result<Fetched>>;

struct Assignment {
    partition: TopicPartition,
    offset: i64,
    mailbox: Mailbox,
}

/// A handle to the thread, which ends when this and every feed are dropped.
#[derive(Clone)]
pub(super) struct Fetcher {
    assignments: Sender<Assignment>,
    wake: Sender<()>,
}

impl Fetcher {
    pub async fn spawn(settings: ClientConfig) -> Result<Self> {
        // One assignment per feed, so no more than there are partitions.
        let (assignments, requests) = crossbeam_channel::unbounded();
        let (wake, woken) = crossbeam_channel::bounded(1);
        let (created, outcome) = oneshot::channel();
        let waker = wake.clone();
        spawn_thread("fetch", move || match new_consumer(&settings) {
            Ok(consumer) => {
                let _ = created.send(Ok(()));
                Worker { consumer: Arc::new(consumer), wake: waker, lanes: HashMap::new() }
                    .run(&requests, &woken);
            }
            Err(error) => drop(created.send(Err(error))),
        })?;
        outcome.await.map_err(|_| thread_gone())??;
        Ok(Self { assignments, wake })
    }
}

impl Consumer for Fetcher {
    fn read(&self, partition: TopicPartition, offset: i64) -> Feed {
        let (mailbox, batches) = mpsc::channel(MAILBOX_BATCHES);
        // If the thread is gone, the feed just ends.
        let _ = self.assignments.send(Assignment { partition, offset, mailbox });
        Box::pin(MailboxFeed { batches, fetcher: self.clone() })
    }
}

struct MailboxFeed {
    batches: mpsc::Receiver<Result<Fetched>>,
    fetcher: Fetcher,
}

impl Stream for MailboxFeed {
    type Item = Result<Fetched>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let batch = std::task::ready!(self.batches.poll_recv(cx));
        // Waking the thread only at half empty lets it refill in one go.
        if self.batches.len() <= MAILBOX_BATCHES / 2 {
            let _ = self.fetcher.wake.try_send(());
        }
        Poll::Ready(batch)
    }
}

/// One partition's way from librdkafka to its reader.
struct Lane {
    queue: Queue<Listener>,
    mailbox: Mailbox,
    next_offset: i64,
}

struct Worker {
    lanes: HashMap<TopicPartition, Lane>,
    consumer: Arc<KafkaConsumer>,
    wake: Sender<()>,
}

impl Worker {
    fn run(mut self, requests: &Receiver<Assignment>, woken: &Receiver<()>) {
        let mut served_events = Instant::now();
        loop {
            let patience = if self.sweep() { Duration::ZERO } else { EVENT_INTERVAL };
            select! {
                recv(requests) -> request => match request {
                    Ok(assignment) => self.assign(assignment),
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

    fn assign(&mut self, Assignment { partition, offset, mailbox }: Assignment) {
        const DOING: &str = "start reading a partition";
        self.unassign(&partition);
        let wake = self.wake.clone();
        let wake = Box::new(move || _ = wake.try_send(()));
        let queue = Queue::of_partition(
            &self.consumer,
            &partition.topic,
            partition.partition.cast_signed(),
            wake,
        );
        let assigned =
            queue.map_err(|(code, detail)| from_code(DOING, code, &detail)).and_then(|queue| {
                let list = partition_list([(&partition, Offset::Offset(offset))]);
                list.and_then(|list| self.consumer.incremental_assign(&list))
                    .map_err(|error| from_kafka(DOING, &error))?;
                Ok(queue)
            });
        match assigned {
            Ok(queue) => {
                drop(self.lanes.insert(partition, Lane { queue, mailbox, next_offset: offset }))
            }
            Err(error) => drop(mailbox.try_send(Err(error.on_partition(&partition)))),
        }
    }

    fn unassign(&mut self, partition: &TopicPartition) {
        if self.lanes.remove(partition).is_some() {
            let list = partition_list([(partition, Offset::Invalid)]);
            if let Err(error) = list.and_then(|list| self.consumer.incremental_unassign(&list)) {
                tracing::warn!(
                    "{}",
                    from_kafka("stop reading a partition", &error).on_partition(partition)
                );
            }
        }
    }

    /// Moves one batch for every lane that has room, and tells whether any may have more.
    fn sweep(&mut self) -> bool {
        let (mut more, mut ended) = (false, Vec::new());
        for (partition, lane) in &mut self.lanes {
            let permit = match lane.mailbox.try_reserve() {
                Ok(permit) => permit,
                Err(mpsc::error::TrySendError::Full(())) => continue,
                Err(mpsc::error::TrySendError::Closed(())) => {
                    ended.push(partition.clone());
                    continue;
                }
            };
            let messages = lane.queue.consume(BATCH_RECORDS, Duration::ZERO);
            if messages.is_empty() {
                continue;
            }
            more |= messages.len() == BATCH_RECORDS;
            let fetched = copy(messages, &mut lane.next_offset);
            // librdkafka goes on past a batch that it cannot read. We must not.
            if fetched.is_err() {
                ended.push(partition.clone());
            }
            permit.send(
                fetched.map_err(|error| error.on_partition(partition).at_offset(lane.next_offset)),
            );
        }
        ended.iter().for_each(|partition| self.unassign(partition));
        more
    }
}

fn copy(messages: Vec<Message<'_>>, next_offset: &mut i64) -> Result<Fetched> {
    let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let bytes =
        messages.iter().map(|message| length(message.key()) + length(message.payload())).sum();
    let (mut records, mut caught_up) = (Batch::with_capacity(messages.len(), bytes), false);
    for message in messages {
        caught_up = match message.event() {
            None => {
                records.push(record(&message)?, message.offset());
                *next_offset = message.offset() + 1;
                false
            }
            Some(Code::PartitionEOF) => {
                *next_offset = message.offset().max(*next_offset);
                true
            }
            Some(Code::AutoOffsetReset) => {
                return Err(Error::new(ErrorKind::Unavailable, "an offset is out of range"));
            }
            Some(code) => {
                let detail = String::from_utf8_lossy(message.payload().unwrap_or_default());
                return Err(from_code("read a partition", code, &detail));
            }
        };
    }
    Ok(Fetched { records, next_offset: *next_offset, caught_up })
}

#[inline]
fn record<'a>(message: &'a Message<'_>) -> Result<RawRecord<'a>> {
    let mut headers = Headers::new();
    let read = message.headers(|name, value| match value {
        Some(value) => headers.push(name, value),
        None => headers.push_null(name),
    });
    read.map_err(|code| from_code("read a record's headers", code, ""))?;
    let timestamp = Timestamp::from_millis(message.timestamp());
    Ok(RawRecord { key: message.key(), value: message.payload(), timestamp, headers })
}
