//! Detects lost offsets, records and internal topics, and refuses to continue where that would skip records
//! or apply them twice.
//!
//! Committed offsets and internal topics can each be lost, so each holds evidence of the other:
//!
//! | Lost | Evidence | File |
//! |---|---|---|
//! | An input's committed offset | A control record, or a changelog with records | `offsets` |
//! | Unread records | The committed offset lies outside the partition | `offsets` |
//! | The end of an input, or of a changelog | A position and its leader epoch, in the committed offsets | `offsets`, `changelogs` |
//! | A changelog or repartition topic | Its writers committed another topic id, or reported it | `topics` |
//!
//! A *control record* or *report* is what an instance has written to the application's control topic,
//! through which the instances coordinate.

pub(crate) mod changelogs;
pub(crate) mod offsets;
pub(crate) mod topics;

use millbeck_processor::topology::Topology;

use crate::cluster::{Cluster, Result};
use crate::config::{ACCEPTED_LOSSES, Config};
use crate::topics::Topics;

/// Checks for the losses that can be detected before any task starts. Writes nothing.
pub(crate) async fn check(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
    topics: &Topics,
) -> Result<()> {
    // The control topic is the only internal topic, so there is no changelog or repartition topic to check.
    if topics.plan.internal.len() == 1 {
        return Ok(());
    }
    // Listing the offsets is the only request that fails at once if the ACL for the group is missing.
    if cluster.offsets_of(config.application_id()).await?.is_empty() {
        offsets::check_first_start(cluster, topology, config, topics).await
    } else {
        topics::check(cluster, topology, config, topics).await
    }
}

/// The `key=value` setting that accepts the loss in `topics`, for the advice in an error.
pub(crate) fn accepting<'a>(
    config: &'a Config,
    topics: impl IntoIterator<Item = &'a str>,
) -> String {
    let all = config.accepted_losses.iter().map(String::as_str).chain(topics);
    format!("{ACCEPTED_LOSSES}={}", Vec::from_iter(all).join(","))
}

/// The advice for a loss that leaves the state and the offsets at odds: the way that keeps the state, and the way that
/// needs no savepoint.
fn ways_back(config: &Config) -> String {
    let id = config.application_id();
    format!(
        "To go back to a savepoint's state, run `millbeck savepoint restore {id} --from URL --execute`. To process the \
         input again with no state, run `millbeck reset {id} --execute`"
    )
}
