//! One task's actor. It only moves messages and time: the work is the task's.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::OptionFuture;
use futures::{Stream, StreamExt, stream};
use millbeck_core::{TaskId, Timestamp, TopicPartition};
use millbeck_processor::task::{Failure, Position, Task};
use millbeck_stores::{Log, Now, TaskState};
use tokio::sync::{mpsc, watch};

use crate::blocking::thread_gone;
use crate::checkpoint::{Budget, Checkpoints};
use crate::cluster::{Consumer, Feed};
use crate::config::Guarantee;
use crate::copies;
use crate::instance::Instance;
use crate::meters;
use crate::pace::{Pace, Turn};
use crate::registry::Sight;
use crate::restore::Restore;
use crate::round::{Order, Role, ordered};
use crate::takeover::{Latest, Start, Takeover};
use crate::topics::Topics;
use crate::writer::{ToTask, ToWriter};

/// A long wait for a deadline is cut into these, in case the system's clock is set meanwhile.
const LONGEST_NAP: Duration = Duration::from_secs(1);

/// More output than this, held while the writer is busy, would only add latency.
const MOST_OUTPUT: usize = 2 << 20;
/// How long a commit waits for a task's calls. No more than a quarter of the shortest transaction.
const CALL_PATIENCE: Duration = Duration::from_millis(250);

/// The rows that a cache releases, or that a commit moves on, in one turn.
const SLICE_ROWS: usize = 2000;
/// After this many turns a cache releases the rest in one, which finds a callback that keeps causing more.
const MOST_RELEASES: usize = 1000;

/// A task's stores and file, which stay with the instance from one round to the next.
pub(crate) struct Local {
    pub state: TaskState,
    pub checkpoints: Checkpoints,
    pub latest: Latest,
}

/// What the actors and standbys of one round have in common.
pub(crate) struct Stage {
    pub instance: Arc<Instance>,
    pub topics: Arc<Topics>,
    pub input: Arc<dyn Consumer>,
    pub changelogs: Arc<dyn Consumer>,
    pub writer: mpsc::Sender<ToWriter>,
    /// Each reports at most once.
    pub failures: mpsc::UnboundedSender<(TaskId, Failure)>,
}

/// Takes the task over, after its pause if it is being restarted, and runs it until it is ordered to
/// finish, the writer ends, or it fails. Tells whether all that it did is known to be committed.
pub(crate) async fn run(
    stage: Arc<Stage>,
    id: TaskId,
    mut local: Local,
    orders: watch::Receiver<Order>,
    not_before: Option<tokio::time::Instant>,
) -> (Local, bool) {
    let Local { state, checkpoints, latest } = &mut local;
    let (instance, topics) = (&*stage.instance, &*stage.topics);
    let takeover = async {
        if let Some(restart) = not_before {
            tokio::time::sleep_until(restart).await;
            // If the task fails again, the others lose only what they do from now on.
            instance.commit_wanted.notify_one();
        }
        let restore = Restore { instance, topics, task: Some(id), state, checkpoints };
        let (changelogs, inputs) = (&*stage.changelogs, &*stage.input);
        Takeover { task: id, restore, changelogs, inputs, latest }.run().await
    };
    let starts = tokio::select! {
        biased;
        () = ordered(orders.clone(), Order::Finish) => return (local, true),
        starts = takeover => starts,
    };
    match starts {
        Ok(starts) => Actor::run(stage, id, local, starts, orders).await,
        Err(error) => {
            let _ = stage.failures.send((id, error.in_task(id).into()));
            (local, false)
        }
    }
}

struct Sealed {
    at: Timestamp,
    positions: Vec<(TopicPartition, Position)>,
    caught_up: Vec<TopicPartition>,
    unfinished: bool,
    last: bool,
}

struct Actor {
    stage: Arc<Stage>,
    budget: Budget,
    id: TaskId,
    task: Task,
    checkpoints: Checkpoints,
    feeds: Vec<Feed>,
    commands: mpsc::UnboundedReceiver<ToTask>,
    /// Messages that the writer has had no room for. Output waits in the task, so these are few.
    outbox: VecDeque<ToWriter>,
    /// The epoch whose commit is in flight.
    sealed: Option<Sealed>,
    /// Held from the seal of an epoch that has put work off, to the commit of one that has not.
    unfinished: Option<Arc<()>>,
    asked_for_commit: bool,
    /// The committed offsets.
    inputs: Vec<(TopicPartition, i64)>,
    /// A task that may sit a commit out can have no output in that transaction.
    holds_output: bool,
    paused: bool,
    /// When the barrier that it has yet to answer can wait no longer.
    barrier: Option<tokio::time::Instant>,
    /// The slices that its caches have released since then.
    releases: usize,
    /// It takes no input until its calls have ended and it has sealed.
    draining: bool,
    /// Its next epoch is its last, and this is when it gives its calls up instead.
    finishing: Option<tokio::time::Instant>,
    /// Nothing that it did is in doubt, and it does no more.
    settled: bool,
}

