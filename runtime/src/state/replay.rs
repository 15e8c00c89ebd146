//! Applies the records of a log (a changelog, an input topic or a global topic) to a store. `restore` does
//! that up to the log's end, and `follow` for as long as it runs.
//!
//! A store's *mark* is saved with its data, and records the offset that it has reached in each partition.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{BoxStream, SelectAll};
use futures::{Stream, StreamExt, TryStreamExt};
use millbeck_core::serdes::Pending;
use millbeck_core::{Error, Fetched, LogPosition, TaskId, TopicPartition};
use millbeck_processor::store::{Backing, StorePlan};
use millbeck_stores::{ByteStore, TaskState, WARM_RECORDS};
use tokio::time::sleep;

use crate::base::blocking::thread_gone;
use crate::base::pace::Pace;
use crate::cluster::{Result, is_transient};
use crate::state::StateContext;

/// A restore that cannot advance for this long fails with a transient error, so that the topics are
/// checked again.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The stores that a replay writes to.
pub(crate) enum Stores<'a> {
    /// Stores that nothing else is using.
    Owned(&'a mut TaskState),
    /// The global stores. Tasks read them concurrently, so they are locked for only one step at a time.
    Shared,
}

impl Stores<'_> {
    pub fn with<T>(&mut self, context: &StateContext, step: impl FnOnce(&mut TaskState) -> T) -> T {
        match self {
            Self::Owned(state) => step(state),
            Self::Shared => step(&mut context.globals.write()),
        }
    }
}

/// Where a store stands in one partition of its log.
pub(crate) struct Cursor {
    pub store: usize,
    /// The partition's index in the `positions` of the store's mark.
    pub place: usize,
    pub log: TopicPartition,
    /// The next offset to apply.
    pub position: LogPosition,
    /// Whether the last chunk reached the end of the partition.
    pub caught_up: bool,
}

impl Cursor {
    pub fn new(store: usize, place: usize, log: TopicPartition, position: LogPosition) -> Self {
        Self { store, place, log, position, caught_up: false }
    }
}

/// A fetched batch, and the offset up to which it is to be applied.
pub(crate) struct Chunk {
    batch: Arc<Fetched>,
    pub end: i64,
    /// The index of its partition's cursor, which `Replay::add` fills in.
    pub cursor: usize,
}

impl Chunk {
    /// The records of `batch` that come before the offset `limit`.
    pub fn new(batch: Arc<Fetched>, limit: i64) -> Self {
        Self { end: batch.next_offset.min(limit), batch, cursor: 0 }
    }
}

/// Some partitions of the logs of one task's stores, or of the global stores. The async methods are cancel
/// safe: dropping a future leaves each store valid, at some offset of its log.
pub(crate) struct Replay<'a> {
    context: &'a StateContext,
    /// `None` for the global stores.
    task: Option<TaskId>,
    cursors: Vec<Cursor>,
    chunks: SelectAll<BoxStream<'static, Result<Chunk>>>,
    pace: Pace,
}

impl<'a> Replay<'a> {
    pub fn new(context: &'a StateContext, task: Option<TaskId>) -> Self {
        let pace = context.pace.share();
        Self { context, task, cursors: Vec::new(), chunks: SelectAll::new(), pace }
    }

    /// Adds a partition. `chunks` must begin at the cursor's position.
    pub fn add(
        &mut self,
        cursor: Cursor,
        chunks: impl Stream<Item = Result<Chunk>> + Send + 'static,
    ) {
        let index = self.cursors.len();
        self.chunks.push(chunks.map_ok(move |chunk| Chunk { cursor: index, ..chunk }).boxed());
        self.cursors.push(cursor);
    }

    /// The partitions' cursors, in the order in which they were added.
    pub fn cursors(&self) -> &[Cursor] {
        &self.cursors
    }

    /// Waits for the next chunk of any partition.
    pub async fn next(&mut self) -> Result<Chunk> {
        self.chunks.next().await.ok_or_else(thread_gone)?
    }

    /// Writes a chunk to its store, advances the store's mark, and returns how many records were written.
    /// A chunk can have megabytes of records, so this takes as many turns on the tokio worker as it needs.
    pub async fn apply(&mut self, chunk: Chunk, stores: &mut Stores<'_>) -> Result<u64> {
        let (context, plan) = (self.context, self.plan(self.cursors[chunk.cursor].store));
        let cursor = &mut self.cursors[chunk.cursor];
        let rejected = rejected(context, plan, cursor, &chunk, &self.pace).await?;
        let mut writer = Writer { chunk, rejected, next: 0, written: 0 };
        loop {
            let turn = self.pace.turn().await;
            let is_done = stores.with(context, |state| {
                let store = &mut state.stores[cursor.store];
                store.bounds_mut().present = context.app.present();
                writer.write(store, cursor, || turn.is_over())
            })?;
            turn.end().await;
            if is_done {
                return Ok(writer.written);
            }
        }
    }

    fn plan(&self, store: usize) -> &'a StorePlan {
        let topology = &self.context.app.topology;
        match self.task {
            Some(task) => &topology.sub_topologies()[task.sub_topology as usize].stores[store],
            None => &topology.global_stores()[store],
        }
    }
}

