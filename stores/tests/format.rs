//! `data/format-1` is a state directory with every layout. Each later version must still read it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use millbeck_core::{RawRecord, TaskId, Timestamp};
use millbeck_stores::{
    FileOptions, Home, KeyRange, Layout, Log, Mark, Now, Selection, Shape, StateDirectory, Storage,
    StoreSpec, TaskState, Ttl, View,
};
use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
use tempfile::TempDir;

const TASKS: [Option<TaskId>; 2] = [Some(TaskId::new(1, 2)), None];
const RETENTION: Duration = Duration::from_secs(200);

fn specs() -> Vec<StoreSpec> {
    let window = |duplicates| Shape::Window { size: RETENTION, retention: RETENTION, duplicates };
    let plain = Layout::plain(Shape::KeyValue);
    let layouts = [
        ("plain", plain),
        (
            "stamped-ttl",
            Layout { timestamped: true, ttl: Some(Ttl::stream_time(RETENTION)), ..plain },
        ),
        ("wall-ttl", Layout { ttl: Some(Ttl::wall_clock(RETENTION)), ..plain }),
        ("window", Layout { timestamped: true, ..Layout::plain(window(false)) }),
        ("duplicates", Layout::plain(window(true))),
        ("session", Layout::plain(Shape::Session { retention: RETENTION })),
        ("versioned", Layout::plain(Shape::Versioned { retention: RETENTION })),
        ("timers", Layout { indexed: true, ..plain }),
        (
            "indexed",
            Layout { indexed: true, ..Layout::plain(Shape::Session { retention: RETENTION }) },
        ),
    ];
    let spec = |(name, layout): (&str, _)| StoreSpec {
        name: name.into(),
        layout,
        home: Home::File,
        log: Log::None,
        cached: false,
        log_headers: Default::default(),
    };
    layouts.map(spec).into()
}

fn open(directory: &StateDirectory, task: Option<TaskId>) -> (TaskState, Storage) {
    let options = FileOptions { cache_bytes: 1 << 20, verify: true };
    let (storage, saved) = Storage::open(directory, task, options, &specs()).unwrap();
    let mut state = TaskState::new(specs());
    state.load(saved);
    (state, storage)
}

fn fill(state: &mut TaskState) {
    let rows: [(&[u8], _, &[u8]); 4] = [
        (b"", 1, b"empty key"),
        (b"a\0", 150_000, b""),
        (b"a", 160_000, b"new"),
        (b"a", 50_000, b"old"),
    ];
    for store in &mut state.stores {
        for ((key, time, value), sequence) in rows.into_iter().zip(1_u32..) {
            let time_bytes = i64::to_be_bytes(time);
            let key = match store.spec().layout.shape {
                Shape::Window { duplicates, .. } => {
                    [key, &time_bytes, &(sequence * u32::from(duplicates)).to_be_bytes()].concat()
                }
                Shape::Session { .. } => [key, &time_bytes, &(time - 1).to_be_bytes()].concat(),
                _ => key.to_vec(),
            };
            let timestamp = Timestamp::from_millis(time);
            store
                .restore(RawRecord {
                    key: Some(&key),
                    value: Some(value),
                    timestamp,
                    ..RawRecord::default()
                })
                .unwrap();
        }
        let layout = store.spec().layout.to_string();
        store.set_mark(Mark {
            leader_epochs: Default::default(),
            layout,
            log_id: 7 << 100,
            partitions: 4,
            positions: vec![42, 0],
            as_of: 1_700_000_000_000,
        });
    }
}

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1")
}

fn copy_files(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

fn copy_of_fixture() -> (StateDirectory, TempDir) {
    let temporary = TempDir::new().unwrap();
    copy_files(&fixture(), &temporary.path().join("app/millbeck"));
    (StateDirectory::lock(temporary.path(), "app").unwrap(), temporary)
}

#[test]
fn format_1_still_opens_whole() {
    let ((directory, _temporary), mut expected) = (copy_of_fixture(), TaskState::new(specs()));
    fill(&mut expected);
    for task in TASKS {
        let (state, _storage) = open(&directory, task);
        for (store, expected) in state.stores.iter().zip(&expected.stores) {
            let [found, wanted] = [store, expected].map(|store| {
                let rows =
                    store.scan(View::Latest, Selection::plain(KeyRange::default()), Now::default());
                (rows.map(Result::unwrap).collect::<Vec<_>>(), store.mark())
            });
            assert!(found == wanted && found.0.len() >= 3, "{}: {found:?}", store.spec().name);
        }
        let version =
            |millis| state.stores[6].version_at(View::Latest, b"a", Timestamp::from_millis(millis));
        assert_eq!(
            [159_999, 160_000].map(|time| version(time).unwrap().unwrap().value.to_vec()),
            [b"old", b"new"]
        );
    }
}

/// Every row of a file, read with redb alone.
fn tables(path: &Path) -> BTreeMap<String, Vec<String>> {
    let database = redb::ReadOnlyDatabase::open(path).unwrap();
    let transaction = database.begin_read().unwrap();
    macro_rules! rows {
        ($name:expr, $key:ty, $value:ty) => {{
            let table =
                transaction.open_table(TableDefinition::<$key, $value>::new($name)).unwrap();
            let rows = table.iter().unwrap().map(Result::unwrap);
            rows.map(|(key, value)| format!("{:x?} {:x?}", key.value(), value.value())).collect()
        }};
    }
    let table = |name: &str| match name {
        "format" => rows!(name, (), u32),
        "bookmarks" => rows!(name, &str, &str),
        _ => rows!(name, &[u8], &[u8]),
    };
    transaction
        .list_tables()
        .unwrap()
        .map(|handle| (handle.name().into(), table(handle.name())))
        .collect()
}

#[test]
fn this_version_writes_format_1() {
    let temporary = TempDir::new().unwrap();
    let (directory, ours) = (
        StateDirectory::lock(temporary.path(), "app").unwrap(),
        temporary.path().join("app/millbeck"),
    );
    for task in TASKS {
        let (mut state, storage) = open(&directory, task);
        fill(&mut state);
        storage.save(&state.begin_checkpoint().unwrap()).unwrap();
    }
    if !fixture().exists() {
        copy_files(&ours, &fixture());
        fs::remove_file(fixture().join("lock")).unwrap();
        panic!("there was no fixture for this format: commit the one that has been written");
    }
    let (pinned, _temporary) = copy_of_fixture();
    for task in TASKS {
        assert_eq!(tables(&directory.file(task)), tables(&pinned.file(task)));
    }
    assert_eq!(fs::read(ours.join("format")).unwrap(), fs::read(fixture().join("format")).unwrap());
}

#[test]
fn a_short_retention_has_segments_of_half_its_length_and_at_least_a_second() {
    for (retention, segment) in [(30_000, 10), (2_400, 133), (100, 160)] {
        let temporary = TempDir::new().unwrap();
        let directory = StateDirectory::lock(temporary.path(), "app").unwrap();
        let layout = Layout::plain(Shape::Session { retention: Duration::from_millis(retention) });
        let specs = vec![StoreSpec { layout, ..specs().remove(0) }];
        let options = FileOptions { cache_bytes: 1 << 20, verify: true };
        let (storage, _) = Storage::open(&directory, None, options, &specs).unwrap();
        let mut state = TaskState::new(specs);
        fill(&mut state);
        storage.save(&state.begin_checkpoint().unwrap()).unwrap();
        drop(storage);
        let last = tables(&directory.file(None)).into_keys().next_back();
        assert_eq!(last, Some(format!("store:plain:{segment}")));
    }
}
