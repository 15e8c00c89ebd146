//! Copies one partition's records from its queue in librdkafka into its mailbox.
//!
//! The *mailbox* is the bounded channel from which the partition's reader takes batches. An `Account` has
//! the partition's byte counts, by which the fetch scheduler decides whether to stop fetching it for a
//! while.

use std::time::Duration;

use millbeck_core::{
    Batch, Error, ErrorKind, Fetched, Headers, RawRecord, Timestamp, TopicPartition,
};
use millbeck_native::{Message, Queue};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::context::KafkaContext;
use super::errors::from_code;
use super::fetch_scheduler::Account;
use super::mailbox::Mailbox;
use super::shares::FETCHED_OVERHEAD;
use crate::cluster::Result;

const BATCH_RECORDS: usize = 2500;
/// The approximate overhead of one record in a `Batch`, in bytes.
const SLOT_BYTES: usize = 40;

pub(super) struct PartitionQueue {
    pub partition: TopicPartition,
    /// `None` once the feed has ended.
    pub mailbox: Option<Mailbox>,
    pub next_offset: i64,
    batch_bytes: usize,
    /// The mean size of the latest records, for estimating the queue's bytes. librdkafka reports only its
    /// length.
    record_bytes: Option<usize>,
    /// The bytes that the latest `fill` took out of librdkafka.
    filled: usize,
}

impl PartitionQueue {
    pub fn new(partition: TopicPartition, offset: i64, mailbox: Mailbox, batch: usize) -> Self {
        Self {
            partition,
            mailbox: Some(mailbox),
            next_offset: offset,
            batch_bytes: batch,
            record_bytes: None,
            filled: 0,
        }
    }

    pub fn fail(&mut self, error: Error) {
        if let Some(mailbox) = self.mailbox.take() {
            mailbox.fail(error.on_partition(&self.partition));
        }
    }

    /// Moves one batch if the mailbox has room, and updates `account`. Returns whether more may be ready.
    pub fn fill(&mut self, queue: &Queue<KafkaContext>, account: &mut Account) -> bool {
        let (mut left, mut more) = (queue.length(), false);
        self.filled = 0;
        if left > 0 && self.mailbox.as_ref().is_some_and(|it| it.has_room(self.batch_bytes)) {
            let fitting = self.record_bytes.map_or(1, |bytes| self.batch_bytes / bytes);
            let limit = fitting.clamp(1, BATCH_RECORDS);
            let messages = queue.consume(limit, Duration::ZERO);
            more = messages.len() == limit;
            left = if more { left.saturating_sub(limit) } else { 0 };
            let last = messages.last().and_then(Message::event);
            account.caught_up = left == 0 && last == Some(Code::PartitionEOF);
            self.filled = self.deliver(messages);
        }
        account.queued = left * self.record_bytes.map_or(0, |bytes| bytes + FETCHED_OVERHEAD);
        account.fetched = self.filled + account.queued;
        more
    }

    /// Moves the `rest` of a stopped partition's fetch into the mailbox, even if that is full.
    pub fn drain(&mut self, rest: Vec<Message<'_>>, account: &mut Account) {
        self.mailbox.iter().for_each(Mailbox::stop_fetching);
        account.drained(self.filled + self.deliver(rest));
    }

    /// Copies `messages` into the mailbox. Returns the bytes that they occupied in librdkafka.
    fn deliver(&mut self, messages: Vec<Message<'_>>) -> usize {
        let (mut messages, mut records, mut bytes) = (messages.into_iter(), 0, 0);
        while let Some(mailbox) = self.mailbox.as_ref().filter(|_| messages.len() > 0) {
            match copy(&mut messages, self.batch_bytes, &mut self.next_offset) {
                Ok(batch) => {
                    records += batch.records.len();
                    bytes += batch.records.size();
                    mailbox.push(batch);
                }
                // librdkafka continues past a batch that it cannot read (see `rd_kafka_msgset_reader_v2`).
                // End the feed, so that no record is skipped.
                Err(error) => self.fail(error.at_offset(self.next_offset)),
            }
        }
        self.record_bytes = bytes.checked_div(records).or(self.record_bytes);
        bytes + records * FETCHED_OVERHEAD
    }
}

/// Makes a batch of the first message, and of as many more as fit in `limit` bytes.
fn copy(
    messages: &mut std::vec::IntoIter<Message<'_>>,
    limit: usize,
    next_offset: &mut i64,
) -> Result<Fetched> {
    let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let (mut count, mut bytes) = (0, 0);
    for message in messages.as_slice().iter().take(BATCH_RECORDS) {
        let more = bytes + length(message.key()) + length(message.payload());
        if count > 0 && more + (count + 1) * SLOT_BYTES > limit {
            break;
        }
        (count, bytes) = (count + 1, more);
    }
    let (mut records, mut caught_up) = (Batch::with_capacity(count, bytes), false);
    for message in messages.take(count) {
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
            Some(code) => {
                let detail = String::from_utf8_lossy(message.payload().unwrap_or_default());
                let passing =
                    |what| Error::new(ErrorKind::Unavailable, format!("{what}: {detail}"));
                return Err(match code {
                    Code::AutoOffsetReset => passing("an offset is out of range"),
                    // librdkafka has doubled its fetch size too often while reading aborted records
                    // (see `rd_kafka_msgset_reader_run`). The error is transient, because a new client starts
                    // with a small size again.
                    Code::MessageSizeTooLarge => passing("cannot read a partition"),
                    code => from_code("read a partition", code, &detail),
                });
            }
        };
        // The size of headers is known only once they have been read.
        if records.size() > limit {
            break;
        }
    }
    Ok(Fetched { records, next_offset: *next_offset, leader_epoch: None, caught_up })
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
