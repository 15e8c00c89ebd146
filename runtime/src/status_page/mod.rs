//! The status page, and the figures that its script asks for each second.

use std::collections::HashMap;
use std::time::Duration;

use axum::http::header;
use axum::response::Html;
use axum::routing::get;
use axum::{Json, Router};
use futures::future::join_all;
use millbeck_core::{TaskId, TopicPartition};
use millbeck_processor::topology::Picture;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use crate::handle::Handle;
use crate::instance::Instance;
use crate::metadata::InstanceMetadata;
use crate::progress::RestoreProgress;
use crate::registry::Sight;
use crate::round::Role;

const PAGE: &str = concat!(
    include_str!("page.html"),
    "<script type=\"module\">\n",
    include_str!("page.js"),
    "</script>\n"
);
const POLICY: &str =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'";
/// The page is wanted most when a task or the broker is stuck, so it goes without their figures.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct Figures {
    application: String,
    state: String,
    millis: i64,
    picture: Picture,
    /// For each task, the records that each node has had. The script turns them into rates.
    received: HashMap<TaskId, Vec<u64>>,
    instances: Vec<InstanceMetadata>,
    inputs: Vec<Lag>,
    restores: Vec<RestoreProgress>,
}

#[derive(Serialize)]
struct Lag {
    topic: String,
    partition: u32,
    committed: i64,
    lag: Option<i64>,
}

pub(crate) fn router<S: Clone + Send + Sync + 'static>(handle: Handle) -> Router<S> {
    let page = async || ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(PAGE));
    let figures =
        async move || ([(header::CACHE_CONTROL, "no-store")], Json(gather(&handle).await));
    Router::new().route("/status", get(page)).route("/status.json", get(figures))
}

async fn gather(handle: &Handle) -> Figures {
    let (instance, deadline) = (&*handle.instance, Instant::now() + PATIENCE);
    let visits = handle.tasks().into_iter().map(|task| async move {
        let look = |sight: Sight<'_>| (sight.received.to_vec(), sight.inputs.to_vec());
        let seen = timeout_at(deadline, instance.registry.visit(task, Role::Active, look)).await;
        Some((task, seen.ok()??))
    });
    let (mut received, mut committed) = (HashMap::new(), Vec::new());
    for (task, (counts, inputs)) in join_all(visits).await.into_iter().flatten() {
        received.insert(task, counts);
        committed.extend(inputs);
    }
    let millis = instance.now().as_millis();
    let inputs = lags(instance, committed).await;
    Figures {
        application: instance.config.application_id().into(),
        state: format!("{:?}", handle.state()),
        millis,
        picture: instance.topology.picture(),
        received,
        instances: handle.metadata().instances,
        inputs,
        restores: instance.restores.borrow().values().cloned().collect(),
    }
}

async fn lags(instance: &Instance, mut committed: Vec<(TopicPartition, i64)>) -> Vec<Lag> {
    let (deadline, mut lags) = (Instant::now() + PATIENCE, Vec::new());
    committed.sort();
    for (at, committed) in committed {
        let extent = match Instant::now() < deadline {
            true => timeout_at(deadline, instance.cluster.extent(&at)).await.ok(),
            false => None,
        };
        let lag = extent.and_then(Result::ok).map(|extent| (extent.end - committed).max(0));
        lags.push(Lag { topic: at.topic.to_string(), partition: at.partition, committed, lag });
    }
    lags
}
