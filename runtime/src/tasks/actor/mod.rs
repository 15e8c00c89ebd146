//! The actor that runs one active task. A `Task` is a synchronous value: its actor feeds it records,
//! commit barriers and the time, and passes its output to the committer.
//!
//! This file has the actor's main loop. `launch` takes the task over and starts the loop, `commit` and
//! `commit_state` are the task's side of a commit, and `timer` wakes the actor for the task's deadlines.
//!
//! - The *committer* owns the producer. It starts a commit by sending each task a *barrier*, and the task
//!   answers by *sealing* its batch: handing over its output, changed keys and offsets.
//! - A *look* asks the broker how far in event time the writers of the task's inputs have got.
//! - A *memo* is a named number that the task commits in its offsets' metadata.
//! - A *visit* is a closure, such as a query, that the actor runs on the task's stores between records.
//! - A *turn* is about half a millisecond of work, after which the actor yields to tokio.
//! - `placements` records which partitions the stores' keys were seen in.

mod commit;
mod commit_state;
mod launch;
mod timer;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt};
use millbeck_core::{TaskId, TopicPartition};
use millbeck_processor::task::{Failure, LookWanted, Task, TaskSettings};
use millbeck_stores::{Load, Now};
use tokio::sync::{mpsc, watch};

use self::commit::Sealed;
use self::commit_state::CommitState;
pub(crate) use self::launch::{OpenStores, RoundResources, run};
use self::timer::timer_stream;
use crate::base::blocking::thread_gone;
use crate::base::pace::Turn;
use crate::base::stop::{StopMode, stop_requested};
use crate::cluster::Feed;
use crate::commit::committer::{ToCommitter, ToTask};
use crate::config::Guarantee;
use crate::group::losses;
use crate::state::checkpoint::{Budget, Checkpoints};
use crate::state::live_tasks::{Role, TaskView};
use crate::state::{StateContext, local_state};
use crate::tasks::event_time::Subscription;
use crate::tasks::rescaled::Rescaled;
use crate::tasks::takeover::{Start, held_since_memo};
use crate::topics::AppContext;

/// The most bytes of output that a task holds while the committer is busy. More would only add latency.
const MOST_OUTPUT: usize = 2 << 20;
const FIRST_LOOK_PATIENCE: Duration = Duration::from_secs(1);

struct Actor {
    resources: Arc<RoundResources>,
    budget: Budget,
    id: TaskId,
    task: Task,
    checkpoints: Checkpoints,
    /// The stream of fetched batches for each input, in the order of `inputs`.
    feeds: Vec<Feed>,
    commands: mpsc::UnboundedReceiver<ToTask>,
    /// Messages that wait for room in the committer's inbox. Output waits in the task instead, so these
    /// are few.
    outbox: VecDeque<ToCommitter>,
    commit: CommitState<Sealed>,
    /// A clone of `TaskContext::unfinished`. Taken when the task has deferred work at its start or as it
    /// seals a commit batch, and released when a commit batch without any is committed.
    unfinished: Option<Arc<()>>,
    /// A clone of `TaskContext::stalled`, held while a serde keeps the task waiting.
    stalled: Option<Arc<()>>,
    /// Each input partition, with its committed offset.
    inputs: Vec<(TopicPartition, i64)>,
    /// Whether output is kept until the commit batch is sealed. Under exactly-once, a task with async calls
    /// may sit a commit out, and must then have no output in that transaction.
    holds_output: bool,
    paused: bool,
    /// Whether the control topic records that the task's inputs have committed offsets. The task takes no
    /// input before that, so that a later loss of its offsets is always noticed.
    is_announced: bool,
}

