//! Sliding windows.
//!
//! The set of a key's records within `difference` changes only where a record enters or leaves, so
//! each record has two windows: the one that ends at it, and the one that starts just after it, if
//! that holds anything. A window's stored timestamp is that of its latest record, from which the
//! windows that a new record calls for can be told, and filled from their neighbours.

use anyhow::Result;
use millbeck_core::{DropReason, Record};
use millbeck_processor::Context;
use millbeck_processor::store::{Timestamped, Windows};

use super::processor::Aggregator;
use crate::data::{Data, Millis, at, time};
use crate::table::Row;

enum Write<A> {
    /// The record goes into the window with this start, which had this before.
    Add(Millis, Row<A>),
    /// The window that starts just after the record has what its neighbour had without the record.
    Follow(Timestamped<A>),
}

/// The writes for a record at `moment`, in the order of Java's results. `near` has the key's windows
/// by start, from two differences before the record to just after it.
fn plan<A: Clone>(
    near: &[(Millis, Timestamped<A>)],
    moment: Millis,
    difference: Millis,
) -> Vec<Write<A>> {
    let find = |start| near.iter().find(|(other, _)| *other == start).map(|(_, sum)| sum);
    let latest = |sum: &Timestamped<A>| time(sum.timestamp);
    // No window starts before 0, so the one from there stands for all that would.
    let (own_start, early) = ((moment - difference).max(0), moment < difference);
    let (own, before) =
        (find(own_start), near.iter().rfind(|(start, _)| *start < own_start).map(|(_, sum)| sum));
    let around = near.iter().filter(|(start, _)| (own_start + 1..=moment).contains(start));

    let neighbour = around.clone().next_back().map(|(_, sum)| sum).or(own);
    let follow = neighbour.filter(|sum| latest(sum) > moment && find(moment + 1).is_none());
    let follow = follow.cloned().map(Write::Follow);
    let after_previous = before
        .or(own)
        .map(latest)
        .filter(|&previous| previous < moment)
        .map(|previous| previous + 1);
    let after_previous =
        after_previous.filter(|&start| start + difference >= moment && find(start).is_none());
    let after_previous = after_previous.map(|start| Write::Add(start, None));
    let around = around.map(|(start, sum)| Write::Add(*start, Some(sum.clone())));

    if early {
        return around
            .chain(follow)
            .chain(after_previous)
            .chain([Write::Add(0, own.cloned())])
            .collect();
    }
    let writes = around.rev();
    match own {
        // An earlier record of the same moment has made all the windows that this one calls for.
        Some(own) if latest(own) >= moment => {
            writes.chain([Write::Add(own_start, Some(own.clone()))]).collect()
        }
        Some(own) => writes
            .chain([Write::Add(own_start, Some(own.clone()))])
            .chain(after_previous)
            .chain(follow)
            .collect(),
        None => {
            let seed = before.filter(|sum| latest(sum) >= own_start).cloned();
            writes
                .chain(after_previous)
                .chain([Write::Add(own_start, seed)])
                .chain(follow)
                .collect()
        }
    }
}

impl<K: Data, V: Data, A: Data> Aggregator<K, V, A> {
    pub(super) fn add_sliding(
        &self,
        ctx: &mut Context<'_, Self>,
        windows: Windows<K, Timestamped<A>>,
        record: &Record<K, V>,
        difference: Millis,
        closed_to: Millis,
    ) -> Result<bool> {
        let (moment, mut taken) = (time(record.timestamp), false);
        if moment + difference < closed_to {
            ctx.count_drop(DropReason::Late);
            return Ok(false);
        }
        let store = ctx.store(windows);
        let near = store.fetch_range(&record.key, at(moment - 2 * difference)..=at(moment + 1));
        let near = near
            .map(|row| row.map(|(start, sum)| (time(start), sum)))
            .collect::<Result<Vec<_>>>()?;
        for write in plan(&near, moment, difference) {
            match write {
                Write::Add(start, _) if start + difference < closed_to => {
                    ctx.count_drop(DropReason::Late)
                }
                Write::Add(start, before) => {
                    self.add_to_window(ctx, windows, record, start, before)?;
                    taken = true;
                }
                Write::Follow(sum) => ctx.store(windows).put(&record.key, at(moment + 1), &sum)?,
            }
        }
        Ok(taken)
    }
}