impl Actor {
    async fn run(
        stage: Arc<Stage>,
        id: TaskId,
        Local { state, checkpoints, latest }: Local,
        starts: Vec<Start>,
        orders: watch::Receiver<Order>,
    ) -> (Local, bool) {
        let graph = stage.instance.topology.sub_topologies()[id.sub_topology as usize].clone();
        let (settings, globals) =
            (stage.instance.config.task.clone(), stage.instance.globals.clone());
        let mut task = Task::new(graph.clone(), id, settings, state, globals);
        let inputs = starts.iter().map(|it| (it.partition.clone(), it.position.offset)).collect();
        let holds_output =
            task.makes_calls() && stage.instance.config.guarantee == Guarantee::ExactlyOnce;
        let mut feeds = Vec::new();
        for Start { source, partition, position, memos } in starts {
            task.load_memos(memos);
            task.add_input(&graph.sources[source], partition.clone(), position);
            feeds.push(stage.input.read(partition, position.offset));
        }
        let (link, commands) = mpsc::unbounded_channel();
        let mut outbox = VecDeque::from([ToWriter::Attach(id, link)]);
        // Until it is committed, only this process knows where `latest` started.
        outbox.extend((!latest.is_empty()).then_some(ToWriter::CommitWanted));
        let mut actor = Self {
            budget: checkpoints.budget(),
            stage,
            id,
            task,
            checkpoints,
            feeds,
            commands,
            outbox,
            sealed: None,
            unfinished: None,
            asked_for_commit: false,
            inputs,
            holds_output,
            paused: false,
            barrier: None,
            releases: 0,
            draining: false,
            finishing: None,
            settled: false,
        };

        if let Err(failure) = actor.work(orders).await {
            let _ = actor.stage.failures.send((id, failure));
        }
        // The commit in flight may still succeed, and a store with no changelog has no other copy of it.
        actor.outbox.clear();
        while actor.sealed.is_some()
            && let Some(command) = actor.commands.recv().await
        {
            if let ToTask::Committed(ends) = command {
                actor.committed(ends.as_deref());
            }
        }
        actor.publish_counts();
        (Local { state: actor.task.close(), checkpoints: actor.checkpoints, latest }, actor.settled)
    }

