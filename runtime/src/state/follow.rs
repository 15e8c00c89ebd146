//! Keeps the stores of a standby, or the global stores, up to date by applying new records from their
//! logs.
//!
//! A store's *log* is its changelog, an input topic that serves as one, or a global topic. Its *mark*
//! records the offsets that it has reached there, and when it was last known to be current. A *visit* is a
//! closure, such as a query, that is run on a standby's stores between two batches.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::OptionFuture;
use futures::stream::{self, Stream};
use millbeck_core::{Error, Fetched, TaskId};
use millbeck_processor::task::TimeStatus;
use millbeck_stores::Now;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use crate::base::blocking::thread_gone;
use crate::cluster::{Consumer, Feed, Result};
use crate::state::checkpoint::Checkpoints;
use crate::state::live_tasks::{Role, TaskView};
use crate::state::replay::{Chunk, Cursor, Replay, Stores};
use crate::state::{StateContext, local_state, store_time};

/// How often a standby fetches an input's committed offset, while it waits for the active task to commit.
const COMMIT_INTERVAL: Duration = Duration::from_millis(500);
/// How often a standby fetches the active task's committed time, which limits what its stores may expire.
const BOUND_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Follower<'a> {
    context: &'a Arc<StateContext>,
    /// The standby's task, or `None` for the global stores.
    task: Option<TaskId>,
    replay: Replay<'a>,
}

impl<'a> Follower<'a> {
    pub fn new(context: &'a Arc<StateContext>, task: Option<TaskId>) -> Self {
        Self { context, task, replay: Replay::new(context, task) }
    }

    /// Follows a partition of a changelog or a global topic. Add a store's partitions one after another.
    pub fn add(&mut self, cursor: Cursor, consumer: &dyn Consumer) {
        let batches = consumer.read(cursor.log.clone(), cursor.position);
        self.replay.add(cursor, batches.map_ok(|batch| Chunk::new(batch.into(), i64::MAX)));
    }

    /// Follows a partition of an input topic, but only up to the group's committed offset.
    pub fn add_input(&mut self, cursor: Cursor, consumer: &dyn Consumer) {
        let batches = consumer.read(cursor.log.clone(), cursor.position);
        let chunks = once_committed(self.context.clone(), &cursor, batches);
        self.replay.add(cursor, chunks);
    }

    /// Follows the logs until an error occurs. Cancel safe: dropping the future leaves each store valid,
    /// at some offset of its log.
    pub async fn run(
        mut self,
        mut stores: Stores<'_>,
        checkpoints: &mut Checkpoints,
    ) -> Result<Infallible> {
        let (context, task) = (&**self.context, self.task);
        let mut visits = task.map(|task| context.live_tasks.register(task, Role::Standby));
        let [mut idle_checks, mut time_checks] =
            [checkpoints.idle_check(), BOUND_INTERVAL].map(|period| {
                let mut ticks = interval_at(Instant::now() + period, period);
                ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
                ticks
            });
        loop {
            let caught_up = self.replay.cursors().iter().all(|cursor| cursor.caught_up);
            let is_full = stores.with(context, |state| {
                checkpoints.start_if_due(state);
                task.inspect(|&task| local_state::note(context, task, state, caught_up));
                checkpoints.budget().is_spent(state)
            });
            let may_read = !is_full && !self.replay.cursors().is_empty();
            let visit = OptionFuture::from(visits.as_mut().map(|visits| visits.waiting.recv()));
            tokio::select! {
                () = checkpoints.written() => {
                    stores.with(context, |state| checkpoints.finish_if_written(state))?;
                }
                Some(Some(visit)) = visit => stores.with(context, |state| {
                    let now = Now { wall: context.app.now(), ..Now::default() };
                    visit(TaskView { state, now, inputs: &[], unfinished: false, received: &[], busy_nanos: &[], time: TimeStatus::default() });
                }),
                _ = idle_checks.tick() => self.renew_idle_marks(&mut stores).await?,
                _ = time_checks.tick(), if task.is_some() => if let (Some(task), Stores::Owned(state)) = (task, &mut stores) {
                    let topics = context.app.topics.borrow().clone();
                    store_time::bound_standby(&context.app, &topics, task, state).await?;
                },
                chunk = self.replay.next(), if may_read => self.apply(chunk?, &mut stores).await?,
            }
        }
    }

    async fn apply(&mut self, chunk: Chunk, stores: &mut Stores<'_>) -> Result<()> {
        let store = self.replay.cursors()[chunk.cursor].store;
        let records = self.replay.apply(chunk, stores).await?;
        self.task
            .inspect(|_| self.context.app.counters.update(|stats| stats.replicated += records));
        let caught_up = self.replay.cursors().iter().all(|it| it.store != store || it.caught_up);
        let as_of = caught_up.then(|| self.context.app.now());
        stores.with(self.context, |state| state.stores[store].advance_mark(0, None, as_of));
        Ok(())
    }

    /// Renews the time in the mark of each store that is at the end of its log. Otherwise the store of an
    /// idle log would come to look old enough to have missed tombstones, and would be rebuilt.
    async fn renew_idle_marks(&mut self, stores: &mut Stores<'_>) -> Result<()> {
        for cursors in self.replay.cursors().chunk_by(|one, other| one.store == other.store) {
            let (now, mut current) = (self.context.app.now(), true);
            for Cursor { log, position, caught_up, .. } in cursors {
                current = current
                    && *caught_up
                    && self.context.app.cluster.extent(log).await?.end == position.offset;
            }
            stores.with(self.context, |state| {
                state.stores[cursors[0].store].advance_mark(0, None, current.then_some(now));
            });
        }
        Ok(())
    }
}

/// Holds an input's records back until the active task has committed them. Otherwise, after a takeover,
/// the task would find records in its store that it had yet to process.
fn once_committed(
    context: Arc<StateContext>,
    cursor: &Cursor,
    feed: Feed,
) -> impl Stream<Item = Result<Chunk>> + use<> {
    let input = cursor.log.clone();
    // The stream's state: the feed, the offset yielded so far, the last known committed offset, and a
    // batch of which only a part has been yielded.
    let next = move |(mut feed, given, mut known, held): (Feed, i64, i64, Option<Arc<Fetched>>)| {
        let (context, input) = (context.clone(), input.clone());
        async move {
            let mut pause = Duration::ZERO;
            let fetched = match held {
                Some(fetched) => fetched,
                None => Arc::new(feed.try_next().await?.ok_or_else(thread_gone)?),
            };
            while known <= given && known < fetched.next_offset {
                sleep(std::mem::replace(&mut pause, COMMIT_INTERVAL)).await;
                known = context.app.cluster.committed_offset(&input).await?.unwrap_or(0);
            }
            let held = (known < fetched.next_offset).then(|| fetched.clone());
            let chunk = Chunk::new(fetched, known);
            let end = chunk.end;
            Ok::<_, Error>(Some((chunk, (feed, end, known, held))))
        }
    };
    stream::try_unfold((feed, cursor.position.offset, 0, None), next)
}
