//! Creates a savepoint of an application that may be running.
//!
//! The savepoint needs a *cut*: offsets, changelogs and repartition records that stem from the same set of
//! transactions. While nothing is written to the internal topics and no transaction is open there, whatever has been
//! committed is such a cut. So the changelogs are first copied nearly to their ends. The instances are then asked to
//! *hold* their writes back for a moment, in which the offsets and the rest are read. The cut counts only if the
//! topics' ends were the same before and after, so nothing depends on an instance's obeying.
//!
//! Copying first also keeps compaction from removing a record that the cut needs: the record that replaces it
//! would have to come after the cut, and by then it has been copied.
//!
//! `survey` finds the application's topics, and checks the finished cut against them. `copy` copies records.

mod copy;
mod survey;

use std::time::Duration;

use millbeck_core::{Error, ErrorKind, TopicPartition};
use tokio::time::{Instant, sleep, timeout_at};

use self::copy::Copier;
use super::client::Client;
use super::manifest::{Manifest, Role};
use super::parts::PartWriter;
use super::{Location, Progress, Savepoint};
use crate::clients::retry::{persist, unless_transient};
use crate::cluster::Result;
use crate::group::inputs_read;

/// How long each attempt at a cut may take, and so may hold the instances. Together with the pauses between them,
/// the attempts outlast the open transaction of an instance that has been killed.
const ATTEMPT_SECONDS: [u64; 7] = [2, 2, 4, 4, 8, 10, 10];
/// The copy is near enough to the changelogs' ends once a pass over them takes no longer than this.
const SHORT_PASS: Duration = Duration::from_millis(100);
/// An application that writes about as fast as the copy reads is held after this many passes all the same.
const MOST_PASSES: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) async fn create(
    client: &Client,
    parent: &Location,
    progress: Progress<'_>,
) -> Result<Savepoint> {
    let (config, began) = (&*client.config, Instant::now());
    let mut manifest = persist(config, || survey::survey(client)).await?;
    let read_before = persist(config, || inputs_read(&*client.cluster, config)).await?;
    let location = parent.fresh_child(config)?;
    let parts = PartWriter::new(location.clone(), config);
    let mut copier = Copier::new(client, &manifest, parts, progress).await?;
    let mut attempts = ATTEMPT_SECONDS.map(Duration::from_secs).into_iter().peekable();
    while let Some(span) = attempts.next() {
        let attempt = async {
            copier.catch_up(SHORT_PASS, MOST_PASSES).await?;
            cut_under_hold(client, &mut manifest, &mut copier, span).await
        };
        match attempt.await {
            Ok(()) => break,
            Err(error) if attempts.peek().is_some() => unless_transient::<()>(Err(error))?,
            Err(error) => return Err(error),
        };
        sleep(span).await;
    }
    survey::confirm_offsets(&manifest, &read_before)?;
    let (ends, copying) = (copier.ends(), began.elapsed());
    manifest.parts = copier.finish().await?;
    persist(config, || survey::confirm(client, &manifest, &ends, copying)).await?;
    Savepoint::finish(location, manifest).await
}

/// Takes a cut, while the instances hold their writes for at most `span`.
async fn cut_under_hold(
    client: &Client,
    manifest: &mut Manifest,
    copier: &mut Copier<'_>,
    span: Duration,
) -> Result<()> {
    if client.cluster.group().await?.members.is_empty() {
        return cut(client, manifest, copier, span).await;
    }
    let mut outsider = client.outsider().await?;
    let began = Instant::now();
    outsider.hold(span).await?;
    let outcome = cut(client, manifest, copier, span).await;
    match outsider.release().await {
        Ok(()) => tracing::info!("the instances were held for {:?}", began.elapsed().min(span)),
        Err(error) => tracing::warn!("the instances will go on within {span:?}: {error}"),
    }
    outcome
}

/// Waits for a moment without writes, and completes the copy and the manifest's offsets as of then. Fails with a
/// transient error if there is no such moment within `span`.
async fn cut(
    client: &Client,
    manifest: &mut Manifest,
    copier: &mut Copier<'_>,
    span: Duration,
) -> Result<()> {
    let (cluster, deadline, logs) = (&client.cluster, Instant::now() + span, copier.partitions());
    let read = manifest.topics.iter().filter(|it| it.is_read());
    let inputs = Vec::from_iter(read.flat_map(|it| it.each_partition()));
    let mut busy = None;
    loop {
        let look = async {
            let ends = copier.high_watermarks().await?;
            busy = first_difference(&logs, &ends, &copier.stable_ends().await?);
            // This waits for a transaction that has ended in the internal topics, but not yet in the group.
            let committed =
                if busy.is_none() { Some(cluster.committed(inputs.clone()).await?) } else { None };
            Result::Ok(committed.map(|committed| (ends, committed)))
        };
        let Ok(still) = timeout_at(deadline, look).await else { return Err(never_still(busy)) };
        if let Some((ends, committed)) = still? {
            copier.copy(Role::Changelog, &ends).await?;
            busy = first_difference(&logs, &ends, &copier.high_watermarks().await?);
            if busy.is_none() {
                let mut committed = committed.into_iter();
                for topic in manifest.topics.iter_mut().filter(|it| it.is_read()) {
                    topic.offsets = committed.by_ref().take(topic.partitions as usize).collect();
                }
                manifest.created = client.config.environment.now();
                return copier.copy_under_way(manifest, &ends).await;
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn first_difference(logs: &[TopicPartition], one: &[i64], other: &[i64]) -> Option<TopicPartition> {
    logs.iter()
        .zip(one.iter().zip(other))
        .find(|(_, (one, other))| one != other)
        .map(|it| it.0.clone())
}

fn never_still(busy: Option<TopicPartition>) -> Error {
    let message = "the application's transactions were never all finished at once";
    let error = Error::new(ErrorKind::Unavailable, message).advise(
        "An instance may be frozen, or have died with a transaction open. Try again after \
         transaction.timeout.ms, or stop the application first",
    );
    busy.iter().fold(error, Error::on_partition)
}
