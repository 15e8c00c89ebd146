//! Deleting the records of internal topics that are no longer needed: repartition records that have
//! been processed, and changelog records of windows and sessions that have expired.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use millbeck_core::{TaskId, TopicPartition};
use millbeck_processor::task::highest;
use tokio::time::{Instant, sleep};

use crate::cluster::{CommittedOffset, Result, TopicInfo, offsets};
use crate::config::Guarantee;
use crate::state::StateContext;
use crate::state::live_tasks::{Role, TaskView};

/// The name of a memo (a named number in an offset's metadata) that a database sink's task commits. It is the
/// offset from which the sink's topic must be kept, in case the database goes back.
pub(crate) const KEEP_FROM_MEMO: &str = "millbeck.keep-from";

/// For each partition, the offset before which its records can go.
type Starts = BTreeMap<TopicPartition, i64>;

/// Periodically deletes the records that this instance's active tasks no longer need, until it begins to close.
///
/// A request to delete records names its topic and not the topic's id. One that came late would hit the topic that the
/// restore of a savepoint has put in its place. So this ends only once its last request has, and the instance must not
/// leave the group before that.
pub(crate) async fn purge(context: &StateContext) {
    let (mut purged, mut history) = (Starts::new(), VecDeque::new());
    loop {
        let look = async {
            sleep(context.app.config.purge_interval.max(Duration::from_millis(100))).await;
            let tasks = context.live_tasks.live(Role::Active);
            let mut starts = processed(context, &tasks).await?;
            if context.app.config.guarantee == Guarantee::AtLeastOnce {
                starts = lasting(&mut history, starts, context.app.config.session_timeout);
            }
            starts.extend(expired(context, &tasks).await);
            starts.retain(|at, start| purged.get(at) != Some(start));
            of_unreplaced_topics(context, starts).await
        };
        let moved = tokio::select! {
            biased;
            () = context.app.shutdown.begun() => return,
            moved = look => moved,
        };
        let attempt = async {
            let moved = moved?;
            if !moved.is_empty() {
                context.app.cluster.delete_records(Vec::from_iter(moved.clone())).await?;
            }
            Result::Ok(moved)
        };
        match attempt.await {
            Ok(moved) => purged.extend(moved),
            Err(error) => tracing::warn!("the internal topics were not purged this time: {error}"),
        }
    }
}

/// Leaves out the topics that have been created again, as they may have while this instance was frozen.
async fn of_unreplaced_topics(context: &StateContext, mut starts: Starts) -> Result<Starts> {
    let names = BTreeSet::from_iter(starts.keys().map(|at| at.topic.to_string()));
    if !names.is_empty() {
        let found = context.app.cluster.describe(Vec::from_iter(names)).await?;
        let known = context.app.topics.borrow().clone();
        retain_unreplaced(&mut starts, &found, |topic| known.info(topic).map(|it| it.id));
    }
    Ok(starts)
}

/// Keeps the topics that have been `found` with the id by which this instance knows them.
fn retain_unreplaced(
    starts: &mut Starts,
    found: &BTreeMap<String, TopicInfo>,
    known_id: impl Fn(&str) -> Option<u128>,
) {
    let ids = |topic: &str| found.get(topic).zip(known_id(topic));
    starts.retain(|at, _| ids(&at.topic).is_some_and(|(now, known)| now.may_be(known)));
}

/// For each partition, the lower of its `latest` committed offset and the one seen at least `age` ago. With
/// no transactions, a delayed commit can move an offset back, and a task that then found its records purged
/// would stop.
fn lasting(history: &mut VecDeque<(Instant, Starts)>, latest: Starts, age: Duration) -> Starts {
    let aged = history.iter().take_while(|(seen, _)| seen.elapsed() >= age).count();
    let earlier = history.drain(..aged).next_back().map(|(_, starts)| starts).unwrap_or_default();
    let lower =
        |(at, start): (TopicPartition, i64)| latest.get(&at).map(|&now| (at, start.min(now)));
    let starts = earlier.into_iter().filter_map(lower).collect();
    history.push_back((Instant::now(), latest));
    starts
}

/// For the repartition partitions that `tasks` read, the offset before which no record is needed any more.
async fn processed(context: &StateContext, tasks: &[TaskId]) -> Result<Starts> {
    let (plan, subs) = (context.app.topic_plan(), context.app.topology.sub_topologies());
    let inputs = tasks.iter().filter(|&&task| plan.has(task)).flat_map(|&task| {
        let is_for_database = subs[task.sub_topology as usize].database.is_some();
        let repartitions = plan.inputs_of(task).filter(|(topic, _)| topic.repartition);
        repartitions.map(move |(_, at)| (at, is_for_database))
    });
    let inputs = Vec::from_iter(inputs);
    if inputs.is_empty() {
        return Ok(Starts::new());
    }
    let partitions = inputs.iter().map(|(at, _)| at.clone()).collect();
    let committed = context.app.cluster.committed(partitions).await?;
    let start = |((at, is_for_database), committed): ((_, bool), Option<CommittedOffset>)| {
        let committed = committed?;
        Some((at, if is_for_database { kept_from(&committed)? } else { committed.offset }))
    };
    Ok(inputs.into_iter().zip(committed).filter_map(start).collect())
}

fn kept_from(committed: &CommittedOffset) -> Option<i64> {
    highest(&offsets::memos(committed), KEEP_FROM_MEMO).map(|offset| offset.min(committed.offset))
}

/// For the changelogs of `tasks` that allow deletion, the offset before which every record has expired.
async fn expired(context: &StateContext, tasks: &[TaskId]) -> Starts {
    let look = |view: TaskView<'_>| {
        let stores = view.state.stores.iter();
        Vec::from_iter(
            stores.filter_map(|it| it.spec().changelog().cloned().zip(it.expired_log_end())),
        )
    };
    let mut starts = Starts::new();
    for &task in tasks {
        starts.extend(context.live_tasks.visit(task, Role::Active, look).await.unwrap_or_default());
    }
    let topics = context.app.topics.borrow().clone();
    starts.retain(|at, _| topics.allows_deletion(&at.topic));
    starts
}

#[tokio::test(start_paused = true)]
async fn an_offset_is_purged_to_only_once_it_has_lasted() {
    let (mut history, mut purged) = (VecDeque::new(), Vec::new());
    for committed in [50, 100, 150, 81, 200] {
        let latest = Starts::from([(TopicPartition::new("moved", 0), committed)]);
        purged.push(lasting(&mut history, latest, Duration::from_secs(2)).into_values().next());
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(purged, [None, None, Some(50), Some(81), Some(150)]);
}

#[test]
fn a_topic_that_has_been_replaced_or_is_being_replaced_is_not_purged() {
    let names = ["deleted", "replaced", "same"];
    let mut starts = Starts::from(names.map(|name| (TopicPartition::new(name, 0), 50)));
    let found = [("replaced", 2), ("same", 1)];
    let found = found.map(|(name, id)| (name.into(), TopicInfo { id, partitions: 1, replicas: 1 }));
    retain_unreplaced(&mut starts, &found.into(), |_| Some(1));
    assert_eq!(starts, [(TopicPartition::new("same", 0), 50)].into());
}
