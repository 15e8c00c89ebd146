//! The steps of a rolling upgrade. Payments are fed all the while, since every wait feeds them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use crate::clients::{Clients, PARTITIONS};
use crate::instance::{Instance, Status};
use crate::model::{Payments, RATE};

/// The one instance with a `group.instance.id`, whose tasks wait for its replacement.
const STATIC_MEMBER: &str = "a";
const PATIENCE: Duration = Duration::from_secs(90);
const STEP: Duration = Duration::from_millis(100);
/// The load pauses while this many payments are uncommitted. If all are in one partition, that is 8 s
/// behind the others, which is within the application's grace however slow the machine is.
const MOST_UNCOMMITTED: u64 = 8 * RATE / PARTITIONS as u64;
/// How long the instances work together after each replacement.
pub const SIDE_BY_SIDE_SECONDS: u64 = 5;

/// With two standbys, each instance has a copy of every task. So whatever a replacement replays beyond the
/// latest records is state that it has failed to reuse.
const SETTINGS: &str = "num.standby.replicas=2 session.timeout.ms=4000 commit.interval.ms=500 \
                        checkpoint.interval.ms=1000 repartition.purge.interval.ms=5000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Old,
    New,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Close,
    Kill,
}

pub struct Rollout<'a> {
    pub clients: Clients,
    pub payments: Payments,
    /// How many payments have been written.
    pub fed: u64,
    /// By version.
    programs: [&'a Path; 2],
    settings: Vec<String>,
    directory: &'a Path,
    instances: BTreeMap<&'static str, (Version, Instance)>,
}

impl<'a> Rollout<'a> {
    pub fn new(
        broker: &str,
        programs: [&'a Path; 2],
        guarantee: Option<&str>,
        directory: &'a Path,
    ) -> Result<Self> {
        let id = format!("upgrade-{}", guarantee.unwrap_or("default"));
        let settings = format!("application.id={id} bootstrap.servers={broker} {SETTINGS}");
        let mut settings = Vec::from_iter(settings.split(' ').map(String::from));
        settings.extend(guarantee.map(|it| format!("processing.guarantee={it}")));
        let start = SystemTime::now().duration_since(UNIX_EPOCH)? - Duration::from_secs(3600);
        Ok(Self {
            clients: Clients::new(broker, &id)?,
            payments: Payments { start_ms: start.as_secs() * 1000 },
            fed: 0,
            programs,
            settings,
            directory,
            instances: BTreeMap::new(),
        })
    }

    pub fn start(&mut self, name: &'static str, version: Version) -> Result<()> {
        let mut settings = self.settings.clone();
        settings.extend((name == STATIC_MEMBER).then(|| format!("group.instance.id={name}")));
        let program = self.programs[version as usize];
        let instance = Instance::start(program, name, &settings, self.directory)?;
        self.instances.insert(name, (version, instance));
        Ok(())
    }

    /// Stops an instance, starts `version` on its state directory, and lets that work for a while.
    ///
    /// # Errors
    /// If the replacement has not reused the state that it found.
    pub fn replace(&mut self, name: &'static str, stop: Stop, version: Version) -> Result<()> {
        let (before, mut instance) = self.instances.remove(name).context("no such instance")?;
        if stop == Stop::Close {
            instance.ask_to_close();
            self.wait_until("a close", |_| instance.has_closed())?;
        }
        drop(instance);
        let ends_at_stop = self.clients.changelog_ends()?;
        if name != STATIC_MEMBER {
            self.wait_until("the others to take over", |rollout| {
                Ok(rollout.statuses()?.iter().map(|it| it.running_tasks).sum::<u64>() == 6)
            })?;
        }
        self.start(name, version)?;
        self.settle()?;
        self.feed_for(SIDE_BY_SIDE_SECONDS)?;
        let (status, ends) = (self.instances[name].1.status()?, self.clients.changelog_ends()?);
        println!(
            "  {name}: {before:?}, {stop:?}, {version:?}. Replayed {} of {ends} changelog offsets",
            status.replayed
        );
        // A rebuild replays all that was there at the stop. Half of it leaves room for standbys that lagged.
        let most = ends - ends_at_stop / 2;
        ensure!(status.replayed <= most, "{name} has replayed what it had on disk");
        Ok(())
    }

    pub fn close_all(&mut self) -> Result<()> {
        while let Some((_, (_, mut instance))) = self.instances.pop_first() {
            instance.ask_to_close();
            self.wait_until("a close", |_| instance.has_closed())?;
        }
        Ok(())
    }

    /// Waits until each instance runs two of the six tasks, and has standbys of the others.
    pub fn settle(&mut self) -> Result<()> {
        self.wait_until("the tasks to be shared out", |rollout| {
            Ok(rollout.statuses()?.iter().all(|it| (it.running_tasks, it.standbys) == (2, 4)))
        })
    }

    fn statuses(&self) -> Result<Vec<Status>> {
        self.instances.values().map(|(_, instance)| instance.status()).collect()
    }

    /// The version of the group's leader, or `None` during a rebalance.
    pub fn leader(&self) -> Option<Version> {
        let client_id = self.clients.leader()?;
        let leader = self.instances.iter().find(|(name, _)| client_id.starts_with(**name));
        leader.map(|(_, (version, _))| *version)
    }

    pub fn expect_leader(&mut self, version: Version) -> Result<()> {
        let what = format!("a leader that is {version:?}");
        self.wait_until(&what, |rollout| Ok(rollout.leader() == Some(version)))?;
        println!("  The leader is {version:?}, with both versions at work");
        Ok(())
    }

    /// Feeds the payments of so many seconds of event time.
    pub fn feed_for(&mut self, seconds: u64) -> Result<()> {
        let end = self.fed + seconds * RATE;
        self.wait_until("payments to be committed", |rollout| Ok(rollout.fed >= end))
    }

    /// # Errors
    /// If that takes too long, or if meanwhile an instance ends or rebuilds a store.
    pub fn wait_until(
        &mut self,
        what: &str,
        mut is_done: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<()> {
        let began = Instant::now();
        while !is_done(self)? {
            ensure!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
            let next_step = Instant::now() + STEP;
            for (name, (_, instance)) in &mut self.instances {
                instance.has_closed()?;
                ensure!(instance.status()?.rebuilt_stores == 0, "{name} has rebuilt a store");
            }
            if self.fed - self.clients.committed_payments()? < MOST_UNCOMMITTED {
                let end = self.fed + RATE * STEP.as_millis() as u64 / 1000;
                self.clients.write(self.payments, self.fed..end)?;
                self.fed = end;
            }
            std::thread::sleep(next_step.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }
}
