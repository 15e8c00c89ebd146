//! A standby: it keeps a task's stores level with their logs, for the day that the task comes here.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use millbeck_core::{Error, TaskId, Timestamp, TopicPartition};
use millbeck_stores::{Log, Now};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, sleep_until};

use crate::actor::{Local, Stage};
use crate::backoff::Backoff;
use crate::blocking::thread_gone;
use crate::cluster::{Feed, Result, is_transient};
use crate::copies;
use crate::instance::Instance;
use crate::registry::Sight;
use crate::restore::{Restore, Tail, apply};
use crate::round::{Order, Role, ordered};

/// How often a standby that waits for a task's commit asks for it.
const COMMIT_INTERVAL: Duration = Duration::from_millis(500);

/// Follows until it is ordered to stop. A fault that passes is no reason for the tasks here to stop.
pub(crate) async fn run(
    stage: &Stage,
    id: TaskId,
    local: &mut Local,
    orders: watch::Receiver<Order>,
) {
    let work = async {
        let mut backoff = None;
        loop {
            let Err(error) = follow(stage, id, local).await;
            if !is_transient(&error) {
                return error;
            }
            tracing::warn!("a standby will try again: {error}");
            copies::note(&stage.instance, id, &local.state, false);
            sleep_until(backoff.insert(Backoff::after(backoff, &stage.instance.config)).until)
                .await;
        }
    };
    tokio::select! {
        biased;
        () = ordered(orders, Order::Finish) => {}
        error = work => drop(stage.failures.send((id, error.in_task(id).into()))),
    }
}

async fn follow(stage: &Stage, id: TaskId, local: &mut Local) -> Result<Infallible> {
    let (instance, topics) = (&*stage.instance, &*stage.topics);
    let Local { state, checkpoints, .. } = local;
    let mut restore = Restore { instance, topics, task: Some(id), state, checkpoints };
    restore.open().await?;
    let (mut feeds, mut logs) = (stream::SelectAll::new(), Vec::new());
    for index in 0..restore.state.stores.len() {
        let (tail, is_input) = match restore.state.stores[index].spec().log.clone() {
            Log::Changelog(log) => (Tail::whole(instance, log).await?, false),
            Log::Source(log) if topics.layout.inputs_of(id).any(|(_, input)| input == log) => {
                let end = committed(instance, &log).await?;
                let whole = Tail::whole(instance, log).await?;
                (Tail { end: end.max(whole.extent.start), ..whole }, true)
            }
            _ => continue,
        };
        let from = restore.fit(index, std::slice::from_ref(&tail)).await?[0];
        let feed = if is_input {
            let feed = stage.input.read(tail.partition.clone(), from);
            once_committed(stage.instance.clone(), tail.partition.clone(), feed)
        } else {
            stage.changelogs.read(tail.partition.clone(), from)
        };
        let place = logs.len();
        feeds.push(feed.map_ok(move |fetched| (place, fetched)));
        logs.push(Followed { store: index, log: tail.partition, position: from, caught_up: false });
    }
    let pace = instance.pace.share();
    let mut visits = instance.registry.register(id, Role::Standby);
    let mut checks =
        interval_at(Instant::now() + checkpoints.idle_check(), checkpoints.idle_check());
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        checkpoints.start_if_due(state);
        copies::note(instance, id, state, logs.iter().all(|log| log.caught_up));
        let spent = checkpoints.budget().is_spent(state);
        tokio::select! {
            () = checkpoints.written() => checkpoints.finish_if_written(state)?,
            Some(visit) = visits.waiting.recv() => {
                let now = Now { stream: None, wall: Timestamp::now() };
                visit(Sight { state, now, inputs: &[], unfinished: false });
            }
            // A log that stays quiet must not make its copy look too old to have seen every tombstone.
            _ = checks.tick() => for log in logs.iter().filter(|log| log.caught_up) {
                let now = Timestamp::now();
                let current = instance.cluster.extent(&log.log).await?.end == log.position;
                state.stores[log.store].advance_mark(0, None, current.then_some(now));
            },
            fetched = feeds.next(), if !spent && !logs.is_empty() => {
                let (place, fetched) = fetched.ok_or_else(thread_gone)??;
                let turn = pace.turn().await;
                let Followed { store, log, position, caught_up } = &mut logs[place];
                let (store, offsets) = (&mut state.stores[*store], *position..fetched.next_offset.max(*position));
                (*position, *caught_up) = (offsets.end, fetched.caught_up);
                let records = apply(store, 0, log, &fetched, offsets)?;
                store.advance_mark(0, None, caught_up.then(Timestamp::now));
                instance.count(|stats| stats.replicated += records);
                turn.end().await;
            }
        }
    }
}

struct Followed {
    store: usize,
    log: TopicPartition,
    position: i64,
    caught_up: bool,
}

async fn committed(instance: &Instance, input: &TopicPartition) -> Result<i64> {
    let committed = instance.cluster.committed(vec![input.clone()]).await?;
    Ok(committed.into_iter().flatten().next().map_or(0, |committed| committed.offset))
}

/// Holds each batch of an input back until the task has committed it: what a store has beyond that,
/// the task would find there before it had processed it.
fn once_committed(instance: Arc<Instance>, input: TopicPartition, feed: Feed) -> Feed {
    Box::pin(stream::try_unfold((feed, 0), move |(mut feed, mut known)| {
        let (instance, input) = (instance.clone(), input.clone());
        async move {
            let Some(fetched) = feed.try_next().await? else { return Ok::<_, Error>(None) };
            let mut pause = Duration::ZERO;
            while known < fetched.next_offset {
                sleep(std::mem::replace(&mut pause, COMMIT_INTERVAL)).await;
                known = committed(&instance, &input).await?;
            }
            Ok(Some((fetched, (feed, known))))
        }
    }))
}
