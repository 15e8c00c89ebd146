//! Detects that a changelog has lost committed records from its end, as it does in an unclean leader election.
//!
//! A store that is restored from such a changelog lacks writes whose input will not be read again. So each task
//! commits where its changelogs end, as memos: named numbers in its offsets' metadata. With the leader epoch in
//! them, the loss shows even after the log has grown again. They also expose a deposed leader, whose log ends
//! too early.

use std::ops::Range;

use millbeck_core::partitioner::hash_key;
use millbeck_core::{Error, ErrorKind, LogPosition, TopicPartition};
use millbeck_processor::task::Remembered;
use millbeck_processor::task::memo_names::CHANGELOG_END;

use super::{accepting, ways_back};
use crate::cluster::{Cluster, Ends, Result};
use crate::topics::{AppContext, Topics};

/// The name, without a leader epoch, of the memo for the changelog with this topic id.
pub(crate) fn memo_name(log_id: u128) -> String {
    format!("{CHANGELOG_END}{:08x}", hash_key(&log_id.to_be_bytes()))
}

/// The memos for a task whose changelogs have these `ends`.
pub(crate) fn memos(topics: &Topics, ends: &Ends) -> Remembered {
    let memo = |(changelog, end): (&TopicPartition, &LogPosition)| {
        let epoch = end.leader_epoch.map(|epoch| format!(" {epoch}")).unwrap_or_default();
        ((memo_name(topics.log_id(&changelog.topic)) + &epoch).into(), end.offset)
    };
    ends.iter().filter(|(_, end)| end.offset > 0).map(memo).collect()
}

/// The end that a task's `memos` give for the changelog with this topic id.
pub(crate) fn committed_end(log_id: u128, memos: &Remembered) -> Option<LogPosition> {
    let own = memo_name(log_id);
    let ends = memos.iter().filter_map(|(name, offset)| {
        Some(LogPosition {
            offset: *offset,
            leader_epoch: name.strip_prefix(&own)?.trim().parse().ok(),
        })
    });
    ends.max_by_key(|end| end.offset)
}

/// Moves the `known` ends of a task's changelogs on to those that have just been `written`. Fails if a changelog
/// has been cut short in between, since committing its new end would hide that.
pub(crate) async fn advance(cluster: &dyn Cluster, known: &mut Ends, written: &Ends) -> Result<()> {
    for (changelog, before) in known {
        let Some(&now) = written.get(changelog) else { continue };
        let mut is_cut = now.offset < before.offset;
        if now.leader_epoch != before.leader_epoch {
            // Checking `now` first makes the client look for metadata that has the new epoch.
            for position in [now, *before] {
                is_cut |= cluster.truncation(changelog, position).await?.is_some();
            }
        }
        if is_cut {
            let error = Error::new(
                ErrorKind::Unavailable,
                "a changelog has been cut short while it was written",
            );
            return Err(error.on_partition(changelog).at_offset(before.offset));
        }
        // An older end with its epoch is better evidence than a newer one without.
        if now.leader_epoch.is_some() || before.leader_epoch.is_none() {
            *before = now;
        }
    }
    Ok(())
}

/// The extent of a changelog, up to whose end its store is to be restored.
///
/// # Errors
/// If the changelog no longer has all that the task with these `memos` had written when it last committed, unless
/// the user has accepted that loss.
pub(crate) async fn checked_extent(
    (app, topics): (&AppContext, &Topics),
    changelog: &TopicPartition,
    memos: &Remembered,
) -> Result<Range<i64>> {
    let committed = committed_end(topics.log_id(&changelog.topic), memos).unwrap_or_default();
    let (extent, truncation) = app.cluster.extent_since(changelog, committed).await?;
    let end = truncation.unwrap_or(extent.end);
    if end >= committed.offset {
        return Ok(extent);
    }
    let message = format!(
        "a changelog has been cut short at offset {end}, and the committed offsets count on what it held up to {}",
        committed.offset
    );
    let loss = Error::new(ErrorKind::Topic, message).on_partition(changelog);
    if app.config.accepted_losses.contains(&*changelog.topic) {
        tracing::error!("{loss}. Going on without those writes");
        return Ok(extent);
    }
    Err(loss.advise(format!(
        "Nothing has been changed. Look for an unclean leader election. {}. To go \
         on without those writes, set {}",
        ways_back(&app.config),
        accepting(&app.config, [&*changelog.topic])
    )))
}