impl Actor {
    async fn run(
        resources: Arc<RoundResources>,
        id: TaskId,
        OpenStores { state, checkpoints, latest }: OpenStores,
        starts: Vec<Start>,
        stop_mode: watch::Receiver<StopMode>,
    ) -> (OpenStores, bool) {
        let graph =
            resources.context.app.topology.sub_topologies()[id.sub_topology as usize].clone();
        let AppContext { config, topology, .. } = &*resources.context.app;
        let StateContext { globals, placements, .. } = &*resources.context.stores;
        let max_timestamp_lead =
            resources.topics.max_timestamp_lead(topology, config, id.sub_topology);
        let settings = TaskSettings {
            max_timestamp_lead,
            placements: placements.clone(),
            ..config.task.clone()
        };
        let topic_ids = losses::topics::memos(&graph, config, &resources.topics);
        let moved = starts.iter().flat_map(|start| start.constant_memos.clone());
        let rescaled = Rescaled::of(&graph, &starts);
        let constant = held_since_memo(&state).into_iter().chain(rescaled.map(Rescaled::memo));
        let constant = constant.chain(topic_ids).chain(moved).collect();
        let mut task = Task::new(graph.clone(), id, settings, state, globals.clone());
        task.commit_also(constant);
        task.identify_writers(resources.writers);
        let inputs = starts.iter().map(|it| (it.partition.clone(), it.position.offset)).collect();
        let holds_output =
            task.makes_calls() && resources.context.app.config.guarantee == Guarantee::ExactlyOnce;
        let mut feeds = Vec::new();
        for Start { source, interleaved, partition, partitions, position, memos, .. } in starts {
            task.load_memos(memos);
            task.add_input(
                &graph.sources[source],
                (partition.clone(), partitions),
                position,
                interleaved,
            );
            let feed = resources.input.read(partition.clone(), position.in_log());
            let is_checked = graph.sources[source].subscription.repartition().is_none()
                && !config.task.partitioners.is_custom(&partition.topic);
            feeds.push(match rescaled.filter(|_| is_checked) {
                Some(rescaled) => {
                    rescaled.check(feed, &graph.sources[source], partition, partitions)
                }
                None => feed,
            });
        }
        let (link, commands) = mpsc::unbounded_channel();
        let has_timed_readers = task.has_timed_readers();
        let changelogs = task.state().stores.iter().filter_map(|store| {
            Some((store.spec().changelog()?.clone(), store.mark()?.position(0)?))
        });
        let changelogs = changelogs.collect();
        let mut outbox = VecDeque::from([ToCommitter::Attach {
            task: id,
            commands: link,
            has_timed_readers,
            changelogs,
        }]);
        // Commit at once: until then, only this process knows which offsets the `latest` reset policy
        // chose.
        outbox.extend((!latest.is_empty()).then_some(ToCommitter::CommitWanted));
        let mut actor = Self {
            budget: checkpoints.budget(),
            resources,
            id,
            task,
            checkpoints,
            feeds,
            commands,
            outbox,
            commit: CommitState::new(tokio::time::Instant::now()),
            unfinished: None,
            stalled: None,
            inputs,
            holds_output,
            paused: false,
            is_announced: false,
        };

        if let Err(failure) = actor.work(stop_mode).await {
            let _ = actor.resources.failures.send((id, failure));
        }
        // Wait for the outcome of a commit in flight. It may still succeed, and a store without a
        // changelog has no other copy of those writes.
        actor.outbox.clear();
        while actor.commit.is_sealed()
            && let Some(command) = actor.commands.recv().await
        {
            if let ToTask::Committed(ends) = command {
                actor.committed(ends.as_deref());
            }
        }
        actor.publish_counts();
        (
            OpenStores { state: actor.task.close(), checkpoints: actor.checkpoints, latest },
            actor.commit.is_stopped(),
        )
    }

