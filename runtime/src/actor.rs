//! One task's actor. It only moves messages and time: the work is the task's.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, stream};
use millbeck_core::{TaskId, Timestamp, TopicPartition};
use millbeck_processor::task::{Failure, Position, Task};
use millbeck_stores::{Log, Now, TaskState};
use tokio::sync::{mpsc, watch};

use crate::blocking::thread_gone;
use crate::checkpoint::{Budget, Checkpoints};
use crate::cluster::{Consumer, Feed};
use crate::copies;
use crate::instance::Instance;
use crate::query::Query;
use crate::restore::Restore;
use crate::round::{Order, ordered};
use crate::takeover::{Latest, Start, Takeover};
use crate::topics::Topics;
use crate::writer::{ToTask, ToWriter};

/// How long an actor works before it lets the runtime's other tasks run.
const SLICE: Duration = Duration::from_millis(1);
/// A long wait for a deadline is cut into these, in case the system's clock is set meanwhile.
const LONGEST_NAP: Duration = Duration::from_secs(1);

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
    paused: bool,
    /// It takes no more input, and its next epoch is its last.
    finishing: bool,
    /// That one has been committed.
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
            paused: false,
            finishing: false,
            settled: false,
        };

        if let Err(failure) = actor.work(orders).await {
            let _ = actor.stage.failures.send((id, failure));
        }
        actor.stage.instance.registry.unregister(id);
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
        self.task.init(Timestamp::now())?;
        self.note_unfinished();
        let mut queries: mpsc::Receiver<Query> = self.stage.instance.registry.register(self.id);
        let (deadline, deadlines) = watch::channel(None);
        let mut timer = std::pin::pin!(timer_stream(deadlines));
        let mut dismissed = std::pin::pin!(ordered(orders, Order::Finish));
        let mut paused = self.stage.instance.paused.subscribe();
        let (mut more, mut worked) = (true, Duration::ZERO);
        self.paused = *paused.borrow_and_update();
        loop {
            let open = self.takes_input();
            let next_deadline = self.task.next_deadline().filter(|_| open);
            deadline.send_if_modified(|deadline| {
                std::mem::replace(deadline, next_deadline) != next_deadline
            });
            let to_send =
                !self.outbox.is_empty() || (self.sealed.is_none() && self.task.output_bytes() > 0);
            tokio::select! {
                biased;
                command = self.commands.recv() => match command {
                    Some(ToTask::Barrier { last }) => self.seal(last)?,
                    Some(ToTask::Committed(ends)) => self.committed(ends.as_deref()),
                    None => return Ok(()),
                },
                () = &mut dismissed, if !self.finishing => self.finishing = true,
                Ok(()) = paused.changed() => self.paused = *paused.borrow_and_update(),
                permit = self.stage.writer.clone().reserve_owned(), if to_send => {
                    let Ok(permit) = permit else { return Ok(()) };
                    let message = self.outbox.pop_front();
                    permit.send(message.unwrap_or_else(|| ToWriter::Output(self.id, self.task.take_output())));
                }
                () = self.checkpoints.written() => self.checkpoints.finish(self.task.state_mut()).await?,
                Some(query) = queries.recv() => query(self.task.state(), Now { wall: Timestamp::now(), ..self.task.clocks() }),
                () = std::future::ready(()), if more && open => {}
                fed = poll_fn(|cx| Self::poll_feeds(&mut self.feeds, &mut self.task, cx)), if open => fed?,
                _ = timer.next() => {}
            }
            let began = Instant::now();
            self.budget = self.checkpoints.budget();
            more = !self.takes_input() || self.slice(began).await?;
            self.relieve_pressure();
            worked += began.elapsed();
            if worked >= SLICE {
                worked = Duration::ZERO;
                tokio::task::yield_now().await;
            }
        }
    }

    #[inline]
    fn takes_input(&self) -> bool {
        !(self.finishing || self.paused)
            && self.task.output_bytes() < self.budget.output_bytes
            && !self.budget.is_spent(self.task.state())
    }

    /// Gives each hungry input what its feed has. Ready if any got something.
    fn poll_feeds(
        feeds: &mut [Feed],
        task: &mut Task,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Failure>> {
        let mut fed = Poll::Pending;
        for (input, feed) in feeds.iter_mut().enumerate() {
            if task.is_hungry(input)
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
    async fn slice(&mut self, began: Instant) -> Result<bool, Failure> {
        // An input that had caught up may have records by now, with earlier timestamps than the others'.
        if let Poll::Ready(Err(failure)) =
            poll_fn(|cx| Poll::Ready(Self::poll_feeds(&mut self.feeds, &mut self.task, cx))).await
        {
            return Err(failure);
        }
        self.task.advance_to(Timestamp::now())?;
        let (mut steps, hungry) = (0_u32, self.task.hungry_inputs());
        let more = loop {
            if !self.takes_input() {
                break true;
            }
            if !self.task.step()? {
                break false;
            }
            // An input that has just run out gets its next records before any other is preferred.
            if self.task.hungry_inputs() > hungry {
                break true;
            }
            // Reading the clock costs as much as a cheap record, so only slow records each pay for it.
            steps += 1;
            if (steps < 32 || steps.is_multiple_of(32)) && began.elapsed() >= SLICE {
                break true;
            }
        };
        self.publish_counts();
        Ok(more)
    }

    fn relieve_pressure(&mut self) {
        let wanted = self.task.commit_requested()
            || self.budget.wants_commit(self.task.state())
            || (self.finishing && !self.settled);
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

    fn seal(&mut self, last: bool) -> Result<(), Failure> {
        let (epoch, last) = (self.task.seal()?, last || self.finishing);
        self.sealed = Some(Sealed {
            at: Timestamp::now(),
            positions: epoch.positions.clone(),
            caught_up: self.task.caught_up_inputs().cloned().collect(),
            unfinished: self.note_unfinished(),
            last,
        });
        self.outbox.push_back(ToWriter::Sealed { task: self.id, epoch, last });
        (self.asked_for_commit, self.finishing) = (false, last);
        Ok(())
    }

    fn committed(&mut self, ends: Option<&HashMap<TopicPartition, i64>>) {
        let Some(Sealed { at, positions, caught_up, unfinished, last }) = self.sealed.take() else {
            return;
        };
        self.settled = last;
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
            stats.dropped += counts.dropped;
        });
    }
}

/// The wall clock's side of the task's timetable: yields each time that the latest deadline is due.
fn timer_stream(deadlines: watch::Receiver<Option<Timestamp>>) -> impl Stream<Item = ()> {
    stream::unfold(deadlines, |mut deadlines| async {
        loop {
            let nap = deadlines
                .borrow_and_update()
                .map(|due| due.since(Timestamp::now()).min(LONGEST_NAP));
            tokio::select! {
                () = tokio::time::sleep(nap.unwrap_or_default()), if nap.is_some() => return Some(((), deadlines)),
                changed = deadlines.changed() => changed.ok()?,
            }
        }
    })
}
