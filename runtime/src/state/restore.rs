//! Restores a store from its *log*: a changelog, a source topic or a global topic.
//!
//! The store's *mark* names the log that it was built from, and its position in each partition. A restore
//! goes on from there, or empties the store and starts again if the mark no longer fits the log.
//!
//! A `Tail` is one partition of the log, with the offset to stop at. Its *extent* runs from the partition's
//! first offset to its high watermark.

use futures::TryStreamExt;
use millbeck_core::{Error, ErrorKind, LogPosition, TaskId, Timestamp, TopicPartition};
use millbeck_stores::{ByteStore, Log, Mark, TaskState};
use tokio::time::timeout;

use crate::cluster::{Consumer, Result, read_until};
use crate::state::checkpoint::Checkpoints;
use crate::state::progress::Reporter;
use crate::state::replay::{Chunk, Cursor, Replay, STALL_TIMEOUT, Stores};
use crate::state::tail::Tail;
use crate::state::{StateContext, local_state};
use crate::topics::Topics;

/// Restores the stores of one task, or the global stores. Its async methods are cancel safe: dropping a
/// future leaves each store valid, at some offset of its log.
pub(crate) struct Restore<'a> {
    pub context: &'a StateContext,
    pub topics: &'a Topics,
    /// `None` for the global stores.
    pub task: Option<TaskId>,
    pub state: &'a mut TaskState,
    pub checkpoints: &'a mut Checkpoints,
}

