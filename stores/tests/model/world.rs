//! A store, its storage and its changelog, and the model beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use millbeck_core::{Batch, RawRecord, TaskId, Timestamp, TopicPartition};
use millbeck_stores::{
    ByteStore, Checkpoint, FileOptions, Home, KeyRange, Layout, Log, Mark, Now, Selection, Shape,
    Slot, Stamp, StateDirectory, Storage, StoreSpec, TaskState, View,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use crate::RETENTION;
use crate::backend::MapBackend;
use crate::plain::{Bytes, Model, Row};

type Wanted = Box<dyn Fn(&Row) -> bool>;

const SPAN: i64 = RETENTION.as_millis() as i64;

#[derive(Clone, Copy, Debug)]
pub enum Place {
    File,
    Memory,
    Backend,
}

pub struct World {
    random: StdRng,
    spec: StoreSpec,
    state: TaskState,
    storage: Option<Storage>,
    directory: (StateDirectory, TempDir),
    backend: Arc<MapBackend>,
    checkpoint: Option<Checkpoint>,
    changelog: Batch<()>,
    /// The sealed commit batch's changelog records, and the model as it was at the seal.
    in_flight: Option<(Vec<Batch<()>>, Model)>,
    latest: Model,
    committed: Model,
}

fn at(millis: i64) -> Timestamp {
    Timestamp::from_millis(millis)
}

fn now(model: &Model) -> Now {
    Now { stream: Some(at(model.clock)), seen: None, wall: at(model.clock) }
}

impl World {
    pub fn new(layout: Layout, place: Place, seed: u64) -> Self {
        let (temporary, backend) = (TempDir::new().unwrap(), Arc::<MapBackend>::default());
        let shared = backend.clone();
        let home = match place {
            Place::File => Home::File,
            Place::Memory => Home::Memory,
            Place::Backend => Home::Backend(Arc::new(move |_| Ok(shared.clone()))),
        };
        let log = Log::Changelog(TopicPartition::new("log", 0));
        let mut world = Self {
            random: StdRng::seed_from_u64(seed),
            spec: StoreSpec {
                name: "s".into(),
                layout,
                home,
                log,
                cached: false,
                log_headers: Default::default(),
            },
            state: TaskState::default(),
            storage: None,
            directory: (StateDirectory::lock(temporary.path(), "app").unwrap(), temporary),
            backend,
            checkpoint: None,
            changelog: Batch::default(),
            in_flight: None,
            latest: Model::default(),
            committed: Model::default(),
        };
        world.restart(false);
        world
    }

    pub fn run(mut self, steps: usize) {
        for step in 0..steps {
            if step % 20 == 0 {
                self.check_sample();
            }
            match self.random.random_range(0..100) {
                0..32 => self.write(),
                32..36 => self.move_session(),
                36..39 => self.attempt(0),
                39..42 => self.delete_many(),
                42..50 => self.pass_time(),
                50..66 => self.compare(View::Latest),
                66..75 => self.compare(View::Committed),
                75..90 => self.seal_or_commit(),
                90..95 => self.advance_checkpoint(),
                95..98 => {
                    self.store().roll_back();
                    (self.latest, self.in_flight) = (self.committed.clone(), None);
                }
                98 => self.restart(false),
                _ => self.restart(true),
            }
        }
        self.check_compacted_changelog();
    }

    fn store(&mut self) -> &mut ByteStore {
        &mut self.state.stores[0]
    }

    fn retention(&self) -> Option<i64> {
        self.spec.layout.retention().map(|retention| retention.as_millis() as i64)
    }

    /// Short keys from few bytes: empty ones, prefixes of each other, and runs of 0 and 0xff.
    fn key(&mut self) -> Bytes {
        let length = self.random.random_range(0..3);
        (0..length).map(|_| *[0, 1, 0xff].choose(&mut self.random).unwrap()).collect()
    }

    /// On a coarse grid, so that times meet each other, the retention and the ends of segments.
    fn time(&mut self) -> i64 {
        let back = self.random.random_range(-1..7) * SPAN / 5;
        let jitter = *[0, 0, 0, -1, 1].choose(&mut self.random).unwrap();
        (self.latest.clock - back + jitter).max(0)
    }

    fn row(&mut self) -> Row {
        let known = self.latest.rows.keys().nth(self.random.random_range(0..40)).cloned();
        let (key, time) = (self.key(), self.time());
        known.unwrap_or(match self.spec.layout.shape {
            Shape::KeyValue => (key, 0, 0),
            Shape::Session { .. } => (key, time, self.time().min(time)),
            _ => (key, time, 0),
        })
    }

    fn value(&mut self) -> Option<Bytes> {
        let (time, repeat) = (self.time(), self.random.random_range(0..30));
        let stamp = if self.spec.layout.timestamped { &time.to_be_bytes()[..] } else { &[] };
        let due = if self.spec.layout.indexed { &time.to_be_bytes()[..] } else { &[] };
        self.random.random_bool(0.75).then(|| [stamp, &self.key().repeat(repeat), due].concat())
    }

    /// Writes and reads within a savepoint, which is then released or rolled back to.
    fn attempt(&mut self, depth: u32) {
        let before = self.latest.clone();
        self.store().set_savepoint();
        for _ in 0..self.random.random_range(0..6) {
            match self.random.random_range(0..8) {
                0 if depth < 2 => self.attempt(depth + 1),
                1 => self.delete_many(),
                2 => self.compare(View::Latest),
                3 => self.move_session(),
                _ => self.write(),
            }
        }
        if self.random.random_bool(0.3) {
            return self.store().release_savepoint();
        }
        self.store().roll_back_to_savepoint();
        self.latest = before;
    }

    /// So many that scans note gaps.
    fn delete_many(&mut self) {
        for _ in 0..20 {
            let row = self.row();
            self.put(row, None);
        }
    }

    fn write(&mut self) {
        let (row, value) = (self.row(), self.value());
        self.put(row, value);
    }

    /// Moves one session several times over. Other stores get as many writes to one key, which make a long group.
    fn move_session(&mut self) {
        let mut from = self.row();
        for _ in 0..self.random.random_range(1..16) {
            let (end, value) = (self.time(), self.value());
            let to = match self.spec.layout.shape {
                Shape::KeyValue => return self.put(from, value),
                Shape::Session { .. } => (from.0.clone(), end, self.time().min(end)),
                _ => {
                    self.put((from.0.clone(), end, 0), value);
                    continue;
                }
            };
            let stamp = Stamp { timestamp: at(end), ..Stamp::default() };
            let [old, new] = [&from, &to].map(|it| Slot { key: &it.0, time: at(it.1), tie: it.2 });
            self.store().move_slot(old, new, value.as_deref(), &stamp).unwrap();
            self.latest.put(std::mem::replace(&mut from, to.clone()), None);
            self.latest.put(to, value);
            if self.random.random_bool(0.2) {
                self.compare(View::Latest);
            }
        }
    }

    fn put(&mut self, (key, time, mut tie): Row, value: Option<Bytes>) {
        let (stamp, now) =
            (Stamp { timestamp: at(self.time()), ..Stamp::default() }, now(&self.latest));
        let (retention, store) = (self.retention(), &mut self.state.stores[0]);
        match self.spec.layout.shape {
            Shape::KeyValue => store.put(&key, value.as_deref(), &stamp, now).unwrap(),
            Shape::Versioned { .. } => {
                let placed = store.put_version(&key, value.as_deref(), at(time), &stamp).unwrap();
                return assert_eq!(
                    placed,
                    self.latest.put_version(key, value, time, retention.unwrap())
                );
            }
            Shape::Window { duplicates: true, .. } if self.random.random_bool(0.15) => {
                self.latest.rows.retain(|row, _| (&row.0, row.1) != (&key, time));
                return store.delete_duplicates(&key, at(time), &stamp).unwrap();
            }
            Shape::Window { duplicates: true, .. } => {
                self.latest.duplicates += 1;
                tie = self.latest.duplicates;
                store.put_duplicate(&key, at(time), value.as_deref(), &stamp).unwrap();
            }
            _ => {
                let slot = Slot { key: &key, time: at(time), tie };
                store.put_slot(slot, value.as_deref(), &stamp).unwrap();
            }
        }
        self.latest.put((key, time, tie), value);
    }

    fn pass_time(&mut self) {
        self.latest.clock += self.random.random_range(0..3) * SPAN / 5;
        let now = now(&self.latest);
        if self.random.random_bool(0.5) {
            self.store().sweep(now).unwrap();
        }
    }

    fn mark(&mut self) {
        let (layout, positions) = (self.spec.layout.to_string(), vec![self.changelog.len() as i64]);
        self.store().set_mark(Mark {
            layout,
            log_id: 1,
            partitions: 1,
            positions,
            ..Mark::default()
        });
        self.store().advance_mark(0, None, None);
    }

    fn seal_or_commit(&mut self) {
        if let Some((batches, model)) = self.in_flight.take() {
            self.store().commit();
            batches
                .iter()
                .flat_map(Batch::iter)
                .for_each(|(record, ())| self.changelog.push(record, ()));
            self.committed = model;
            return self.mark();
        }
        let logged = self.store().seal();
        let batches = vec![logged.early, logged.late];
        let keys: Vec<_> =
            batches.iter().flat_map(Batch::iter).map(|(record, ())| record.key).collect();
        let versioned = matches!(self.spec.layout.shape, Shape::Versioned { .. });
        assert!(
            versioned || BTreeSet::from_iter(&keys).len() == keys.len(),
            "a key was logged twice"
        );
        self.in_flight = Some((batches, self.latest.clone()));
    }

    /// Reads come both before and after the storage has the checkpoint, while it is not taken up.
    fn advance_checkpoint(&mut self) {
        let Some(checkpoint) = self.checkpoint.take() else {
            self.checkpoint = self.state.begin_checkpoint();
            return;
        };
        assert!(!self.spec.is_persistent() || self.state.begin_checkpoint().is_none());
        let saved = self.storage.as_ref().unwrap().save(&checkpoint).unwrap();
        self.compare(View::Latest);
        self.state.finish_checkpoint(saved);
        // None, some or all of the saved layers stay in memory.
        let room = 1 << self.random.random_range(0..16);
        self.state.fit_in(room);
    }

    /// Saves `value` under one key, and then other keys until no layer has that one.
    pub fn bury(&mut self, value: Option<&[u8]>) {
        for (key, value) in [(&b"key"[..], value), (b"1", None), (b"2", None), (b"3", None)] {
            self.store().put(key, value, &Stamp::default(), Now::default()).unwrap();
            (0..2).for_each(|_| self.seal_or_commit());
            let checkpoint = self.state.begin_checkpoint().unwrap();
            let saved = self.storage.as_ref().unwrap().save(&checkpoint).unwrap();
            self.state.finish_checkpoint(saved);
        }
    }

    /// What that key has once the store fits in `room`, and how often two reads have asked the backend for it.
    pub fn read_within(&mut self, room: usize) -> (Option<Bytes>, usize) {
        self.state.fit_in(room);
        self.backend.0.lock().unwrap().gets = 0;
        let [found, again] = [(); 2].map(|()| {
            self.store().get(View::Latest, b"key", Now::default(), <[u8]>::to_vec).unwrap()
        });
        assert_eq!(found, again);
        (found, self.backend.0.lock().unwrap().gets)
    }

    /// A crash, perhaps just after a checkpoint was written; or with `rebuild`, a restore from nothing.
    fn restart(&mut self, rebuild: bool) {
        if let Some(checkpoint) = self.checkpoint.take().filter(|_| self.random.random()) {
            self.storage.as_ref().unwrap().save(&checkpoint).unwrap();
        }
        (self.state, self.storage, self.in_flight) =
            (TaskState::new([self.spec.clone()]), None, None);
        let stores: Vec<_> = self.state.persistent().map(|store| store.spec().clone()).collect();
        let (task, options) =
            (TaskId::new(0, 0), FileOptions { cache_bytes: 1 << 20, verify: true });
        let (storage, saved) =
            Storage::open(&self.directory.0, Some(task), options, &stores).unwrap();
        self.state.load(saved);
        self.storage = Some(storage);
        let store = &mut self.state.stores[0];
        if rebuild {
            store.wipe();
        }
        let position = store.mark().map_or(0, |mark| mark.positions[0] as usize);
        self.changelog
            .iter()
            .skip(position)
            .for_each(|(record, ())| store.restore(record).unwrap());
        self.mark();
        self.latest = self.committed.clone();
    }

    fn visible(&self, model: &Model) -> Vec<(Row, Bytes)> {
        model.visible(self.retention(), self.spec.layout.ttl.map(|_| SPAN))
    }

    fn row_of(&self, key: &[u8]) -> Row {
        if self.spec.layout.shape == Shape::KeyValue {
            return (key.into(), 0, 0);
        }
        let (time, tie) = self.spec.layout.times(key);
        (Layout::user_key(key).to_vec(), time.as_millis(), tie)
    }

    fn warm(&mut self, key: &[u8], timestamp: Timestamp) {
        let record = |key| RawRecord { key, timestamp, ..RawRecord::default() };
        self.store().warm([Some(key), None].into_iter().map(record));
    }

    /// A sample has different rows that a scan gives too, and as many as it can.
    fn check_sample(&self) {
        let (store, now) = (&self.state.stores[0], now(&self.latest));
        for count in [1, 4, 30] {
            let sample = BTreeMap::from_iter(store.sample(count, now));
            let all = store.scan(View::Latest, Selection::plain(KeyRange::default()), now);
            let all = BTreeMap::from_iter(all.map(Result::unwrap));
            assert_eq!(sample.len(), count.min(all.len()));
            assert!(sample.iter().all(|(key, value)| all.get(key) == Some(value)));
        }
    }

    fn compare(&mut self, view: View) {
        let (row, (selection, wanted)) = (self.row(), self.selection());
        let (key, time, tie) = (&row.0[..], at(row.1), row.2);
        self.warm(key, time);
        let model = if view == View::Latest { &self.latest } else { &self.committed };
        let (store, visible) = (&self.state.stores[0], self.visible(model));
        let found = match self.spec.layout.shape {
            Shape::KeyValue => store.get(view, key, now(model), <[u8]>::to_vec),
            Shape::Versioned { .. } => {
                let expected = |time| model.version_at(key, time, self.retention().unwrap());
                assert_eq!(store.version_at(view, key, time).unwrap(), expected(row.1));
                return assert_eq!(store.latest_version(view, key).unwrap(), expected(i64::MAX));
            }
            _ => store.get_slot(view, Slot { key, time, tie }, <[u8]>::to_vec),
        };
        let expected = visible.iter().find(|(other, _)| *other == row).map(|(_, value)| value);
        assert_eq!(found.unwrap().as_ref(), expected, "{row:?}");

        if self.spec.layout.indexed {
            let plain = self.spec.layout.shape == Shape::KeyValue;
            let place = |((key, time, tie), value): &(Row, Bytes)| {
                let due = i64::from_be_bytes(*value.last_chunk().unwrap());
                (if plain { due } else { *time }, *tie, key.clone())
            };
            let (from, mut by_time) = (model.clock - SPAN / 5 * 4, visible.clone());
            by_time.retain(|row| (from..=model.clock).contains(&place(row).0));
            by_time.sort_by_key(place);
            let scan = store.scan(view, Selection::by_time(at(from)..=at(model.clock)), now(model));
            let found =
                scan.map(Result::unwrap).map(|(key, value)| (self.row_of(&key), value.to_vec()));
            assert_eq!(found.collect::<Vec<_>>(), by_time);
        }

        let mut expected = visible.into_iter().filter(|(row, _)| wanted(row));
        let mut scan = store.scan(view, selection, now(model)).map(Result::unwrap);
        let backwards = *[0.0, 0.5, 1.0].choose(&mut self.random).unwrap();
        loop {
            let (found, expected) = if self.random.random_bool(backwards) {
                (scan.next_back(), expected.next_back())
            } else {
                (scan.next(), expected.next())
            };
            assert_eq!(found.map(|(key, value)| (self.row_of(&key), value.to_vec())), expected);
            if expected.is_none() {
                break;
            }
        }
    }

    fn selection(&mut self) -> (Selection, Wanted) {
        let [start, end] = [(); 2].map(|()| match self.random.random_range(0..4) {
            0 => Bound::Included(self.key()),
            1 => Bound::Excluded(self.key()),
            _ => Bound::Unbounded,
        });
        let keys =
            KeyRange::between(start.as_ref().map(Vec::as_slice), end.as_ref().map(Vec::as_slice));
        let (key, one_key, ends) = (self.key(), self.random.random_bool(0.4), (start, end));
        if self.spec.layout.shape == Shape::KeyValue {
            let keys = if one_key { KeyRange::prefix(&key) } else { keys };
            let wanted = move |row: &Row| {
                if one_key { row.0.starts_with(&key) } else { ends.contains(&row.0) }
            };
            return (Selection::plain(keys), Box::new(wanted));
        }
        let [from, to, tie] = [i64::MIN, i64::MAX, i64::MAX]
            .map(|unbounded| if self.random.random() { self.time() } else { unbounded });
        let times = at(from)..=at(to);
        let selection =
            if one_key { Selection::of_key(&key, times) } else { Selection::of_keys(&keys, times) };
        let wanted = move |row: &Row| {
            let key_fits = if one_key { row.0 == key } else { ends.contains(&row.0) };
            key_fits && (from..=to).contains(&row.1) && row.2 <= tie
        };
        (selection.up_to_tie(tie), Box::new(wanted))
    }

    /// With each key's last record alone, and none that the store has declared expired, a restore
    /// must still find all that is retained.
    fn check_compacted_changelog(mut self) {
        self.restart(false);
        // Long enough for a pass of the sweep to be due, so that all which had expired is logged.
        let expired_by = self.latest.clock - SPAN;
        self.latest.clock += SPAN / 10;
        let now = now(&self.latest);
        while self.store().sweep(now).unwrap() {}
        (0..2).for_each(|_| self.seal_or_commit());
        (0..2).for_each(|_| self.advance_checkpoint());

        let expired = self.store().expired_log_end().unwrap_or(0) as usize;
        let records = || self.changelog.iter().map(|(record, ())| record).enumerate().skip(expired);
        let last: BTreeMap<_, _> = records().map(|(index, record)| (record.key, index)).collect();
        let mut restored = ByteStore::new(StoreSpec { home: Home::Memory, ..self.spec.clone() });
        let kept = records().filter(|(index, record)| last[&record.key] == *index);
        kept.for_each(|(_, record)| restored.restore(record).unwrap());
        for key in self.latest.versions.keys() {
            let expected = self.latest.version_at(key, i64::MAX, 0);
            assert_eq!(restored.latest_version(View::Latest, key).unwrap(), expected);
        }
        if !self.latest.versions.is_empty() {
            let history = |store: &ByteStore| {
                let rows = store.scan(View::Latest, Selection::plain(KeyRange::default()), now);
                Vec::from_iter(rows.map(Result::unwrap))
            };
            return assert_eq!(history(&restored), history(&self.state.stores[0]));
        }
        let all = |now| restored.scan(View::Latest, Selection::plain(KeyRange::default()), now);
        let rows =
            all(now).map(Result::unwrap).map(|(key, value)| (self.row_of(&key), value.to_vec()));
        assert_eq!(rows.collect::<Vec<_>>(), self.visible(&self.latest));
        if self.spec.layout.ttl.is_some() {
            // At the start of time nothing has expired, so this shows what has no tombstone.
            for (key, _) in all(Now::default()).map(Result::unwrap) {
                assert!(self.latest.rows[&self.row_of(&key)].1 > expired_by);
            }
        } else if self.retention().is_some() {
            let first = (self.latest.observed.unwrap() - SPAN + 1).max(0) / (SPAN / 2);
            let first = first << u8::from(self.spec.layout.indexed);
            let rows = &self.backend.0.lock().unwrap().rows;
            assert!(
                rows.keys().all(|key| key[..8] >= first.to_be_bytes()[..]),
                "a segment was kept"
            );
        }
    }
}
