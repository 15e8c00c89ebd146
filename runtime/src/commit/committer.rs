//! The `Committer`: the one actor that owns the producer and runs the commit protocol.
//!
//! At each commit the committer sends every task a *barrier*. The task answers by *sealing* its *commit
//! batch*, the work since its last commit: it hands over its changed keys and its offsets. The task then goes
//! straight on processing, but holds back new output until it hears that the commit is done.
//!
//! A task *sits out* a commit by answering without a batch. A task has *timed readers* if it writes a
//! repartition topic whose readers' stream time waits for its commits. *Memos* are named numbers that a
//! task commits in its offsets' metadata.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Batch, Error, TaskId, TopicPartition};
use millbeck_processor::task::{CommitBatch, Position, Remembered, TopicOutput, with_more_memos};
use millbeck_stores::Logged;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::base::stop::{StopMode, stop_requested};
use crate::cluster::{CommittedOffset, Ends, Producer, Result, offsets};
use crate::config::Guarantee;
use crate::group::{GroupContext, losses};
use crate::observe::meters;
use crate::topics;
use crate::topics::partitioning;

/// The broker expires the offsets of topics that a group does not subscribe to (KIP-211), so those of an idle
/// task are committed again this often.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(600);
/// The readers of a repartition topic learn its writers' event time from their commits. Commits are rare
/// under at-least-once, so those writers also make an *early commit* this often, without the other tasks.
const EARLY_COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// How long a sink topic's partition count is trusted.
const COUNT_LIFETIME: Duration = Duration::from_secs(60);

/// A message from a task's actor to the committer.
pub(crate) enum ToCommitter {
    /// A task is restored, and takes part in commits from now on.
    Attach {
        task: TaskId,
        commands: mpsc::UnboundedSender<ToTask>,
        has_timed_readers: bool,
        /// The positions that its stores have reached in their changelogs.
        changelogs: Ends,
    },
    Output(TaskId, Vec<TopicOutput>),
    CommitWanted,
    /// The answer to a barrier. `batch` is `None` if the task sits this commit out, as it does when its
    /// async calls have not ended. After an answer with `last` set, the task takes part in no more
    /// commits.
    Sealed {
        task: TaskId,
        batch: Option<CommitBatch>,
        last: bool,
    },
}

/// A message from the committer to a task's actor. The channel can be unbounded, because at most one
/// barrier and one `Committed` are ever waiting: the next `Committed` needs the task's answer to the
/// barrier.
pub(crate) enum ToTask {
    /// Asks the task to seal its commit batch. If `last` is set, the task takes no more input afterwards.
    Barrier { last: bool },
    /// The barrier of an early commit, which the task may sit out.
    EarlyBarrier,
    /// The sealed commit batch is committed. Holds the changelogs' new end offsets, or `None` if the task had
    /// nothing new and so was left out of the request to the broker.
    Committed(Option<Arc<Ends>>),
}

/// Which tasks take part in a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// Only the tasks that write a repartition topic whose readers wait for their event time.
    Early,
    /// All tasks. After the `last` such commit they take no more input.
    All { last: bool },
}

impl Scope {
    /// Sends a task its barrier if the task is in this scope, and returns whether it is.
    fn invite(self, commands: &mpsc::UnboundedSender<ToTask>, has_timed_readers: bool) -> bool {
        let barrier = match self {
            Self::All { last } => ToTask::Barrier { last },
            Self::Early if has_timed_readers => ToTask::EarlyBarrier,
            Self::Early => return false,
        };
        let _ = commands.send(barrier);
        true
    }
}

/// A task's position in each input, and its memos.
type Progress = (Vec<(TopicPartition, Position)>, Remembered);

/// The committer's channel to one task, and what it knows of that task.
struct Link {
    commands: mpsc::UnboundedSender<ToTask>,
    has_timed_readers: bool,
    /// Whether the task has written anything since its last commit.
    wrote: bool,
    sealed: Option<CommitBatch>,
    /// Whether the task has given its last answer, and is to be removed after this commit.
    leaving: bool,
    /// The offsets last committed, and when.
    committed: Option<(Progress, Instant)>,
    /// Where the task's changelogs end.
    changelogs: Ends,
}

struct SinkTopic {
    partitions: u32,
    asked: Instant,
    /// Incremented for each batch, to spread records without a key over the partitions.
    turn: u32,
}

