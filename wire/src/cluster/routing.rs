//! Follows a partition from leader to leader, for the fetcher and the producer alike.
//!
//! After a failure the partition has no route and pauses. Then its client refreshes the metadata, and the
//! partition takes its new route from there.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use millbeck_core::{Backoff, TopicPartition};
use tokio::time::Instant;
use uuid::Uuid;

use super::{Cluster, Leader, Route};
use crate::error::{Error, ErrorKind, Result};

/// For how long a partition may be unknown before that is an error. A new one reaches the brokers one by one.
const MISSING_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Routing {
    pub partition: TopicPartition,
    pub route: Option<Route>,
    /// No request for the partition is sent before this.
    pub paused_until: Instant,
    /// The latest error, unless a request has succeeded since.
    pub trouble: Option<Error>,
    backoff: Backoff,
    /// The topic's id when the partition was first found.
    pub topic_id: Uuid,
    missing_since: Option<Instant>,
}

impl Routing {
    pub fn new(cluster: &Cluster, partition: TopicPartition) -> Self {
        let route = cluster.metadata().route(&partition).ok();
        Self {
            topic_id: route.as_ref().map_or(Uuid::nil(), |route| route.topic_id),
            partition,
            route,
            paused_until: Instant::now(),
            trouble: None,
            backoff: cluster.settings.backoff,
            missing_since: None,
        }
    }

    pub fn note_success(&mut self, cluster: &Cluster) {
        (self.trouble, self.backoff) = (None, cluster.settings.backoff);
    }

    /// Pauses after an error that says nothing of who the leader is.
    pub fn pause(&mut self, cluster: &Cluster, error: Error) {
        let now = Instant::now();
        // Several requests that fail together count once.
        if self.paused_until <= now {
            self.paused_until = now + self.backoff.next_pause();
        }
        cluster.log_retry(self.trouble.insert(error));
    }

    /// Gives the route up after a request to the leader `asked` has failed. The broker may have named the new
    /// leader as `hint`.
    pub fn reroute(&mut self, cluster: &Cluster, error: Error, asked: Leader, hint: Leader) {
        let mut metadata = cluster.metadata();
        metadata.note_failure(&self.partition, asked, hint);
        self.route = metadata.route(&self.partition).ok().filter(|it| it.topic_id == self.topic_id);
        drop(metadata);
        self.pause(cluster, error);
    }

    /// Takes the route from the metadata after a refresh, which may have `failed`.
    ///
    /// # Errors
    /// If the topic may not be used, has been replaced, or stays missing.
    pub fn update(&mut self, cluster: &Cluster, failed: Option<&Error>) -> Result<()> {
        let found = cluster.metadata().route(&self.partition);
        let is_missing = |it: &Error| it.refusal() == Some(ResponseError::UnknownTopicOrPartition);
        self.missing_since = match &found {
            Err(error) if is_missing(error) => self.missing_since.or(Some(Instant::now())),
            _ => None,
        };
        let is_overdue =
            self.missing_since.is_some_and(|since| since.elapsed() >= MISSING_PATIENCE);
        match found {
            Ok(route) if ![Uuid::nil(), route.topic_id].contains(&self.topic_id) => {
                let detail = "the topic has been deleted and created again";
                return Err(Error::new(ErrorKind::GaveUp, detail).on(&self.partition));
            }
            Ok(route) => (self.topic_id, self.route) = (route.topic_id, Some(route)),
            Err(error) if is_overdue || !error.is_retriable() => return Err(error),
            Err(error) => {
                self.route = None;
                self.pause(cluster, failed.cloned().unwrap_or(error));
            }
        }
        Ok(())
    }
}

/// A client's refresh of the metadata, which runs beside its other requests.
#[derive(Default)]
pub(crate) struct Refresh(Option<BoxFuture<'static, Result<()>>>);

impl Refresh {
    pub fn is_running(&self) -> bool {
        self.0.is_some()
    }

    pub fn start(&mut self, cluster: &Arc<Cluster>, topics: BTreeSet<Arc<str>>) {
        let cluster = cluster.clone();
        self.0 = Some(Box::pin(async move {
            if cluster.metadata().refreshes > 0 {
                cluster.ask_another_next();
            }
            cluster.refresh(topics).await
        }));
    }

    /// Waits for the refresh, and for ever if none is running. Cancel safe.
    pub async fn finished(&mut self) -> Result<()> {
        let Some(running) = &mut self.0 else { return std::future::pending().await };
        let outcome = running.await;
        self.0 = None;
        outcome
    }
}
