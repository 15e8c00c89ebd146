//! Reads a database sink's partition, and decodes it into batches.

use futures::{FutureExt, StreamExt};
use millbeck_core::serdes::Pending;
use millbeck_core::{Error, ErrorKind, Fetched, LogPosition};
use millbeck_processor::database::Connection;

use super::SinkTask;
use crate::base::blocking::thread_gone;
use crate::cluster::{Feed, Result};

/// A larger batch would only hold the database's locks for longer.
const MAX_BATCH_BYTES: usize = 1 << 20;

pub(super) struct Records<'a> {
    task: &'a SinkTask<'a>,
    feed: Feed,
    fetched: Fetched,
    /// The index in `fetched` of the next record to decode.
    cursor: usize,
    /// The position after what has been put into batches. It also moves past transaction markers.
    pub next: LogPosition,
}

/// What `Records::fill` has put into a batch.
#[derive(Default)]
pub(super) struct Filled {
    pub records: usize,
    pub first_offset: Option<i64>,
    /// Whether the batch ends at a record whose serde is not ready.
    pub awaits_serde: bool,
}

impl<'a> Records<'a> {
    pub fn read(task: &'a SinkTask<'a>, next: LogPosition) -> Self {
        let feed = task.resources.input.read(task.input.clone(), next);
        Self { task, feed, fetched: Fetched::default(), cursor: 0, next }
    }

    /// Waits until there is a record to write, or a gap for the position to move past. Cancel safe.
    pub async fn available(&mut self) -> Result<()> {
        while self.cursor == self.fetched.records.len()
            && self.fetched.next_offset <= self.next.offset
        {
            (self.fetched, self.cursor) = (Fetched::default(), 0);
            self.fetched = self.feed.next().await.unwrap_or_else(|| Err(thread_gone()))?;
        }
        Ok(())
    }

    /// Adds up to `limit` of the records that have arrived to the connection's next batch.
    pub fn fill(&mut self, connection: &mut dyn Connection, limit: usize) -> Result<Filled> {
        let SinkTask { resources, input, plan, .. } = self.task;
        let budget = resources.context.stores.task_budget.borrow().output_bytes;
        let (mut filled, mut bytes) = (Filled::default(), 0);
        while self.available().now_or_never().transpose()?.is_some() {
            while let Some((record, &offset)) = self.fetched.records.get(self.cursor) {
                if filled.records >= limit || bytes >= budget.min(MAX_BATCH_BYTES) {
                    return Ok(filled);
                }
                // A client can deliver an offset twice.
                if offset >= self.next.offset {
                    bytes += record.wire_size();
                    match connection.add(&input.topic, record) {
                        Ok(()) => {}
                        Err(cause) if Pending::is_behind(&cause) => {
                            return Ok(Filled { awaits_serde: true, ..filled });
                        }
                        Err(cause) => {
                            let message =
                                format!("a result for the sink {:?} does not decode", plan.name);
                            return Err(Error::new(ErrorKind::Decode, message)
                                .caused_by(cause)
                                .on_partition(input)
                                .at_offset(offset)
                                .advise(
                                    "Give the sink serdes that read what its earlier ones wrote",
                                ));
                        }
                    }
                    filled.records += 1;
                    filled.first_offset.get_or_insert(offset);
                    self.next = LogPosition { offset: offset + 1, ..self.fetched.end() };
                }
                self.cursor += 1;
            }
            if self.fetched.next_offset > self.next.offset {
                self.next = self.fetched.end();
            }
        }
        Ok(filled)
    }
}