    async fn work(&mut self, orders: watch::Receiver<Order>) -> Result<(), Failure> {
        copies::note(&self.stage.instance, self.id, self.task.state(), true);
        self.task.init(self.stage.instance.now())?;
        self.note_unfinished();
        let mut visits = self.stage.instance.registry.register(self.id, Role::Active);
        let instance = self.stage.instance.clone();
        let (deadline, deadlines) = watch::channel(None);
        let mut timer = std::pin::pin!(timer_stream(&instance, deadlines));
        let mut dismissed = std::pin::pin!(ordered(orders, Order::Finish));
        let mut paused = self.stage.instance.paused.subscribe();
        let (mut more, pace) = (true, self.stage.instance.pace.share());
        self.paused = *paused.borrow_and_update();
        loop {
            let open = self.takes_input();
            let next_deadline = self.task.next_deadline().filter(|_| open);
            deadline.send_if_modified(|deadline| {
                std::mem::replace(deadline, next_deadline) != next_deadline
            });
            let has_output = self.task.output_bytes() > 0 && !self.holds_output;
            let to_send = !self.outbox.is_empty() || (self.sealed.is_none() && has_output);
            let give_up = self
                .finishing
                .filter(|_| self.task.has_calls() && !self.asked_for_commit && !self.settled);
            let alarm = self.barrier.or(give_up);
            tokio::select! {
                biased;
                command = self.commands.recv() => match command {
                    Some(ToTask::Barrier { last }) => self.meet_barrier(last),
                    Some(ToTask::Committed(ends)) => {
                        Self::commit_in_turns(self.task.state_mut(), &pace).await;
                        self.committed(ends.as_deref());
                    }
                    None => return Ok(()),
                },
                () = &mut dismissed, if self.finishing.is_none() => self.finish(),
                Ok(()) = paused.changed() => self.paused = *paused.borrow_and_update(),
                permit = self.stage.writer.clone().reserve_owned(), if to_send => {
                    let Ok(permit) = permit else { return Ok(()) };
                    let message = self.outbox.pop_front();
                    permit.send(message.unwrap_or_else(|| ToWriter::Output(self.id, self.task.take_output())));
                }
                () = self.checkpoints.written() => self.checkpoints.finish(self.task.state_mut()).await?,
                Some(visit) = visits.waiting.recv() => {
                    let now = Now { wall: self.stage.instance.now(), ..self.task.clocks() };
                    let (state, unfinished) = (self.task.state(), self.unfinished.is_some());
                    visit(Sight { state, now, inputs: &self.inputs, unfinished, received: self.task.received() });
                }
                () = std::future::ready(()), if (more && open) || self.releases > 0 => {}
                fed = poll_fn(|cx| Self::poll_work(&mut self.feeds, &mut self.task, open, cx)), if !self.settled => fed?,
                Some(()) = OptionFuture::from(alarm.map(tokio::time::sleep_until)) => {}
                _ = timer.next() => {}
            }
            let turn = pace.turn().await;
            self.budget = self.checkpoints.budget();
            more = !self.settled && self.slice(&turn).await?;
            self.answer_barrier()?;
            self.relieve_pressure();
            turn.end().await;
        }
    }

    #[inline]
    fn takes_input(&self) -> bool {
        let most = if self.task.makes_calls() { usize::MAX } else { MOST_OUTPUT };
        !(self.draining || self.paused)
            && self.task.has_room()
            && self.task.output_bytes() + self.task.held_bytes()
                < self.budget.output_bytes.min(most)
            && !self.budget.is_spent(self.task.state())
    }

    /// Lets the calls run, and if the task is `open` gives each hungry input what its feed has. Ready
    /// if that has given it something to do.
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

    /// Processes for about one slice, and tells whether the task could have gone on.
    async fn slice(&mut self, turn: &Turn<'_>) -> Result<bool, Failure> {
        let open = self.takes_input();
        // An input that had caught up may have records by now, with earlier timestamps than the others'.
        let polled =
            poll_fn(|cx| Poll::Ready(Self::poll_work(&mut self.feeds, &mut self.task, open, cx)));
        if let Poll::Ready(Err(failure)) = polled.await {
            return Err(failure);
        }
        if open {
            self.task.advance_to(self.stage.instance.now())?;
        }
        let (mut steps, hungry) = (0_u32, self.task.hungry_inputs());
        let more = loop {
            // What calls hold up is handed on whatever the pressure, since a commit waits for it.
            if !(open && self.takes_input()) {
                if !self.task.release()? {
                    break true;
                }
            } else if !self.task.step()? {
                break false;
            }
            // An input that has just run out gets its next records before any other is preferred.
            if self.task.hungry_inputs() > hungry {
                break true;
            }
            // Reading the clock costs as much as a cheap record, so only slow records each pay for it.
            steps += 1;
            if (steps < 32 || steps.is_multiple_of(32)) && turn.is_over() {
                break true;
            }
        };
        self.publish_counts();
        Ok(more)
    }

    fn relieve_pressure(&mut self) {
        let wanted = if self.draining {
            self.barrier.is_none() && !self.settled && (!self.task.has_calls() || self.gives_up())
        } else {
            self.task.commit_requested()
                || self.budget.wants_commit(self.task.state())
                || (self.holds_output && self.task.output_bytes() * 2 >= self.budget.output_bytes)
        };
        if wanted && !self.asked_for_commit && self.sealed.is_none() {
            self.asked_for_commit = true;
            self.outbox.push_back(ToWriter::CommitWanted);
        }
        self.checkpoints.start_if_due(self.task.state_mut());
    }

    fn note_unfinished(&mut self) -> bool {
        if self.task.is_unfinished() {
            self.unfinished = Some(self.stage.instance.unfinished.clone());
        }
        self.task.is_unfinished()
    }

    fn finish(&mut self) {
        let give_up = tokio::time::Instant::now() + self.stage.instance.config.close_timeout / 3;
        (self.draining, self.finishing) = (true, self.finishing.or(Some(give_up)));
    }

