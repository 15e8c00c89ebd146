//! Infers from sampled keys how each topic that feeds a store is partitioned, and detects two that
//! disagree.
//!
//! A key *fits* a partitioner if it was found in the partition that the partitioner would choose. A topic
//! may have any partitioner, and it is fine for two topics to share an unknown one. So a key that fits no
//! known partitioner proves nothing by itself. Only these cases prove a mismatch:
//!
//! - one key is seen in different partitions of two topics;
//! - one topic is known to have a certain partitioner, and a key of the other does not fit it;
//! - one topic fits a partitioner too well for chance, and many keys of the other do not fit it.
//!
//! A *feeder* is a way by which keys reach a store, usually a topic. A *misfit* is a key that does not fit.
//! Equal keys *meet* if they reach the same task.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, ErrorKind};

use super::partitioners::{CUSTOM, Partitioners};
use crate::plan::StorePlan;

/// The most keys that are remembered for each [`Feeder`] of each store.
const MOST_KEYS: usize = 2048;
/// A topic is assumed to use a partitioner once the odds that its keys fit by chance are one in 2 to this
/// power.
const CONVINCING_BITS: f64 = 24.0;
/// The fewest keys that must fail to fit an inferred partitioner to prove a mismatch. A custom partitioner
/// may treat a few keys specially, and the rest as a known one does.
const FEWEST_MISFITS: u32 = 4;

/// The partition in which a key was found, and the partition count of its topic.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub partition: u32,
    pub partitions: u32,
}

impl Place {
    #[inline]
    pub fn fits(self, partitioner: Partitioner, key: &[u8]) -> bool {
        partitioner.partition(key, self.partitions) == self.partition
    }
}

fn hash_of(key: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
}

/// How a key came to be in a task's part of a store.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Feeder {
    /// An input topic. `known` is the partitioner that it is certain to have, if any.
    Topic { name: Arc<str>, known: Option<Partitioner> },
    /// Whatever has filled the store before the task started.
    Stored,
    /// An operator that has changed the record's key, with no repartition after it.
    KeyChange,
}

/// What the sampled keys of one feeder have shown.
struct Evidence {
    feeder: Feeder,
    /// The partition in which each key was seen, by the key's hash.
    keys: HashMap<u64, u32>,
    /// For each partitioner, one bit for each of the last `count` keys. The bit is set if the key did not
    /// fit.
    misfits: [u64; Partitioner::ALL.len()],
    /// How many keys `misfits` covers: at most 64.
    count: u32,
    /// Whether one key has been in two partitions, as in a topic that is copied to every task.
    is_spread: bool,
}

impl Evidence {
    fn new(feeder: Feeder) -> Self {
        Self {
            feeder,
            keys: HashMap::new(),
            misfits: Default::default(),
            count: 0,
            is_spread: false,
        }
    }

    /// Records a key. Returns `false` if the key had already been seen in this partition.
    fn add(&mut self, hash: u64, key: &[u8], place: Place) -> bool {
        if self.keys.len() == MOST_KEYS {
            self.keys.clear();
        }
        let before = self.keys.insert(hash, place.partition);
        if before == Some(place.partition) {
            return false;
        }
        self.is_spread |= before.is_some();
        self.count = u64::BITS.min(self.count + 1);
        for (misfits, partitioner) in self.misfits.iter_mut().zip(Partitioner::ALL) {
            *misfits = *misfits << 1 | u64::from(!place.fits(partitioner, key));
        }
        true
    }

    fn misfits(&self, partitioner: Partitioner) -> u32 {
        self.misfits[partitioner as usize].count_ones()
    }

    /// The first partitioner that all of the last `count` keys fit.
    fn fitting(&self) -> Option<Partitioner> {
        Partitioner::ALL.into_iter().find(|&it| self.misfits(it) == 0)
    }

    fn known(&self) -> Option<Partitioner> {
        if let Feeder::Topic { known, .. } = self.feeder { known } else { None }
    }

    fn topic(&self) -> Option<&str> {
        if let Feeder::Topic { name, .. } = &self.feeder { Some(name) } else { None }
    }

