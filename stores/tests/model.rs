//! The layered store against a plain map, through commits, aborts, checkpoints and crashes.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};
use std::path::Path;

use millbeck_core::{Timestamp, TopicPartition};
use millbeck_stores::{
    Blob, Checkpoint, KeyRange, Mark, Stamp, StoreSpec, TaskFile, TaskState, View,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

type Map = BTreeMap<Vec<u8>, Vec<u8>>;
type Log = Vec<(Vec<u8>, Option<Vec<u8>>)>;

struct World {
    random: StdRng,
    persistent: bool,
    state: TaskState,
    file: Option<TaskFile>,
    checkpoint: Option<Checkpoint>,
    changelog: Log,
    /// The sealed epoch's changelog records, and the model as it was at the seal.
    in_flight: Option<(Log, Map)>,
    latest: Map,
    committed: Map,
}

impl World {
    /// Short keys from few bytes: empty ones, prefixes of each other, and runs of 0xff.
    fn bytes(&mut self) -> Vec<u8> {
        let length = self.random.random_range(0..4);
        (0..length).map(|_| *[0, 1, 0xff].choose(&mut self.random).unwrap()).collect()
    }

    fn bound(&mut self) -> Bound<Blob> {
        match self.random.random_range(0..3) {
            0 => Bound::Included(self.bytes().into()),
            1 => Bound::Excluded(self.bytes().into()),
            _ => Bound::Unbounded,
        }
    }

    fn mark(&mut self) {
        let position = self.changelog.len() as i64;
        self.state.stores[0].set_mark(Mark {
            log_id: 1,
            partitions: 1,
            position,
            as_of: Timestamp::EPOCH,
        });
    }

    fn restart(&mut self, path: &Path) {
        let changelog = Some(TopicPartition::new("log", 0));
        self.state = TaskState::new([StoreSpec {
            name: "s".into(),
            persistent: self.persistent,
            changelog,
            cached: false,
        }]);
        (self.file, self.checkpoint, self.in_flight) = (None, None, None);
        if self.persistent {
            let (file, saved) = TaskFile::open(path, 1 << 20, &["s".into()]).unwrap();
            self.state.load(saved);
            self.file = Some(file);
        }
        let store = &mut self.state.stores[0];
        for (key, value) in &self.changelog[store.mark().map_or(0, |mark| mark.position as usize)..]
        {
            store.apply(key, value.as_deref().map(Blob::from_slice));
        }
        self.mark();
        self.latest = self.committed.clone();
    }

    fn write(&mut self) {
        let (key, repeat) = (self.bytes(), self.random.random_range(0..20));
        let value = self.random.random_bool(0.7).then(|| self.bytes().repeat(repeat));
        self.state.stores[0].put(&key, value.as_deref(), &Stamp::default()).unwrap();
        match value {
            Some(value) => self.latest.insert(key, value),
            None => self.latest.remove(&key),
        };
    }

    fn seal_or_commit(&mut self) {
        let store = &mut self.state.stores[0];
        if let Some((records, model)) = self.in_flight.take() {
            store.commit();
            self.changelog.extend(records);
            self.committed = model;
            return self.mark();
        }
        let mut records = Log::new();
        store.seal(|record| {
            records.push((record.key.unwrap().to_vec(), record.value.map(<[u8]>::to_vec)))
        });
        assert_eq!(
            records.iter().cloned().collect::<BTreeMap<_, _>>().len(),
            records.len(),
            "a key was logged twice"
        );
        self.in_flight = Some((records, self.latest.clone()));
    }

    fn begin_or_finish_checkpoint(&mut self) {
        let Some(file) = &self.file else { return };
        match self.checkpoint.take() {
            Some(checkpoint) => {
                assert!(self.state.begin_checkpoint().is_none(), "two checkpoints at once");
                self.state.finish_checkpoint(file.save(&checkpoint).unwrap());
            }
            None => self.checkpoint = self.state.begin_checkpoint(),
        }
    }

    fn compare(&mut self, view: View) {
        let (key, by_prefix) = (self.bytes(), self.random.random_bool(0.3));
        let range = if by_prefix {
            KeyRange::prefix(&key)
        } else {
            KeyRange { start: self.bound(), end: self.bound() }
        };
        let (store, model) = (
            &self.state.stores[0],
            if view == View::Latest { &self.latest } else { &self.committed },
        );
        assert_eq!(store.get(view, &key, <[u8]>::to_vec).unwrap().as_ref(), model.get(&key));

        let ends = (range.start.clone(), range.end.clone());
        let wanted = |other: &[u8]| {
            if by_prefix {
                other.starts_with(&key)
            } else {
                ends.contains(&Blob::from_slice(other))
            }
        };
        let mut expected = model
            .iter()
            .filter(|(other, _)| wanted(other))
            .map(|(key, value)| (key[..].into(), value[..].into()));
        let mut scan = store.scan(view, range).map(Result::unwrap);
        let backwards = *[0.0, 0.5, 1.0].choose(&mut self.random).unwrap();
        loop {
            let back = self.random.random_bool(backwards);
            let (found, expected) = if back {
                (scan.next_back(), expected.next_back())
            } else {
                (scan.next(), expected.next())
            };
            assert_eq!(found, expected);
            if found.is_none() {
                break;
            }
        }
    }
}

fn run(persistent: bool, seed: u64) {
    println!("seed {seed}");
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("task.redb");
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        persistent,
        state: TaskState::default(),
        file: None,
        checkpoint: None,
        changelog: Log::new(),
        in_flight: None,
        latest: Map::new(),
        committed: Map::new(),
    };
    world.restart(&path);
    for _ in 0..600 {
        match world.random.random_range(0..100) {
            0..50 => world.write(),
            50..65 => world.compare(View::Latest),
            65..75 => world.compare(View::Committed),
            75..91 => world.seal_or_commit(),
            91..96 => world.begin_or_finish_checkpoint(),
            96..99 => {
                world.state.stores[0].roll_back();
                (world.latest, world.in_flight) = (world.committed.clone(), None);
            }
            _ => world.restart(&path),
        }
    }
}

#[test]
fn a_store_on_disk_agrees_with_a_map() {
    (0..30).for_each(|seed| run(true, seed));
}

#[test]
fn a_store_in_memory_agrees_with_a_map() {
    (0..30).for_each(|seed| run(false, seed));
}
