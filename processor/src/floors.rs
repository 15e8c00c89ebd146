//! *Floors*: the times that a task's keys had reached in their old tasks, before a rescale.
//!
//! A task that takes keys from several old ones starts at the earliest of their times, so that no window closes early.
//! By that time alone, the keys of a faster old task would find windows open that were closed, and rows alive that had
//! expired. So whatever judges one key by a clock takes the later of the clock's time and the key's floor. Whatever
//! closes or expires things for all keys goes by the clock alone.
//!
//! The restore of a savepoint commits the floors as *memos*, which are named numbers in the offsets' metadata. The task
//! commits each again until its own clock has passed it. Most tasks have none, and pay one comparison for each lookup.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Serde, Timestamp};

use crate::memos::names::{Kind, short_name};
use crate::plan::{Id, StorePlan};

/// The keys that a partitioner puts in one partition out of so many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyShare {
    /// The partitioner.
    pub partitioner: Partitioner,
    /// The partition's number.
    pub partition: u32,
    /// The partition count.
    pub partitions: u32,
}

/// The time that one clock had reached for some keys before a rescale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Floor {
    /// Stands for the memo in which the clock's own time is committed.
    clock: String,
    /// The keys for which the floor holds.
    pub keys: KeyShare,
    time: Timestamp,
}

impl Floor {
    /// A floor under the time that is committed as the memo `clock`.
    pub fn new(clock: &str, keys: KeyShare, time: Timestamp) -> Self {
        Self { clock: short_name(Kind::Floor, clock), keys, time }
    }

    /// Reads what [`memo`](Self::memo) has written. Returns `None` for any other memo.
    pub fn parse((name, millis): &(Arc<str>, i64)) -> Option<Self> {
        let (clock, keys) =
            name.split_once(' ').filter(|it| it.0.starts_with(Kind::Floor.prefix()))?;
        let [partitioner, partition, partitions] = Vec::from_iter(keys.split(' '))[..] else {
            return None;
        };
        let keys = KeyShare {
            partitioner: *Partitioner::ALL.get(partitioner.parse::<usize>().ok()?)?,
            partition: partition.parse().ok()?,
            partitions: partitions.parse().ok().filter(|&count| count > 0)?,
        };
        Some(Self { clock: clock.into(), keys, time: Timestamp::from_millis(*millis) })
    }

    /// The floor as it is committed.
    pub fn memo(&self) -> (Arc<str>, i64) {
        let KeyShare { partitioner, partition, partitions } = self.keys;
        let index = Partitioner::ALL.iter().take_while(|&&it| it != partitioner).count();
        (format!("{} {index} {partition} {partitions}", self.clock).into(), self.time.as_millis())
    }

    pub(crate) fn is_under(&self, clock: &str) -> bool {
        self.clock == short_name(Kind::Floor, clock)
    }

    pub(crate) fn time(&self) -> Timestamp {
        self.time
    }
}

/// The clock that a floor is under.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    StreamTime,
    /// An operator's clock, by its index among the task's.
    Operator(usize),
    /// The time from which a store's retention counts back.
    Store(Id),
}

struct Table {
    /// Never empty. The floors of one task all have the same partitioner.
    floors: Vec<(Subject, Floor)>,
    /// The stores whose timers can be [overdue](OverdueTimers), each with its index in the task's state.
    timer_stores: Vec<(Id, usize)>,
}

/// A task's floors, and the key that it is working for.
#[derive(Clone, Default)]
pub(crate) struct Floors {
    table: Option<Arc<Table>>,
    /// The hash of the key of the record at hand. It is set only while there are floors.
    pub key_hash: Option<u32>,
}

impl Floors {
    pub fn new(floors: Vec<(Subject, Floor)>, timer_stores: Vec<(Id, usize)>) -> Self {
        let table = (!floors.is_empty()).then(|| Arc::new(Table { floors, timer_stores }));
        Self { table, key_hash: None }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.table.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Subject, Floor)> {
        self.table.iter().flat_map(|table| &table.floors)
    }

    /// These floors, without those that their clocks have reached.
    pub fn still_ahead(&self, time_of: impl Fn(Subject) -> Option<Timestamp>) -> Self {
        let Some(table) = &self.table else { return Self::default() };
        let ahead = self.iter().filter(|(subject, floor)| Some(floor.time) > time_of(*subject));
        Self::new(ahead.cloned().collect(), table.timer_stores.clone())
    }