pub(crate) struct Committer {
    context: Arc<GroupContext>,
    /// Notified by any part of the instance that wants a commit before the interval is over.
    commit_wanted: Arc<Notify>,
    producer: Box<dyn Producer>,
    member_id: String,
    inbox: mpsc::Receiver<ToCommitter>,
    links: BTreeMap<TaskId, Link>,
    sinks: HashMap<Arc<str>, SinkTopic>,
}

impl Committer {
    pub fn new(
        context: Arc<GroupContext>,
        commit_wanted: Arc<Notify>,
        producer: Box<dyn Producer>,
        member_id: String,
        inbox: mpsc::Receiver<ToCommitter>,
    ) -> Self {
        Self {
            context,
            commit_wanted,
            producer,
            member_id,
            inbox,
            links: BTreeMap::new(),
            sinks: HashMap::new(),
        }
    }

    /// Produces and commits until a stop is requested or an error occurs. Either way the tasks stop too,
    /// because their channels to the committer close.
    pub async fn run(mut self, stop_mode: watch::Receiver<StopMode>) -> Result<()> {
        let outcome = tokio::select! {
            biased;
            _ = stop_requested(stop_mode.clone(), StopMode::Abandon) => Ok(false),
            outcome = self.commit_repeatedly(stop_mode) => outcome,
        };
        self.links.clear();
        self.inbox.close();
        while self.inbox.try_recv().is_ok() {}
        if !matches!(outcome, Ok(true)) {
            self.producer.abort().await;
        }
        match outcome {
            Ok(_) => Ok(()),
            Err(error) => Err(topics::with_size_limit(&self.context.app, error).await),
        }
    }

    /// Returns `true` after a clean final commit, and `false` if it was told to abort.
    async fn commit_repeatedly(&mut self, stop_mode: watch::Receiver<StopMode>) -> Result<bool> {
        let interval = self.context.app.config.commit_interval.max(Duration::from_millis(1));
        let (mut last, mut due) = (false, Instant::now() + interval);
        loop {
            let awaited = stop_requested(
                stop_mode.clone(),
                if last { StopMode::Abort } else { StopMode::Finish },
            );
            let is_early = self.write_until(due, awaited).await?;
            last = if is_early { last } else { *stop_mode.borrow() >= StopMode::Finish };
            let scope = if is_early { Scope::Early } else { Scope::All { last } };
            if !self.gather_batches(scope, stop_mode.clone()).await? {
                return Ok(false);
            }
            self.commit().instrument(tracing::debug_span!("commit")).await?;
            self.links.retain(|_, link| !link.leaving);
            if last && self.links.is_empty() {
                return Ok(true);
            }
            // No transaction is open now, which is what a savepoint waits for.
            tokio::select! {
                biased;
                () = self.context.hold.ended() => {}
                _ = stop_requested(stop_mode.clone(), StopMode::Finish) => {}
            }
            // As in Java, the interval runs from the end of one commit to the start of the next.
            due = if is_early { due } else { Instant::now() + interval };
        }
    }

    /// Produces the tasks' output until there is a reason to commit. Returns whether only an early commit
    /// is due.
    async fn write_until(&mut self, due: Instant, stop: impl Future<Output = ()>) -> Result<bool> {
        let (context, commit_wanted) = (self.context.clone(), self.commit_wanted.clone());
        let mut early = std::pin::pin!(sleep_until(Instant::now() + EARLY_COMMIT_INTERVAL));
        let mut reason_to_commit = std::pin::pin!(async {
            tokio::select! {
                () = sleep_until(due) => {}
                () = commit_wanted.notified() => {}
                () = stop => {}
                () = context.hold.begun() => {}
            }
        });
        loop {
            // No early commits under exactly-once: a transaction holds the output of all tasks, and
            // cannot commit only some of it.
            let commits_early = context.app.config.guarantee == Guarantee::AtLeastOnce
                && self.links.values().any(|link| link.has_timed_readers);
            tokio::select! {
                biased;
                () = &mut reason_to_commit => return Ok(false),
                () = &mut early, if commits_early => return Ok(true),
                Some(message) = self.inbox.recv() => match message {
                    ToCommitter::CommitWanted => return Ok(false),
                    message => self.receive(message).await?,
                },
            }
        }
    }

