//! Holds input back while a database is slow or down, so that its sink's internal topic does not grow without
//! bound.
//!
//! A partition's *backlog* is the distance from its committed offset to its end. The tasks that write the topic
//! may be on other instances than those that read it, so each instance asks the broker.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use millbeck_core::{TaskId, TopicPartition};
use millbeck_processor::database::DatabasePlan;
use tokio::time::sleep;

use crate::cluster::Result;
use crate::tasks::TaskContext;
use crate::topics::AppContext;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Pauses the tasks upstream of each database sink for as long as that has too large a backlog.
pub(crate) async fn hold_input_back(context: &TaskContext) -> Infallible {
    let subs = context.app.topology.sub_topologies();
    let sinks = subs.iter().enumerate().filter_map(|(sub, it)| Some((sub, it.database.as_ref()?)));
    if sinks.clone().next().is_none() {
        return std::future::pending().await;
    }
    // The sub-topologies of the sinks whose backlog is too large.
    let mut behind = BTreeSet::new();
    loop {
        for (sub, sink) in sinks.clone() {
            let name = &sink.name;
            match is_behind(&context.app, sub, sink).await {
                Ok(true) if behind.insert(sub) => {
                    tracing::warn!(
                        "holding input back until the database of the sink {name:?} catches up"
                    );
                }
                Ok(false) if behind.remove(&sub) => {
                    tracing::info!("the sink {name:?} no longer holds input back");
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::debug!("the backlog of the sink {name:?} is unknown: {error}")
                }
            }
        }
        let is_upstream = |&sub: &usize| {
            subs[sub].database.is_none() && !subs[sub].timing.reaches.is_disjoint(&behind)
        };
        let held = BTreeSet::from_iter((0..subs.len()).filter(is_upstream));
        context.pauses.send_if_modified(|pauses| {
            std::mem::replace(&mut pauses.by_backlog, held) != pauses.by_backlog
        });
        sleep(LOOK_INTERVAL).await;
    }
}

async fn is_behind(app: &AppContext, sub: usize, sink: &DatabasePlan) -> Result<bool> {
    let plan = app.topic_plan();
    let tasks = (0..plan.task_count(sub)).map(|partition| TaskId::new(sub as u32, partition));
    let partitions: Vec<TopicPartition> =
        tasks.flat_map(|task| plan.inputs_of(task)).map(|(_, at)| at).collect();
    let ends = app.cluster.ends(partitions.clone()).await?;
    let committed = app.cluster.committed_so_far(partitions).await?;
    Ok(ends.into_iter().zip(committed).any(|(end, committed)| {
        let backlog = end - committed.map_or(0, |it| it.offset);
        u64::try_from(backlog).is_ok_and(|backlog| backlog > sink.max_backlog)
    }))
}