/// The offsets of the chunk's records that the error policy keeps out of a store. Only stores that are
/// filled from a user's topic have any. Waits for a serde that is fetching a schema.
async fn rejected(
    context: &StateContext,
    plan: &StorePlan,
    cursor: &Cursor,
    chunk: &Chunk,
    pace: &Pace,
) -> Result<Vec<i64>> {
    if plan.followed_topic().is_none() {
        return Ok(Vec::new());
    }
    let (records, offsets) = (&chunk.batch.records, cursor.position.offset..chunk.end);
    let (policy, mut rejected) = (&context.app.config.task.error_policy, Vec::new());
    let mut turn = pace.turn().await;
    for index in 0..records.len() {
        if turn.is_over() {
            turn.end().await;
            turn = pace.turn().await;
        }
        let mut waited = Duration::ZERO;
        while let Some((record, &offset)) = records.get(index).filter(|it| offsets.contains(it.1)) {
            match plan.admits(&record, (&cursor.log, offset), policy) {
                Err(error) if is_transient(&error) && waited < STALL_TIMEOUT => {
                    waited += Pending::RETRY_PAUSE
                }
                admitted => {
                    rejected.extend((!admitted?).then_some(offset));
                    break;
                }
            }
            // Other actors may be waiting for the turn.
            turn.end().await;
            sleep(Pending::RETRY_PAUSE).await;
            turn = pace.turn().await;
        }
    }
    turn.end().await;
    // Count only for global stores. A task counts the skipped records of its own input as it processes
    // them.
    if matches!(plan.backing, Backing::Global(_)) {
        context.app.counters.update(|stats| stats.skipped += rejected.len() as u64);
    }
    Ok(rejected)
}

/// Writes a chunk's records from the cursor on, except the `rejected` offsets.
struct Writer {
    chunk: Chunk,
    rejected: Vec<i64>,
    /// The index in the chunk of the record to look at next.
    next: usize,
    written: u64,
}

impl Writer {
    /// Writes until the chunk is done, which it returns, or until `is_over`. Either way the cursor and the
    /// store's mark stand at the first record that is left.
    fn write(
        &mut self,
        store: &mut ByteStore,
        cursor: &mut Cursor,
        is_over: impl Fn() -> bool,
    ) -> Result<bool> {
        let (Chunk { batch, end, .. }, before) = (&self.chunk, self.written);
        let offsets = cursor.position.offset..cursor.position.offset.max(*end);
        let mut reached = offsets.end;
        while let Some((record, &offset)) = batch.records.get(self.next) {
            if offsets.contains(&offset) && self.rejected.binary_search(&offset).is_err() {
                if self.written.is_multiple_of(WARM_RECORDS as u64) {
                    if self.written > before && is_over() {
                        reached = offset;
                        break;
                    }
                    let ahead = (self.next..).take(WARM_RECORDS);
                    store.warm_for_restore(ahead.map_while(|it| Some(batch.records.get(it)?.0)));
                }
                let locate = |error: Error| error.on_partition(&cursor.log).at_offset(offset);
                store.restore(record).map_err(locate)?;
                self.written += 1;
            }
            self.next += 1;
        }
        cursor.position = LogPosition { offset: reached, leader_epoch: batch.leader_epoch };
        store.advance_mark(cursor.place, Some(cursor.position), None);
        let is_done = reached == offsets.end;
        cursor.caught_up = is_done && batch.caught_up && *end == batch.next_offset;
        Ok(is_done)
    }
}

#[cfg(test)]
mod tests {
    use millbeck_core::RawRecord;
    use millbeck_stores::{Home, Layout, Log, Mark, Now, Shape, StoreSpec, View};

    use super::*;

    #[test]
    fn a_chunk_is_written_in_turns_and_the_mark_always_says_how_far() {
        let log = TopicPartition::new("log", 0);
        let mut store = ByteStore::new(StoreSpec {
            name: "rows".into(),
            layout: Layout::plain(Shape::KeyValue),
            home: Home::Memory,
            log: Log::Changelog(log.clone()),
            cached: false,
            log_headers: Default::default(),
        });
        store.set_mark(Mark { positions: vec![10], ..Mark::default() });
        // Compaction has left the even offsets.
        let offsets = || (0..100_i64).step_by(2);
        let mut batch = Fetched { next_offset: 101, caught_up: true, ..Fetched::default() };
        for offset in offsets() {
            let key = offset.to_be_bytes();
            let record = RawRecord { key: Some(&key), value: Some(b"row"), ..Default::default() };
            batch.records.push(record, offset);
        }
        let chunk = Chunk::new(batch.into(), i64::MAX);
        let mut writer = Writer { chunk, rejected: vec![20], next: 0, written: 0 };
        let mut cursor = Cursor::new(0, 0, log, 10.into());

        for (reached, is_done) in [(44, false), (76, false), (101, true)] {
            assert_eq!(writer.write(&mut store, &mut cursor, || true).unwrap(), is_done);
            assert_eq!((cursor.position.offset, cursor.caught_up), (reached, is_done));
            assert_eq!(store.mark().unwrap().positions, [reached]);
            for offset in offsets() {
                let row = store.get(View::Latest, &offset.to_be_bytes(), Now::default(), |_| ());
                let is_due = (10..reached).contains(&offset) && offset != 20;
                assert_eq!(row.unwrap().is_some(), is_due, "{offset} of {reached}");
            }
        }
        assert_eq!(writer.written, 44);
    }
}