    /// Sends the barriers and collects the answers. Returns `false` if an abort was requested meanwhile.
    async fn gather_batches(
        &mut self,
        scope: Scope,
        stop_mode: watch::Receiver<StopMode>,
    ) -> Result<bool> {
        // A task that has failed never answers, but its failure leads to `StopMode::Abort`, which ends
        // the wait.
        let invited =
            self.links.values().filter(|it| scope.invite(&it.commands, it.has_timed_readers));
        let (mut awaited, mut sat_out) = (invited.count(), scope == Scope::Early);
        let mut aborted = std::pin::pin!(stop_requested(stop_mode.clone(), StopMode::Abort));
        while awaited > 0 {
            let message = tokio::select! {
                biased;
                _ = &mut aborted => return Ok(false),
                Some(message) = self.inbox.recv() => message,
            };
            match &message {
                ToCommitter::Attach { commands, has_timed_readers, .. } => {
                    awaited += usize::from(scope.invite(commands, *has_timed_readers));
                }
                ToCommitter::Sealed { batch, .. } => {
                    awaited -= 1;
                    sat_out |= batch.is_none();
                }
                // The task that asks may not be part of this commit, so schedule another.
                ToCommitter::CommitWanted if sat_out => self.commit_wanted.notify_one(),
                ToCommitter::Output(..) | ToCommitter::CommitWanted => {}
            }
            self.receive(message).await?;
        }
        Ok(*stop_mode.borrow() < StopMode::Abort)
    }

    async fn receive(&mut self, message: ToCommitter) -> Result<()> {
        let (task, output, sealed) = match message {
            ToCommitter::Attach { task, commands, has_timed_readers, changelogs } => {
                let link = Link {
                    commands,
                    has_timed_readers,
                    wrote: false,
                    sealed: None,
                    leaving: false,
                    committed: None,
                    changelogs,
                };
                self.links.insert(task, link);
                return Ok(());
            }
            ToCommitter::CommitWanted => return Ok(()),
            ToCommitter::Output(task, output) => (task, output, None),
            ToCommitter::Sealed { task, mut batch, last } => {
                self.links.entry(task).and_modify(|link| link.leaving = last);
                let output = batch.as_mut().map(|batch| std::mem::take(&mut batch.output));
                (task, output.unwrap_or_default(), batch)
            }
        };
        if let Some(link) = self.links.get_mut(&task) {
            link.wrote |= !output.is_empty()
                || sealed.as_ref().is_some_and(|batch| !batch.changelogs.is_empty());
            link.sealed = sealed;
        }
        for output in output {
            let topic = output.topic.clone();
            let sink = self.sink(&topic).await.map_err(|error| error.in_task(task))?;
            sink.turn = sink.turn.wrapping_add(1);
            let records = output.partition(sink.partitions, sink.turn)?;
            self.producer.send(topic, records, false).await?;
        }
        Ok(())
    }

    async fn sink(&mut self, topic: &Arc<str>) -> Result<&mut SinkTopic> {
        let fresh = |sink: &SinkTopic| sink.asked.elapsed() < COUNT_LIFETIME;
        let partitions = match self.sinks.get(topic).filter(|sink| fresh(sink)) {
            Some(sink) => sink.partitions,
            None => {
                self.sinks.retain(|_, sink| fresh(sink));
                topics::sink_partitions(&self.context.app, topic).await?
            }
        };
        // A rarely written topic drops out of `sinks` between batches. Starting from the clock keeps its
        // records without a key from always going to the same partition.
        let turn = self.context.app.now().as_millis() as u32;
        let new = || SinkTopic { partitions, asked: Instant::now(), turn };
        Ok(self.sinks.entry(topic.clone()).or_insert_with(new))
    }

