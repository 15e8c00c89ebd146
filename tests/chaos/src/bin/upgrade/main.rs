//! Replaces three running instances of an earlier version with new ones, one by one and under load, and audits
//! their results. `scripts/upgrade` builds the two programs that are its arguments, and gives it a broker.

mod clients;
mod instance;
mod model;
mod rollout;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::rollout::{Rollout, SIDE_BY_SIDE_SECONDS, Stop, Version};

/// Enough event time for all of a payment's results. The last is the left join's, which can take its window
/// and its grace twice over.
const CLOSING_SECONDS: u64 = 30;

fn main() -> Result<()> {
    let [_, old, new] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: upgrade OLD_PROGRAM NEW_PROGRAM")
    };
    let broker =
        std::env::var("MILLBECK_TEST_BROKER").context("MILLBECK_TEST_BROKER is not set")?;
    // Otherwise OpenSSL would free its state at exit, under clients that are still closing.
    openssl::init();
    for guarantee in [Some("exactly_once_v2"), None] {
        println!("With processing.guarantee {}:", guarantee.unwrap_or("not set"));
        let directory = tempfile::TempDir::with_prefix("upgrade-")?;
        let programs = [old, new].map(Path::new);
        let outcome = Rollout::new(&broker, programs, guarantee, directory.path())
            .and_then(|rollout| upgrade(rollout, guarantee.is_some()));
        outcome.with_context(|| format!("the logs are in {}", directory.keep().display()))?;
    }
    Ok(())
}

fn upgrade(mut rollout: Rollout<'_>, is_old_exactly_once: bool) -> Result<()> {
    // The first member of the group stays its leader until it leaves.
    for name in ["a", "b", "c"] {
        rollout.start(name, Version::Old)?;
        rollout.wait_until("a leader", |rollout| Ok(rollout.leader().is_some()))?;
    }
    rollout.settle()?;
    // So that the old version has closed windows and expired rows of its own.
    rollout.feed_for(CLOSING_SECONDS)?;

    rollout.replace("b", Stop::Close, Version::New)?;
    // The old instances take over what a new one has committed, and its open transaction.
    rollout.replace("b", Stop::Kill, Version::New)?;
    rollout.expect_leader(Version::Old)?;
    rollout.replace("a", Stop::Kill, Version::New)?;
    if rollout.leader() == Some(Version::Old) {
        rollout.replace("c", Stop::Close, Version::Old)?;
    }
    rollout.expect_leader(Version::New)?;
    rollout.replace("c", Stop::Kill, Version::New)?;

    // The new default is exactly-once, so from here on not even a crash may repeat a payment.
    let exact_from = if is_old_exactly_once { 0 } else { rollout.fed };
    rollout.feed_for(SIDE_BY_SIDE_SECONDS)?;
    rollout.replace("b", Stop::Kill, Version::New)?;

    let (payments, audited) = (rollout.payments, rollout.fed);
    rollout.feed_for(CLOSING_SECONDS)?;
    let finished = rollout.wait_until("the last results", |rollout| {
        let findings = payments.audit(&rollout.clients.results()?, exact_from, audited);
        Ok(findings.values().all(|found| found.lost == 0))
    });
    let results = rollout.close_all().and_then(|()| rollout.clients.results())?;
    let findings = payments.audit(&results, exact_from, audited);
    ensure!(findings.is_empty(), "the audit has failed: {findings:?}");
    finished?;
    let repeats: u64 = payments.audit(&results, 0, 0).values().map(|it| it.duplicated).sum();
    println!(
        "  {audited} payments, {} results: none lost or wrong, none doubled from payment {exact_from} on, \
         {repeats} repeats before that",
        results.len()
    );
    Ok(())
}
