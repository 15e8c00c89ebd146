//! Savepoints, on a real broker. `ledger` is an application with every common kind of state, and its model.

mod cuts;
mod files;
mod interruptions;
mod late_records;
mod ledger;
mod rescaling;
#[cfg(feature = "object-store")]
mod s3;
mod seeds;

use std::collections::BTreeMap;

use millbeck::Error;
use millbeck::savepoint::{Location, Progress, Restore, Savepoint};

use crate::bed::*;

const QUIETLY: Progress<'static> = &|_, _| {};

/// A service must be able to spawn the library's futures.
fn sendable<F: Future + Send>(future: F) -> F {
    future
}

fn folder(bed: &Bed) -> Location {
    Location::directory(bed.state.path().join("savepoints"))
}

async fn try_save(bed: &Bed) -> Result<Savepoint, Error> {
    within(sendable(Savepoint::create(&bed.config().build()?, &folder(bed), QUIETLY))).await
}

pub async fn save(bed: &Bed) -> Savepoint {
    try_save(bed).await.unwrap()
}

pub async fn restore(bed: &Bed, savepoint: &Savepoint, options: Restore) -> Result<(), Error> {
    let plan =
        within(sendable(savepoint.plan_restore(&bed.config().build()?, options, QUIETLY))).await?;
    within(sendable(plan.execute(QUIETLY))).await
}

/// Runs `millbeck savepoint VERB APP FLAGS`.
async fn command(bed: &Bed, verb: &str, flags: &str) -> Result<String, String> {
    let server = &bed.broker().address;
    crate::cli::tool(format!("savepoint {verb} {} --bootstrap-server {server} {flags}", bed.id))
        .await
}

/// The rows of a store of numbers, from its changelog. No key may be in two partitions.
async fn rows(bed: &Bed, store: &str) -> BTreeMap<Vec<u8>, i64> {
    let mut all = BTreeMap::new();
    for records in bed.broker().partitions(&bed.name(&format!("{store}-changelog"))).await {
        let latest = BTreeMap::from_iter(records.into_iter().map(|it| (it.key.unwrap(), it.value)));
        for (key, value) in latest.into_iter().filter(|it| it.1.is_some()) {
            assert_eq!(
                all.insert(key, long(&value)),
                None,
                "a key of {store} is in two partitions"
            );
        }
    }
    all
}

/// The rows of a store in which each of the keys `k0`, `k1`, ... has the number `each`.
fn even_rows(keys: usize, each: i64) -> BTreeMap<Vec<u8>, i64> {
    (0..keys).map(|key| (format!("k{key}").into_bytes(), each)).collect()
}