    /// The main loop. Runs until the committer closes its channel or the task fails.
    async fn work(&mut self, stop_mode: watch::Receiver<StopMode>) -> Result<(), Failure> {
        local_state::note(&self.resources.context.stores, self.id, self.task.state(), true);
        self.task.init(self.resources.context.app.now())?;
        self.note_unfinished();
        let mut looks = self.subscribe_to_looks().await;
        let mut visits = self.resources.context.stores.live_tasks.register(self.id, Role::Active);
        let context = self.resources.context.clone();
        let (deadline, deadlines) = watch::channel(None);
        let mut timer = std::pin::pin!(timer_stream(&context.app, deadlines));
        let mut dismissed = std::pin::pin!(stop_requested(stop_mode, StopMode::Finish));
        let mut pauses = self.resources.context.pauses.subscribe();
        let inputs = self.inputs.iter().map(|(at, _)| at.clone()).collect();
        let topics = self.resources.topics.clone();
        let mut announced =
            std::pin::pin!(losses::offsets::announced(&context.group, &topics, inputs));
        self.is_announced = announced.as_mut().now_or_never().is_some();
        self.outbox.extend((!self.is_announced).then_some(ToCommitter::CommitWanted));
        let (mut more, pace) = (true, self.resources.context.stores.pace.share());
        self.paused = pauses.borrow_and_update().covers(self.id);
        loop {
            let open = self.takes_input();
            if let Some(looks) = &mut looks {
                looks.want(if self.paused { LookWanted::No } else { self.task.look_wanted() });
            }
            let next_look = OptionFuture::from(looks.as_mut().map(|looks| looks.findings.recv()));
            let next_deadline = self.task.next_deadline().filter(|_| open);
            deadline.send_if_modified(|deadline| {
                std::mem::replace(deadline, next_deadline) != next_deadline
            });
            let has_output = self.task.output_bytes() > 0 && !self.holds_output;
            let to_send = !self.outbox.is_empty() || (!self.commit.is_sealed() && has_output);
            let alarm = self.commit.alarm(self.task.has_calls());
            tokio::select! {
                biased;
                command = self.commands.recv() => match command {
                    Some(ToTask::Barrier { last }) => self.meet_barrier(last),
                    Some(ToTask::EarlyBarrier) => self.meet_early_barrier(),
                    Some(ToTask::Committed(ends)) => {
                        Self::commit_in_turns(self.task.state_mut(), &pace).await;
                        self.committed(ends.as_deref());
                    }
                    None => return Ok(()),
                },
                () = &mut dismissed, if !self.commit.is_finishing() => self.finish(),
                () = &mut announced, if !self.is_announced => self.is_announced = true,
                Ok(()) = pauses.changed() => self.paused = pauses.borrow_and_update().covers(self.id),
                permit = self.resources.committer.clone().reserve_owned(), if to_send => {
                    let Ok(permit) = permit else { return Ok(()) };
                    let message = self.outbox.pop_front();
                    permit.send(message.unwrap_or_else(|| ToCommitter::Output(self.id, self.task.take_output())));
                }
                () = self.checkpoints.written() => self.checkpoints.finish(self.task.state_mut()).await?,
                Some(visit) = visits.waiting.recv() => {
                    let now = Now { wall: self.resources.context.app.now(), ..self.task.clocks() };
                    let (state, unfinished) = (self.task.state(), self.unfinished.is_some());
                    let (received, time) = (self.task.received(), self.task.time_status());
                    let (inputs, busy_nanos) = (&self.inputs, self.task.busy_nanos());
                    visit(TaskView { state, now, inputs, unfinished, received, busy_nanos, time });
                }
                Some(Some(look)) = next_look, if !self.paused => self.task.take_look(&look),
                () = std::future::ready(()), if (more && open) || self.commit.is_releasing_caches() => {}
                fed = poll_fn(|cx| Self::poll_work(&mut self.feeds, &mut self.task, open, cx)), if !self.commit.is_stopped() => fed?,
                Some(()) = OptionFuture::from(alarm.map(tokio::time::sleep_until)) => {}
                _ = timer.next() => {}
            }
            // While commits follow each other with no gap, a command is always ready, and would starve the looks.
            if let Some(looks) = looks.as_mut().filter(|_| !self.paused) {
                while let Ok(look) = looks.findings.try_recv() {
                    self.task.take_look(&look);
                }
            }
            let turn = pace.turn().await;
            self.budget = self.checkpoints.budget();
            self.task.set_beside_old_version(*context.group.has_old_version.borrow());
            more = !self.commit.is_stopped() && self.slice(&turn).await?;
            self.answer_barrier()?;
            self.relieve_pressure();
            turn.end().await;
        }
    }

    /// Subscribes to looks (see `event_time`), if the task uses them. Waits briefly for a first look
    /// before the task counts as running, so that the next look can tell which records are new.
    async fn subscribe_to_looks(&mut self) -> Option<Subscription> {
        let mut looks = self.task.uses_looks().then(|| self.resources.looks.subscribe(self.id))?;
        looks.want(LookWanted::Now);
        if let Ok(Some(look)) =
            tokio::time::timeout(FIRST_LOOK_PATIENCE, looks.findings.recv()).await
        {
            self.task.take_look(&look);
        }
        Some(looks)
    }

