//! One unbroken stretch of work on a fixed set of tasks: a writer and its actors, from takeover to stop.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, TaskId};
use millbeck_processor::store::Backing;
use millbeck_processor::task::Failure;
use millbeck_stores::TaskState;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinError, JoinSet};
use tokio::time::Instant;
use tracing::Instrument;

use crate::actor::{self, Local, Stage};
use crate::checkpoint::{Budget, Checkpoints};
use crate::cluster::{Consumer, Member, Producer, ProducerSpec, Purpose, Result};
use crate::instance::Instance;
use crate::ownership::Ownership;
use crate::topics::Topics;
use crate::writer::Writer;

/// The most output that one task holds while the writer is busy. More would only add latency.
const TASK_OUTPUT_BYTES: usize = 2 << 20;
const WRITER_INBOX: usize = 2;

/// What the coordinator wants of a round. An order is only ever replaced by a sterner one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Order {
    Run,
    /// Commit once more, and stop.
    Finish,
    /// Let a commit in flight end, and drop everything else.
    Abort,
    /// Send nothing more: the tasks may be another instance's by now.
    Abandon,
}

/// Ends once there is an order at least as stern as `order`.
pub(crate) async fn ordered(mut orders: watch::Receiver<Order>, order: Order) {
    // With the coordinator gone, there is nothing to wait for either.
    let _ = orders.wait_for(|given| *given >= order).await;
}

/// The clients that a round needs. They are new each time, so nothing of an earlier round lingers.
pub(crate) struct Clients {
    producer: Box<dyn Producer>,
    input: Arc<dyn Consumer>,
    restore: Arc<dyn Consumer>,
}

impl Clients {
    pub async fn connect(
        instance: &Instance,
        member: &dyn Member,
        ownership: &Ownership,
    ) -> Result<Self> {
        instance.cluster.confirm_member(&ownership.member_id).await?;
        let (layout, tasks) = (instance.layout(), &ownership.held);
        let partitions = tasks.iter().flat_map(|&task| layout.inputs_of(task)).count();
        let mut stores = instance.topology.sub_topologies().iter().flat_map(|sub| &sub.stores);
        let tracks = stores.any(|store| matches!(store.backing, Backing::Changelog(_)));
        let producer =
            ProducerSpec { transactional_id: ownership.transactional_id.clone(), tracks };
        Ok(Self {
            // This settles the previous round's transaction, before any task asks where it stands.
            producer: member.producer(producer).await?,
            input: instance.cluster.consumer(Purpose::Input, partitions).await?,
            restore: instance.cluster.consumer(Purpose::Restore, tasks.len()).await?,
        })
    }
}

/// Something that went wrong in a round, and the task in which, if it was in one.
pub(crate) type Trouble = (Option<TaskId>, Failure);

/// Dropping a round cancels its actors.
pub(crate) struct Round {
    orders: watch::Sender<Order>,
    writer: JoinSet<Result<()>>,
    actors: JoinSet<(TaskId, Local)>,
    failures: mpsc::UnboundedReceiver<(TaskId, Failure)>,
    /// Where the actors' stores go when they end.
    returned: HashMap<TaskId, Local>,
}

impl Round {
    /// Starts the writer, and an actor for each task with the stores that `locals` has of it.
    pub fn start(
        instance: &Arc<Instance>,
        topics: &Arc<Topics>,
        ownership: &Ownership,
        Clients { producer, input, restore }: Clients,
        locals: &mut HashMap<TaskId, Local>,
        not_before: impl Fn(TaskId) -> Option<Instant>,
    ) -> Self {
        let tasks: &BTreeSet<TaskId> = &ownership.held;
        let stores =
            |task: TaskId| &instance.topology.sub_topologies()[task.sub_topology as usize].stores;
        let orders = watch::Sender::new(Order::Run);
        let (to_writer, inbox) = mpsc::channel(WRITER_INBOX);
        let (failure_sender, failures) = mpsc::unbounded_channel();
        let stage = Stage {
            instance: instance.clone(),
            topics: topics.clone(),
            input,
            writer: to_writer,
            failures: failure_sender,
            orders: orders.subscribe(),
            budget: Budget::of_task(instance, tasks),
            output_limit: (instance.config.budget.held_output() / tasks.len().max(1))
                .clamp(1, TASK_OUTPUT_BYTES),
        };
        let (mut writer, mut actors) = (JoinSet::new(), JoinSet::new());
        let writing = Writer::new(instance.clone(), producer, ownership.member_id.clone(), inbox)
            .run(orders.subscribe());
        writer.spawn(writing.in_current_span());
        for &task in tasks {
            let local = locals.remove(&task).unwrap_or_else(|| Local {
                state: TaskState::new(
                    stores(task)
                        .iter()
                        .map(|store| store.spec(&instance.config.task, task.partition)),
                ),
                checkpoints: Checkpoints::new(instance.clone(), Some(task)),
                latest: HashMap::new(),
            });
            let actor = actor::run(stage.clone(), task, local, restore.clone(), not_before(task));
            actors.spawn(
                async move { (task, actor.await) }
                    .instrument(tracing::info_span!("task", id = %task)),
            );
        }
        Self { orders, writer, actors, failures, returned: HashMap::new() }
    }

    pub fn order(&self, order: Order) {
        self.orders.send_modify(|given| *given = order.max(*given));
    }

    /// The next thing to go wrong, which also aborts the round; `None` once everything has ended.
    pub async fn next_trouble(&mut self) -> Option<Trouble> {
        let trouble = loop {
            tokio::select! {
                biased;
                Some((task, failure)) = self.failures.recv() => break (Some(task), failure),
                Some(ended) = self.writer.join_next() => if let Err(error) = ended.unwrap_or_else(|cause| Err(crashed(cause))) {
                    break (None, error.into());
                },
                Some(ended) = self.actors.join_next() => match ended {
                    Ok((task, local)) => drop(self.returned.insert(task, local)),
                    Err(cause) => break (None, crashed(cause).into()),
                },
                else => return None,
            }
        };
        self.order(Order::Abort);
        Some(trouble)
    }

    /// The stores of the actors that have ended.
    pub fn into_locals(self) -> HashMap<TaskId, Local> {
        self.returned
    }
}

pub(crate) fn crashed(cause: JoinError) -> Error {
    Error::new(ErrorKind::Closed, "a part of the application ended unexpectedly").caused_by(cause)
}