    /// Whether the keys of `other` prove that it is partitioned differently from this feeder. `hash` is the
    /// hash of the latest key.
    fn rules_out(&self, other: &Self, store: &StorePlan, hash: u64, partitions: u32) -> bool {
        // A processor may store keys of its own beside those of its records.
        let must_meet = |it: &Self| it.topic().is_some() || store.has_record_keys;
        let is_join = store.has_several_inputs && must_meet(other);
        let places = self.keys.get(&hash).zip(other.keys.get(&hash));
        let is_split = places.is_some_and(|(one, other)| one != other)
            && (is_join && must_meet(self) || self.fitting().and(other.fitting()).is_some());
        let breaks_known = self.known().is_some_and(|it| other.misfits(it) > 0) && must_meet(other);
        let is_convincing = f64::from(self.count) * f64::from(partitions).log2() >= CONVINCING_BITS;
        let breaks_fitting = self
            .fitting()
            .filter(|_| is_join && is_convincing)
            .is_some_and(|it| other.misfits(it) >= FEWEST_MISFITS.max(other.count / 3));
        is_split || breaks_known || breaks_fitting
    }
}

/// The evidence for one store.
#[derive(Default)]
struct OfStore {
    partitions: u32,
    feeders: Vec<Evidence>,
    /// For each partitioner, whether a key has been written that does not fit it.
    is_broken: [bool; Partitioner::ALL.len()],
}

/// What the tasks of one instance have seen of how their stores' keys are partitioned. Clones share the
/// data.
#[derive(Clone, Default)]
pub struct Placements(Arc<Mutex<BTreeMap<Arc<str>, OfStore>>>);

millbeck_core::debug_by_name!(Placements);

impl Placements {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Arc<str>, OfStore>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes which partitioners a key that was written to the store does not fit.
    pub(crate) fn note_written(&self, store: &StorePlan, key: &[u8], place: Place) {
        let mut stores = self.lock();
        let is_broken = &mut stores.entry(store.name.clone()).or_default().is_broken;
        is_broken.iter_mut().zip(Partitioner::ALL).for_each(|(is, it)| *is |= !place.fits(it, key));
    }

    /// The first partitioner that all sampled keys of a store fit.
    pub fn of_store(&self, store: &str) -> Option<Partitioner> {
        let is_broken = self.lock().get(store).map(|it| it.is_broken).unwrap_or_default();
        Partitioner::ALL.into_iter().find(|&it| !is_broken[it as usize])
    }

    /// The stores that have a key in another partition than Java's partitioner gives it.
    pub fn irregular_stores(&self) -> BTreeSet<String> {
        let stores = self.lock();
        let irregular = stores.iter().filter(|it| it.1.is_broken[Partitioner::Murmur2 as usize]);
        irregular.map(|(name, _)| name.to_string()).collect()
    }

    /// Records a sampled key of a store, and fails if it proves that equal keys reach different tasks.
    pub(crate) fn note(
        &self,
        store: &StorePlan,
        feeder: Feeder,
        key: &[u8],
        place: Place,
    ) -> Result<(), Error> {
        if !store.copartitioned {
            return Ok(());
        }
        let mut stores = self.lock();
        let (hash, of_store) = (hash_of(key), stores.entry(store.name.clone()).or_default());
        if std::mem::replace(&mut of_store.partitions, place.partitions) != place.partitions {
            of_store.feeders.clear();
        }
        let feeders = &mut of_store.feeders;
        let index = feeders.iter().position(|it| it.feeder == feeder).unwrap_or_else(|| {
            feeders.push(Evidence::new(feeder));
            feeders.len() - 1
        });
        if !feeders[index].add(hash, key, place) {
            return Ok(());
        }
        let own = &feeders[index];
        if own.feeder == Feeder::KeyChange {
            return if own.is_spread { Err(not_repartitioned(store)) } else { Ok(()) };
        }
        if let Some(known) = own.known().filter(|&known| !place.fits(known, key)) {
            return Err(not_as_set(own, known));
        }
        let is_rival = |it: &&Evidence| {
            it.topic() != own.topic() && it.feeder != Feeder::KeyChange && !it.is_spread
        };
        let mut rivals = feeders.iter().filter(is_rival).filter(|_| !own.is_spread);
        let clashes = |other: &&Evidence| {
            own.rules_out(other, store, hash, place.partitions)
                || other.rules_out(own, store, hash, place.partitions)
        };
        rivals.find(clashes).map_or(Ok(()), |other| {
            Err(disagreement(store, own, other).advise(
                "Results so far may lack matches. To process the input again, restore a savepoint from before \
                 the mismatch, or else start afresh with `millbeck reset`",
            ))
        })
    }

