//! Which fault comes when, and how each begins and ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::brokers::Brokers;
use crate::clients::Clients;
use crate::database::Database;
use crate::instances::Instances;
use crate::proxy::{Effect, Proxy, Rule};
use crate::{NODES, Options};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Instance(Blow),
    Network(Effect),
    /// The leader of this topic's first partition.
    KillLeaderOf(&'static str),
    CrashDatabase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Blow {
    Freeze,
    Kill,
    Close,
    DeleteState,
    CorruptFile,
    FullDisk,
}

const DECK: [Fault; 15] = [
    Fault::Instance(Blow::Freeze),
    Fault::Instance(Blow::Freeze),
    Fault::Instance(Blow::Kill),
    Fault::Instance(Blow::Kill),
    Fault::Instance(Blow::Close),
    Fault::Instance(Blow::DeleteState),
    Fault::Instance(Blow::CorruptFile),
    Fault::Instance(Blow::FullDisk),
    Fault::Network(Effect::Cut),
    Fault::Network(Effect::HoldRequests),
    Fault::Network(Effect::HoldReplies),
    Fault::KillLeaderOf("bank-balances-changelog"),
    Fault::KillLeaderOf("__consumer_offsets"),
    Fault::KillLeaderOf("__transaction_state"),
    Fault::CrashDatabase,
];

/// A fault that has begun.
#[derive(Clone, Copy, Debug)]
enum Harm {
    Instance(usize, Blow),
    Network(Rule),
    Broker(usize),
    Database,
}

pub struct Saboteur {
    dice: StdRng,
    gap_ms: u64,
    spares_instances: bool,
    /// What is left of a shuffled deck, so that every kind comes soon.
    deck: Vec<Fault>,
    began: Instant,
    next: Instant,
    /// With when each ends.
    active: Vec<(Instant, Harm)>,
    counts: BTreeMap<String, u64>,
}

impl Saboteur {
    pub fn new(options: &Options) -> Self {
        let (dice, (deck, active, counts)) =
            (StdRng::seed_from_u64(options.seed), Default::default());
        let (gap_ms, spares_instances, began) = (options.gap * 1000, options.soak, Instant::now());
        Self {
            dice,
            gap_ms,
            spares_instances,
            deck,
            began,
            next: began + Duration::from_secs(2),
            active,
            counts,
        }
    }

    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn summary(&self) -> String {
        Vec::from_iter(self.counts.iter().map(|(fault, count)| format!("{count:4} {fault}")))
            .join("\n")
    }

    /// Ends the faults whose time is up, and begins one if that is due.
    pub fn step(
        &mut self,
        may_begin: bool,
        instances: &mut Instances,
        brokers: &mut Brokers,
        database: &mut Option<Database>,
        proxy: &Proxy,
        clients: &Clients,
    ) -> Result<()> {
        let now = Instant::now();
        for (_, harm) in self.active.extract_if(.., |(end, _)| *end <= now) {
            match harm {
                Harm::Instance(node, blow) => mend(instances, node, blow)?,
                Harm::Network(rule) => {
                    proxy.rules.send_modify(|rules| rules.retain(|it| *it != rule))
                }
                Harm::Broker(node) => brokers.held[node] = false,
                Harm::Database => database.iter_mut().try_for_each(Database::restart)?,
            }
        }
        if !may_begin || now < self.next {
            return Ok(());
        }
        if self.deck.is_empty() {
            let ends_one =
                |fault: &Fault| matches!(fault, Fault::Instance(blow) if *blow != Blow::Freeze);
            self.deck.extend(DECK.iter().filter(|it| !(self.spares_instances && ends_one(it))));
            self.deck.shuffle(&mut self.dice);
        }
        let Some(fault) = self.deck.pop() else { return Ok(()) };
        let harm = match fault {
            Fault::Instance(blow) => self.strike(instances, blow)?,
            Fault::Network(effect) => {
                let mut one =
                    |odds| self.dice.random_bool(odds).then(|| self.dice.random_range(0..NODES));
                let rule = Rule { effect, instance: one(0.7), broker: one(0.4) };
                proxy.rules.send_modify(|rules| rules.push(rule));
                Some(Harm::Network(rule))
            }
            Fault::CrashDatabase => match database.as_mut().filter(|it| it.is_up()) {
                Some(database) => database.crash().map(|()| Some(Harm::Database))?,
                None => None,
            },
            // Two brokers down would leave nothing to test: no write has enough replicas then.
            Fault::KillLeaderOf(_) if !brokers.are_up() => None,
            Fault::KillLeaderOf(topic) => {
                let leader = clients.leader_if_healthy(topic);
                leader.into_iter().try_for_each(|node| brokers.kill(node))?;
                leader.inspect(|&node| brokers.held[node] = true).map(Harm::Broker)
            }
        };
        let Some(harm) = harm else { return Ok(()) };
        // Some are over before anyone notices, and some outlast a session and a transaction.
        let lasts = Duration::from_millis(self.dice.random_range(100..9000));
        eprintln!(
            "{:6.1}s {fault:?}: {harm:?}, for {lasts:.1?}",
            self.began.elapsed().as_secs_f64()
        );
        *self.counts.entry(format!("{fault:?}")).or_default() += 1;
        self.active.push((now + lasts, harm));
        self.next = now + Duration::from_millis(self.dice.random_range(0..2 * self.gap_ms));
        Ok(())
    }

    /// `None` if there is nothing to strike at present.
    fn strike(&mut self, instances: &mut Instances, blow: Blow) -> Result<Option<Harm>> {
        let is_hit = |node| {
            self.active.iter().any(|it| matches!(it.1, Harm::Instance(hit, _) if hit == node))
        };
        let free = Vec::from_iter((0..NODES).filter(|&node| !is_hit(node)));
        let Some((&node, id)) =
            free.choose(&mut self.dice).and_then(|it| Some((it, instances.id(*it)?)))
        else {
            return Ok(None);
        };
        match blow {
            Blow::Freeze => instances.signal(node, "STOP")?,
            Blow::Kill => instances.kill(node),
            // A process that has only just started would die of the signal, and count as a failure.
            Blow::Close if !catches_interrupts(id) => return Ok(None),
            Blow::Close => instances.signal(node, "INT")?,
            Blow::DeleteState => {
                if self.dice.random_bool(0.5) {
                    instances.kill(node);
                }
                // One that runs may be making files meanwhile.
                let _ = std::fs::remove_dir_all(instances.state_dir(node));
            }
            Blow::CorruptFile => {
                let mut files = instances.files(node);
                files.retain(|file| file.extension().is_some_and(|it| it == "redb"));
                let Some(file) = files.choose(&mut self.dice) else { return Ok(None) };
                instances.kill(node);
                let Ok(file) = File::options().write(true).open(file) else { return Ok(None) };
                self.corrupt(&file)?;
            }
            Blow::FullDisk => limit_files(id, "0")?,
        }
        instances.held[node] = true;
        instances.excused[node] |= matches!(blow, Blow::DeleteState | Blow::FullDisk);
        Ok(Some(Harm::Instance(node, blow)))
    }

    fn corrupt(&mut self, file: &File) -> Result<()> {
        let length = file.metadata()?.len().max(1);
        if self.dice.random_bool(0.3) {
            return Ok(file.set_len(self.dice.random_range(0..length))?);
        }
        // Much of a file is free space, so one blot would often hit nothing.
        for _ in 0..=length >> 16 {
            file.write_all_at(&self.dice.random::<[u8; 16]>(), self.dice.random_range(0..length))?;
        }
        Ok(())
    }
}

fn mend(instances: &mut Instances, node: usize, blow: Blow) -> Result<()> {
    instances.held[node] = false;
    match (blow, instances.id(node)) {
        (Blow::Freeze, _) => instances.signal(node, "CONT"),
        (Blow::FullDisk, Some(id)) => limit_files(id, "unlimited"),
        _ => Ok(()),
    }
}

/// Whether the process has installed its handler for SIGINT.
fn catches_interrupts(process: u32) -> bool {
    const SIGINT_BIT: u64 = 1 << 1;
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    // Until the child has become the bank, it has the handlers of this program.
    status.starts_with("Name:\tbank\n")
        && caught
            .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
            .is_some_and(|mask| mask & SIGINT_BIT != 0)
}

/// With a limit of 0 every write to a file fails. Unlike a small file system, that needs no root.
fn limit_files(process: u32, bytes: &str) -> Result<()> {
    let arguments = [format!("--pid={process}"), format!("--fsize={bytes}:")];
    ensure!(Command::new("prlimit").args(arguments).status()?.success(), "prlimit failed");
    Ok(())
}