    /// The hash of the part of a key that decides its partition. `None` if there are no floors.
    #[inline]
    pub fn hash(&self, placed: &[u8]) -> Option<u32> {
        Some(self.table.as_ref()?.floors.first()?.1.keys.partitioner.hash(placed))
    }

    /// The latest floor under `subject` for the key with this hash.
    #[cold]
    fn find(&self, subject: Subject, hash: u32) -> Option<Timestamp> {
        let has_key = |keys: KeyShare| hash % keys.partitions == keys.partition;
        self.iter().filter(|it| it.0 == subject && has_key(it.1.keys)).map(|it| it.1.time).max()
    }

    /// The floor under the stream time, for the record at hand.
    #[inline]
    pub fn stream_time(&self) -> Option<Timestamp> {
        self.find(Subject::StreamTime, self.key_hash?)
    }

    /// The floor under an operator's clock, for a record with this key.
    #[cold]
    pub fn operator_time<K: Send + 'static>(
        &self,
        clock: usize,
        serde: &dyn Serde<Item = K>,
        key: &K,
    ) -> Result<Option<Timestamp>> {
        let mut bytes = Vec::new();
        serde.serialize(key, &mut bytes)?;
        let hash = self.hash(serde.partition_key(&bytes));
        Ok(hash.and_then(|hash| self.find(Subject::Operator(clock), hash)))
    }

    /// The floor under a store's time, for its rows with this key. Where the key does not tell the task, the row is
    /// taken to belong to the record at hand, as the user has declared at the restore.
    pub fn store_time(&self, store: &StorePlan, key: &[u8]) -> Option<Timestamp> {
        let hash = store.placed_part(key).map_or(self.key_hash, |placed| self.hash(placed));
        self.find(Subject::Store(store.id), hash?)
    }
}

/// A timer that a record has set for a time which its key's floor has passed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OverdueTimer {
    pub due: Timestamp,
    pub key: Vec<u8>,
    /// The hash of the key of the record that has set it.
    pub key_hash: u32,
}

/// The timers that must fire before the next record, as they would have in their old tasks, though the task's own time
/// has yet to reach them. They are kept by their stores' indices in the task's state.
#[derive(Default)]
pub(crate) struct OverdueTimers(RefCell<BTreeMap<usize, BTreeSet<OverdueTimer>>>);

impl OverdueTimers {
    /// Takes note of a write to `store`, if that has set such a timer. A timer's value ends with its due time.
    #[cold]
    pub fn note_write(&self, floors: &Floors, store: Id, key: &[u8], value: &[u8]) {
        let timer = || {
            let &(_, store) =
                floors.table.as_ref()?.timer_stores.iter().find(|it| it.0 == store)?;
            let due = Timestamp::from_millis(i64::from_be_bytes(*value.last_chunk()?));
            let key_hash = floors.key_hash.filter(|_| Some(due) <= floors.stream_time())?;
            Some((store, OverdueTimer { due, key: key.to_vec(), key_hash }))
        };
        if let Some((store, timer)) = timer() {
            self.0.borrow_mut().entry(store).or_default().insert(timer);
        }
    }

    #[inline]
    pub fn has_any(&mut self, store: usize) -> bool {
        self.0.get_mut().get(&store).is_some_and(|timers| !timers.is_empty())
    }

    /// Takes out the earliest timer of a store. It may have been replaced or undone since it was noted.
    pub fn take(&mut self, store: usize) -> Option<OverdueTimer> {
        self.0.get_mut().get_mut(&store)?.pop_first()
    }

    pub fn append(&mut self, other: &mut Self) {
        for (&store, timers) in other.0.get_mut() {
            self.0.get_mut().entry(store).or_default().append(timers);
        }
    }
}

#[test]
fn a_floors_memo_is_pinned() {
    let keys = KeyShare { partitioner: Partitioner::Crc32, partition: 2, partitions: 4 };
    let floor = Floor::new("kafka", keys, Timestamp::from_millis(9000));
    assert_eq!(floor.memo(), ("~f5067cf64 1 2 4".into(), 9000));
    assert_eq!(Floor::parse(&floor.memo()), Some(floor));
    for name in ["~e0000abcd 1 2 4", "~f0000abcd", "~f0000abcd 3 2 4", "~f0000abcd 1 0 0"] {
        assert_eq!(Floor::parse(&(name.into(), 1)), None, "{name}");
    }
}