    fn takes_input(&self) -> bool {
        self.takes_input_within(self.budget.left_for_open(self.task.state()))
    }

    /// As `takes_input`, if the stores' new writes may come to `writes`.
    fn takes_input_within(&self, writes: Load) -> bool {
        self.commit.takes_input() && !self.paused && self.is_announced && self.has_room(writes)
    }

    /// Whether there is memory for another record, if the stores' new writes may come to `writes`.
    #[inline(always)]
    fn has_room(&self, writes: Load) -> bool {
        let most = if self.task.makes_calls() { usize::MAX } else { MOST_OUTPUT };
        self.task.has_room()
            && self.task.output_bytes() + self.task.held_bytes()
                < self.budget.output_bytes.min(most)
            && !self.task.state().open_load().reaches(writes, 1)
    }

    /// Polls the task's async calls and, if the task is `open` to input, offers a fetched batch to each
    /// input that has run out of records. Returns `Ready` if the task now has something to do.
    fn poll_work(
        feeds: &mut [Feed],
        task: &mut Task,
        open: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Failure>> {
        let mut fed = task.poll_calls(cx).map(Ok);
        for (input, feed) in feeds.iter_mut().enumerate() {
            if open
                && task.is_hungry(input)
                && let Poll::Ready(fetched) = feed.poll_next_unpin(cx)
            {
                let fetched = fetched.unwrap_or_else(|| Err(thread_gone()));
                task.offer(input, fetched.map_err(|error| error.in_task(task.id()))?);
                fed = Poll::Ready(Ok(()));
            }
        }
        fed
    }

    /// Gives the task whatever has arrived for it and, if it is `open` to input, the time.
    async fn refill(&mut self, open: bool) -> Result<(), Failure> {
        let polled =
            poll_fn(|cx| Poll::Ready(Self::poll_work(&mut self.feeds, &mut self.task, open, cx)));
        if let Poll::Ready(Err(failure)) = polled.await {
            return Err(failure);
        }
        if open {
            self.task.advance_to(self.resources.context.app.now())?;
        }
        Ok(())
    }

    /// Processes records until `turn` is over, and returns whether the task has more to do.
    async fn slice(&mut self, turn: &Turn<'_>) -> Result<bool, Failure> {
        let writes = self.budget.left_for_open(self.task.state());
        let open = self.takes_input_within(writes);
        // Poll first: an input that had caught up may have new records, with earlier timestamps than
        // those of the other inputs.
        self.refill(open).await?;
        let (mut steps, mut hungry) = (0_u32, self.task.hungry_inputs());
        let more = loop {
            // Records queued behind async calls are delivered even while input is held back, because a
            // commit waits for them.
            if !(open && self.has_room(writes)) {
                if !self.task.release()? {
                    break true;
                }
            } else if !self.task.step()? {
                break false;
            }
            // An input has just run out. Poll its feed before taking a record from another input, to keep
            // timestamp order.
            if self.task.hungry_inputs() > hungry {
                self.refill(open && self.has_room(writes)).await?;
                if self.task.hungry_inputs() > hungry || !self.has_room(writes) {
                    break true;
                }
                hungry = self.task.hungry_inputs();
            }
            // Reading the clock costs as much as a cheap record, so after the first 32 steps it is read
            // only at every 32nd.
            steps += 1;
            if (steps < 32 || steps.is_multiple_of(32)) && turn.is_over() {
                break true;
            }
        };
        self.publish_counts();
        self.stalled = self.task.is_stalled().then(|| self.resources.context.stalled.clone());
        Ok(more)
    }

    fn publish_counts(&mut self) {
        let counts = self.task.take_counts();
        self.resources.context.app.counters.update(|stats| {
            stats.processed += counts.processed;
            stats.skipped += counts.skipped;
            stats.dead_letters += counts.dead_letters;
            stats.dropped += counts.dropped;
        });
    }
}