    /// Checks that a repartition topic which is to feed a store agrees with keys that exist already.
    /// `keys`, each with its partition, are from another `topic` that feeds the store, or with `None` from
    /// the store's changelog.
    ///
    /// # Errors
    /// If a key does not fit the repartition topic's `partitioner`, unless the keys are copied to several
    /// partitions.
    pub fn compare(
        store: &StorePlan,
        (repartition, partitioner): (&str, Partitioner),
        (topic, partitions): (Option<&str>, u32),
        keys: &[(Vec<u8>, u32)],
    ) -> Result<(), Error> {
        let feeder = |name: &str, known| Feeder::Topic { name: name.into(), known };
        let mut other = Evidence::new(topic.map_or(Feeder::Stored, |name| feeder(name, None)));
        let mut clash = false;
        for (key, partition) in keys {
            let place = Place { partition: *partition, partitions };
            other.add(hash_of(key), key, place);
            clash |= !place.fits(partitioner, key);
        }
        if !clash || other.is_spread {
            return Ok(());
        }
        Err(disagreement(store, &Evidence::new(feeder(repartition, Some(partitioner))), &other))
    }
}

/// The error for two feeders of a store that are partitioned differently.
fn disagreement(store: &StorePlan, one: &Evidence, other: &Evidence) -> Error {
    let (one, other) = if other.known().is_some() { (other, one) } else { (one, other) };
    let describe = |it: &Evidence| {
        let how = it
            .known()
            .or(it.fitting())
            .map_or("in an unknown way, or in another encoding".into(), |it| {
                format!("by {}", it.name())
            });
        match it.topic() {
            Some(topic) => format!("the keys of {topic:?} are partitioned {how}"),
            None => format!("the keys that the store has already are partitioned {how}"),
        }
    };
    let message = format!(
        "equal keys would not meet in the store {:?}: {}, and {}",
        store.name,
        describe(one),
        describe(other)
    );
    let (key, topic) = (Partitioners::KEY, other.topic().or(one.topic()).unwrap_or_default());
    let way_on = match (one.topic().filter(|_| one.known().is_some()), other.fitting()) {
        (Some(ours), Some(theirs)) => format!("Set {key}={ours}:{}", theirs.name()),
        _ if one.topic().and(other.topic()).is_none() => {
            "To keep the state, go back to the earlier partitioning. Or start afresh with `millbeck reset`".into()
        }
        _ => "Give both the same key serde, and send each through `.repartition(\"name\")`".into(),
    };
    Error::new(ErrorKind::Topic, message)
        .on_topic(topic)
        .advise(way_on)
        .advise(format!("If they need not meet, set {key}={topic}:{CUSTOM}"))
}

/// The error for a key that does not fit the partitioner that its topic is known to have.
fn not_as_set(evidence: &Evidence, known: Partitioner) -> Error {
    let message = format!("a key is not in the partition that {} gives it", known.name());
    Error::new(ErrorKind::Topic, message).on_topic(evidence.topic().unwrap_or_default()).advise(format!(
        "Set {} to what this record was written with. A repartition topic must be empty before that changes",
        Partitioners::KEY
    ))
}

fn not_repartitioned(store: &StorePlan) -> Error {
    let message = format!(
        "one key has reached the store {:?} in two tasks, since it was changed and not repartitioned",
        store.name
    );
    Error::new(ErrorKind::Topology, message).advise(
        "Put `.repartition(\"name\")` before the processor. If each task is to keep its own part of a key, \
         build the store `.without_copartitioning()`",
    )
}