    fn gives_up(&self) -> bool {
        self.finishing.is_some_and(|give_up| give_up <= tokio::time::Instant::now())
    }

    /// Calls that have held one commit up do not hold up the next.
    fn meet_barrier(&mut self, last: bool) {
        let patience = if self.draining { Duration::ZERO } else { CALL_PATIENCE };
        (self.draining, self.barrier) = (true, Some(tokio::time::Instant::now() + patience));
        if last {
            self.finish();
        }
    }

    fn answer_barrier(&mut self) -> Result<(), Failure> {
        let Some(deadline) = self.barrier else { return Ok(()) };
        if !self.task.has_calls()
            && self.releases < MOST_RELEASES
            && !self.task.release_caches(SLICE_ROWS)?
        {
            self.releases += 1;
            return Ok(());
        }
        self.releases = 0;
        let (epoch, mut last) = (self.task.seal()?, self.finishing.is_some());
        match &epoch {
            Some(epoch) => {
                self.draining = last;
                self.sealed = Some(Sealed {
                    at: self.stage.instance.now(),
                    positions: epoch.positions.clone(),
                    caught_up: self.task.caught_up_inputs().cloned().collect(),
                    unfinished: self.note_unfinished(),
                    last,
                });
            }
            None if tokio::time::Instant::now() < deadline => return Ok(()),
            None if self.gives_up() => {
                tracing::warn!(
                    "dropping calls that have not ended; their records will be processed again"
                );
                self.settled = true;
            }
            None => last = false,
        }
        self.outbox.push_back(ToWriter::Sealed { task: self.id, epoch, last });
        (self.asked_for_commit, self.barrier) = (false, None);
        Ok(())
    }

    async fn commit_in_turns(state: &mut TaskState, pace: &Pace) {
        for store in &mut state.stores {
            let mut more = true;
            while more {
                let turn = pace.turn().await;
                more = store.commit_rows(SLICE_ROWS);
                turn.end().await;
            }
        }
    }

    fn committed(&mut self, ends: Option<&HashMap<TopicPartition, i64>>) {
        let Some(Sealed { at, positions, caught_up, unfinished, last }) = self.sealed.take() else {
            return;
        };
        self.settled = last;
        for ((_, committed), (_, position)) in self.inputs.iter_mut().zip(&positions) {
            let moved = std::mem::replace(committed, position.offset) != position.offset;
            if let Some(newest) = position.partition_time.filter(|_| moved) {
                meters::note_latency(&self.stage.instance, self.stage.instance.now().since(newest));
            }
        }
        self.unfinished.take_if(|_| !unfinished);
        for store in &mut self.task.state_mut().stores {
            store.commit();
            // The broker's answer proves that nobody else has written the changelog meanwhile.
            let Some(ends) = ends else { continue };
            let (position, current) = match &store.spec().log {
                Log::Changelog(changelog) => (ends.get(changelog).copied(), true),
                Log::Source(source) => {
                    let input = positions.iter().find(|(input, _)| input == source);
                    (input.map(|(_, position)| position.offset), caught_up.contains(source))
                }
                Log::None | Log::Global(_) => continue,
            };
            store.advance_mark(0, position, current.then_some(at));
        }
        if ends.is_some() {
            copies::note(&self.stage.instance, self.id, self.task.state(), true);
        }
    }

    fn publish_counts(&mut self) {
        let counts = self.task.take_counts();
        self.stage.instance.count(|stats| {
            stats.processed += counts.processed;
            stats.skipped += counts.skipped;
            stats.dead_letters += counts.dead_letters;
            stats.dropped += counts.dropped;
        });
    }
}

/// The wall clock's side of the task's timetable: yields each time that the latest deadline is due.
fn timer_stream(
    instance: &Instance,
    deadlines: watch::Receiver<Option<Timestamp>>,
) -> impl Stream<Item = ()> {
    stream::unfold(deadlines, move |mut deadlines| async move {
        loop {
            let nap =
                deadlines.borrow_and_update().map(|due| due.since(instance.now()).min(LONGEST_NAP));
            tokio::select! {
                () = tokio::time::sleep(nap.unwrap_or_default()), if nap.is_some() => return Some(((), deadlines)),
                changed = deadlines.changed() => changed.ok()?,
            }
        }
    })
}