impl Restore<'_> {
    pub async fn open(&mut self) -> Result<()> {
        if let Some(task) = self.task {
            local_state::delete_if_unused(self.context, task, self.state).await;
        }
        self.checkpoints.open(self.state).await
    }

    /// Fetches a partition's end offset again if `tail` ends before the store's position. The first
    /// answer may have come from a deposed leader, and trusting it would empty the store. `place` is the
    /// partition's index in the store's mark.
    pub async fn confirm(&mut self, index: usize, place: usize, tail: Tail) -> Result<Tail> {
        let log_id = self.topics.log_id(&tail.partition.topic);
        let mark = self.state.stores[index].mark().filter(|mark| mark.log_id == log_id);
        let reached = mark.and_then(|mark| mark.positions.get(place)).copied().unwrap_or(0);
        if reached <= tail.extent.end {
            return Ok(tail);
        }
        let extent = self.context.app.cluster.extent_reaching(&tail.partition, reached).await?;
        Ok(Tail { extent, ..tail })
    }

    /// Replays `tails`, the partitions of one topic, into a store.
    pub async fn store(
        &mut self,
        index: usize,
        consumer: &dyn Consumer,
        tails: &[Tail],
    ) -> Result<()> {
        let now = self.context.app.now();
        let starts = self.fit(index, tails).await?;
        self.replay(index, consumer, tails, starts).await?;
        let current = tails.iter().all(|tail| tail.end() == tail.extent.end);
        self.state.stores[index].advance_mark(0, None, current.then_some(now));
        Ok(())
    }

    /// Sets a store's mark for `tails`, and returns the position to restore from in each. The store is
    /// emptied first if its data cannot be brought up to date from them.
    pub async fn fit(&mut self, index: usize, tails: &[Tail]) -> Result<Vec<LogPosition>> {
        let Some(Tail { partition: TopicPartition { topic, .. }, .. }) = tails.first() else {
            return Ok(Vec::new());
        };
        let partitions = self.spread().unwrap_or(tails.len() as u32);
        let log_id = self.topics.log_id(topic);
        let is_truncated = self.is_truncated(index, log_id, tails).await?;
        let (store, now) = (&self.state.stores[index], self.context.app.now());
        // A store that is restored from its input has no changelog whose partition count would reveal
        // that the input has grown, so check the count in its mark.
        let fed = store
            .mark()
            .filter(|mark| mark.log_id == log_id && matches!(store.spec().log, Log::Source(_)));
        if let Some(error) = fed.and_then(|mark| self.respread(index, mark)) {
            return Err(error.advise(
                "Its keys have moved. Write the topic's rows again, and delete the state directory",
            ));
        }
        let unfit = unfit(store, log_id, tails, now - self.topics.tombstone_retention(topic))
            .or(is_truncated
                .then_some("that topic has been cut short, and has lost records that it holds"));
        if let Some(reason) = unfit {
            let name = &store.spec().name;
            tracing::warn!("rebuilding the store {name:?} from {topic:?}: {reason}");
            self.context.app.counters.update(|stats| stats.rebuilt_stores += 1);
            self.task.inspect(|&task| local_state::forget_lag(self.context, task));
        }
        // An emptied store is current as of now: if a value that is in the log now is deleted later, the
        // tombstone stays for a whole `delete.retention.ms`.
        let (layout, as_of) = (store.spec().layout.to_string(), now.as_millis());
        let mut mark = Mark { layout, log_id, partitions, as_of, ..Mark::default() };
        match store.mark().filter(|_| unfit.is_none()) {
            Some(kept) => mark = Mark { layout: mark.layout, log_id, partitions, ..kept.clone() },
            None => {
                self.checkpoints.finish(self.state).await?;
                self.state.stores[index].wipe();
            }
        }
        mark.positions
            .extend(tails.iter().skip(mark.positions.len()).map(|tail| tail.extent.start));
        let starts = (0..).map_while(|place| mark.position(place)).collect();
        self.state.stores[index].set_mark(mark);
        Ok(starts)
    }

    /// Whether a partition of the log has lost records that the store has applied.
    async fn is_truncated(&mut self, index: usize, log_id: u128, tails: &[Tail]) -> Result<bool> {
        let mark = self.state.stores[index].mark().filter(|mark| mark.log_id == log_id).cloned();
        for (place, tail) in tails.iter().enumerate() {
            if let Some(position) = mark.as_ref().and_then(|mark| mark.position(place))
                && self.context.app.cluster.truncation(&tail.partition, position).await?.is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The number of tasks over which the keys of this task's stores are spread. `None` for global
    /// stores.
    pub fn spread(&self) -> Option<u32> {
        self.task.map(|task| self.topics.plan.task_count(task.sub_topology as usize))
    }

    /// Returns an error if the store was filled when its keys were spread over a different number of
    /// tasks.
    pub fn respread(&self, index: usize, mark: &Mark) -> Option<Error> {
        let task = self.task.filter(|_| self.spread() != Some(mark.partitions))?;
        let message = format!(
            "the store {:?} was filled from {} partitions, and now {}",
            self.state.stores[index].spec().name,
            mark.partitions,
            crate::topics::plan::list(&self.topics.plan.inputs[task.sub_topology as usize])
        );
        Some(Error::new(ErrorKind::Topic, message))
    }

    /// Replays each of `tails` from its offset in `starts` to its end.
    async fn replay(
        &mut self,
        store: usize,
        consumer: &dyn Consumer,
        tails: &[Tail],
        starts: Vec<LogPosition>,
    ) -> Result<()> {
        let mut replay = Replay::new(self.context, self.task);
        for (place, (tail, position)) in tails.iter().zip(starts).enumerate() {
            let (log, end) = (tail.partition.clone(), tail.end());
            let batches = read_until(consumer, &log, position, end);
            let chunks = batches.map_ok(move |batch| Chunk::new(batch.into(), end));
            replay.add(Cursor::new(store, place, log, position), chunks);
        }
        let lag = |cursor: &Cursor| tails[cursor.place].lag(cursor.position.offset);
        let total_lag = |replay: &Replay<'_>| replay.cursors().iter().map(lag).sum::<u64>();
        let name = &self.state.stores[store].spec().name;
        let mut reporter = Reporter::begin(self.context, name, self.task, total_lag(&replay));
        while let Some(behind) = replay.cursors().iter().position(|cursor| lag(cursor) > 0) {
            let restored = || self.context.app.counters.update(|stats| stats.restored);
            let (restored_before, lag_before) = (restored(), total_lag(&replay));
            let chunk = match timeout(STALL_TIMEOUT, replay.next()).await {
                Ok(chunk) => chunk?,
                // Other restores have advanced, so this one is only waiting for its turn to fetch.
                Err(_) if restored() != restored_before => continue,
                Err(_) => {
                    return Err(stalled(&tails[behind], replay.cursors()[behind].position.offset));
                }
            };
            let records = replay.apply(chunk, &mut Stores::Owned(self.state)).await?;
            self.context.app.counters.update(|stats| stats.restored += records);
            reporter.advance(lag_before - total_lag(&replay), records);
            self.task.inspect(|&task| local_state::note(self.context, task, self.state, false));
            self.checkpoints.keep_within(self.state).await?;
        }
        Ok(())
    }
}

/// The reason why a store has to be rebuilt from the start of its log, if there is one. Compaction may
/// have removed tombstones from before `forgotten`.
fn unfit(
    store: &ByteStore,
    log_id: u128,
    tails: &[Tail],
    forgotten: Timestamp,
) -> Option<&'static str> {
    let mark = store.mark()?;
    let pairs = || mark.positions.iter().zip(tails);
    if store.has_other_layout() {
        Some("it was saved as another kind of store, or with another retention")
    } else if store.has_time_ahead() {
        Some("a record with a wrong date had moved its time ahead of the clock")
    } else if mark.log_id != log_id || mark.positions.len() > tails.len() {
        Some("that is not the topic that it was built from")
    } else if pairs().any(|(position, tail)| !(tail.extent.start..=tail.end()).contains(position)) {
        Some("its position lies outside what it is to hold of that topic")
    } else if pairs().any(|(&position, tail)| position != tail.extent.end) {
        (mark.as_of <= forgotten.as_millis())
            .then_some("it is so old that it may have missed tombstones")
    } else {
        None
    }
}

fn stalled(tail: &Tail, position: i64) -> Error {
    let message =
        format!("a restore has not moved for {STALL_TIMEOUT:?}, short of offset {}", tail.end());
    Error::new(ErrorKind::Unavailable, message)
        .on_partition(&tail.partition)
        .at_offset(position)
        .advise("The broker is down, or a transaction there is open until its timeout")
}