    /// Commits the sealed commit batches. A task that contributes anything commits all its offsets, even
    /// unchanged ones, because the broker fences an evicted member by refusing its offsets.
    async fn commit(&mut self) -> Result<()> {
        let (mut changelogs, mut tasks, mut contributors) = (Vec::new(), Vec::new(), Vec::new());
        for (&task, link) in &mut self.links {
            let Some(batch) = link.sealed.take() else { continue };
            let own = (batch.positions, batch.memos);
            let unmoved =
                |(last, at): &(_, Instant)| *last == own && at.elapsed() < RECOMMIT_INTERVAL;
            if !std::mem::take(&mut link.wrote) && link.committed.as_ref().is_some_and(unmoved) {
                let _ = link.commands.send(ToTask::Committed(None));
                continue;
            }
            changelogs.extend(batch.changelogs);
            link.committed = Some((own, Instant::now()));
            tasks.push(task);
            contributors.push(link.commands.clone());
        }
        if contributors.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        let (last, first): (Vec<_>, _) = changelogs.into_iter().partition(|it| it.1.after_others);
        let context = self.context.clone();
        let check = partitioning::check_counts(&context.app, &tasks);
        let mut ends = if context.app.config.guarantee == Guarantee::ExactlyOnce {
            let (ends, checked) = futures::join!(self.log(first), check);
            checked.and(ends)?
        } else {
            check.await?;
            self.log(first).await?
        };
        if !last.is_empty() {
            ends.extend(self.log(last).await?);
        }
        let (offsets, ends) = (self.offsets_of(&tasks, &ends).await?, Arc::new(ends));
        let inputs = Vec::from_iter(offsets.iter().map(|(at, _)| at.clone()));
        self.producer.commit(offsets, &self.member_id).await?;
        let has_taken_input = losses::offsets::note_commit(&self.context, &inputs);
        if has_taken_input {
            self.context.app.counters.update(|stats| stats.commits += 1);
        } else {
            // This commit only recorded start offsets, so that the tasks may begin. Forget it, so that
            // their first regular commit is sent even if no input arrives.
            let begun = self.links.iter_mut().filter(|(task, _)| tasks.contains(task));
            begun.for_each(|(_, link)| link.committed = None);
        }
        meters::note_commit(self.context.app.config.application_id(), began.elapsed());
        contributors
            .iter()
            .for_each(|commands| drop(commands.send(ToTask::Committed(Some(ends.clone())))));
        Ok(())
    }

    /// The offsets that `tasks` commit. Their metadata also says where the tasks' changelogs end, of which `ends`
    /// has the news.
    async fn offsets_of(
        &mut self,
        tasks: &[TaskId],
        ends: &Ends,
    ) -> Result<Vec<(TopicPartition, CommittedOffset)>> {
        let (app, mut offsets) = (&*self.context.app, Vec::new());
        for task in tasks {
            let Some(Link { committed: Some(((positions, memos), _)), changelogs, .. }) =
                self.links.get_mut(task)
            else {
                continue;
            };
            losses::changelogs::advance(&*app.cluster, changelogs, ends).await?;
            let of_changelogs = losses::changelogs::memos(&app.topics.borrow(), changelogs);
            let memos = with_more_memos(memos, of_changelogs);
            offsets.extend(
                positions.iter().map(|(at, it)| (at.clone(), offsets::encode(*it, &memos))),
            );
        }
        Ok(offsets)
    }

    /// Sends changelog records, waits until all are acknowledged, and returns the changelogs' end
    /// offsets.
    ///
    /// At-least-once has no transaction, so the order of writes protects the data: output, then puts,
    /// then tombstones. Otherwise a crash could delete from a store a result that was never sent.
    async fn log(&mut self, changelogs: Vec<(TopicPartition, Logged)>) -> Result<Ends> {
        let (early, late): (Changelogs, Changelogs) = changelogs
            .into_iter()
            .map(|(at, Logged { early, late, .. })| ((at.clone(), early), (at, late)))
            .unzip();
        let in_order = self.context.app.config.guarantee == Guarantee::AtLeastOnce;
        let mut ends = Ends::new();
        if in_order && !early.is_empty() {
            self.producer.flush().await?;
            // Nothing fences these writes, so an evicted instance must not make them.
            self.context.app.cluster.confirm_member(&self.member_id).await?;
        }
        self.send_changes(early).await?;
        if in_order {
            ends = self.producer.flush().await?;
        }
        self.send_changes(late).await?;
        ends.extend(self.producer.flush().await?);
        Ok(ends)
    }

    async fn send_changes(&mut self, changelogs: Changelogs) -> Result<()> {
        for (at, records) in changelogs.into_iter().filter(|(_, records)| !records.is_empty()) {
            let records = records.try_retag(|()| Ok::<_, Error>(at.partition))?;
            self.producer.send(at.topic, records, true).await?;
        }
        Ok(())
    }
}

type Changelogs = Vec<(TopicPartition, Batch<()>)>;
