//! The task's file and the state directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use millbeck_core::{Error, ErrorKind, RawRecord, TaskId, Timestamp};
use millbeck_stores::{
    ByteStore, FileOptions, Home, KeyRange, Layout, Log, Mark, Now, Selection, Shape, Slot, Stamp,
    StateDirectory, Storage, StoreSpec, TaskState, View,
};
use tempfile::TempDir;

const TASK: Option<TaskId> = Some(TaskId::new(0, 0));

struct Folder(StateDirectory, #[allow(dead_code, reason = "it deletes the folder")] TempDir);

struct Open(TaskState, Storage);

impl Folder {
    fn new() -> Self {
        let temporary = TempDir::new().unwrap();
        Self(StateDirectory::lock(temporary.path(), "app").unwrap(), temporary)
    }

    fn file(&self) -> PathBuf {
        self.0.file(TASK)
    }

    fn is_set_aside(&self) -> bool {
        self.file().with_extension("damaged").exists()
    }

    fn open_as(&self, shape: Shape, verify: bool) -> Result<Open, Error> {
        self.open_named("counts", shape, verify)
    }

    fn open_named(&self, name: &str, shape: Shape, verify: bool) -> Result<Open, Error> {
        let (name, layout) = (name.into(), Layout::plain(shape));
        let spec = StoreSpec {
            name,
            layout,
            home: Home::File,
            log: Log::None,
            cached: false,
            log_headers: Default::default(),
        };
        let options = FileOptions { cache_bytes: 1 << 20, verify };
        let (storage, saved) = Storage::open(&self.0, TASK, options, std::slice::from_ref(&spec))?;
        let mut state = TaskState::new([spec]);
        state.load(saved);
        Ok(Open(state, storage))
    }

    fn open(&self) -> Open {
        self.open_as(Shape::KeyValue, true).unwrap()
    }

    fn with_sample() -> Self {
        let folder = Self::new();
        let mut open = folder.open();
        (0..2000)
            .for_each(|key| open.restore(format!("key-{key:04}").as_bytes(), b"a sample value"));
        open.checkpoint();
        folder
    }

    fn with_a_bad_page() -> Self {
        let folder = Self::with_sample();
        folder.edit(|mut file| {
            let page = find(&file, b"key-1001key-1002") / 4096 * 4096;
            file[page..][..4096].fill(0xff);
            file
        });
        folder
    }

    fn edit(&self, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
        fs::write(self.file(), change(fs::read(self.file()).unwrap())).unwrap();
    }
}

impl Open {
    fn store(&mut self) -> &mut ByteStore {
        &mut self.0.stores[0]
    }

    fn restore(&mut self, key: &[u8], value: &[u8]) {
        let record = RawRecord { key: Some(key), value: Some(value), ..RawRecord::default() };
        self.store().restore(record).unwrap();
    }

    fn put(&mut self, key: &[u8]) {
        self.store().put(key, Some(b""), &Stamp::default(), Now::default()).unwrap();
    }

    fn checkpoint(&mut self) {
        let checkpoint = self.0.begin_checkpoint().unwrap();
        self.0.finish_checkpoint(self.1.save(&checkpoint).unwrap());
    }

    fn keys(&self) -> Result<Vec<Vec<u8>>, Error> {
        let all = Selection::plain(KeyRange::default());
        let rows = self.0.stores[0].scan(View::Latest, all, Now::default());
        rows.map(|row| Ok(row?.0.to_vec())).collect()
    }
}

fn find(file: &[u8], text: &[u8]) -> usize {
    file.windows(text.len()).position(|window| window == text).unwrap()
}

#[test]
fn only_committed_writes_reach_the_file() {
    let folder = Folder::new();
    let mut open = folder.open();
    open.put(b"committed");
    open.store().seal();
    open.store().commit();
    open.put(b"sealed");
    open.store().seal();
    open.put(b"open");
    open.checkpoint();
    assert_eq!(open.keys().unwrap().len(), 3);
    drop(open);
    assert_eq!(folder.open().keys().unwrap(), [b"committed"]);
}

#[test]
fn a_damaged_file_is_set_aside_when_it_is_opened() {
    let damages: [fn(Vec<u8>) -> Vec<u8>; 7] = [
        |file| file[..file.len() / 2].into(),
        |file| file[..100].into(),
        |file| vec![0; file.len()],
        |_| b"not redb".into(),
        // Only its header, as if the process had died while creating it.
        |file| [&file[..4096], &vec![0; file.len() - 4096]].concat(),
        // Both commit slots name a version of redb that Millbeck never had.
        |mut file| {
            (file[64], file[192]) = (2, 2);
            file
        },
        |mut file| {
            let value = find(&file, b"a sample value");
            file[value] ^= 1;
            file
        },
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let folder = Folder::with_sample();
        folder.edit(damage);
        assert_eq!(
            (folder.open().keys().unwrap().len(), folder.is_set_aside()),
            (0, true),
            "{index}"
        );
    }
}

#[test]
fn a_file_that_fails_in_use_is_set_aside_when_it_is_closed() {
    let folder = Folder::with_a_bad_page();
    let open = folder.open_as(Shape::KeyValue, false).unwrap();
    assert!(!open.1.is_damaged());
    assert_eq!(open.keys().unwrap_err().kind(), ErrorKind::Storage);
    assert!(open.1.is_damaged());
    drop(open);
    assert!(folder.is_set_aside() && !folder.file().exists());
}

#[test]
fn a_sample_keeps_the_rows_before_a_read_that_fails() {
    let folder = Folder::with_a_bad_page();
    let mut open = folder.open_as(Shape::KeyValue, false).unwrap();
    let sample = open.store().sample(4000, Now::default());
    assert!((1..=1001).contains(&sample.len()), "{}", sample.len());
    assert_eq!(&sample[0].0[..], b"key-0000");
    assert!(open.1.is_damaged());
}

#[test]
fn a_file_of_a_newer_format_is_refused_and_untouched() {
    let folder = Folder::with_sample();
    let database = redb::Database::create(folder.file()).unwrap();
    let transaction = database.begin_write().unwrap();
    let format = redb::TableDefinition::<(), u32>::new("format");
    transaction.open_table(format).unwrap().insert((), 2).unwrap();
    transaction.commit().unwrap();
    drop(database);
    let look = || {
        (fs::read(folder.file()).unwrap(), fs::metadata(folder.file()).unwrap().modified().unwrap())
    };
    let before = look();
    let error = folder.open_as(Shape::KeyValue, true).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Storage);
    assert!(error.to_string().contains("version 2"), "{error}");
    assert!(look() == before);
}

#[test]
fn a_directory_of_a_newer_format_is_refused_and_untouched() {
    let directory = TempDir::new().unwrap();
    let ours = directory.path().join("app/millbeck");
    fs::create_dir_all(&ours).unwrap();
    fs::write(ours.join("format"), "2\n").unwrap();
    let error = StateDirectory::lock(directory.path(), "app").err().unwrap();
    assert!(error.to_string().contains("version 2"), "{error}");
    assert_eq!(fs::read_dir(&ours).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(ours.join("format")).unwrap(), "2\n");
}

fn assert_level(path: &Path, mut round: impl FnMut(u64)) {
    let sizes = (0..200).map(|number| {
        round(number);
        fs::metadata(path).unwrap().len()
    });
    let sizes: Vec<u64> = sizes.collect();
    assert!(sizes[40..].iter().max() <= sizes[..40].iter().max(), "{sizes:?}");
}

#[test]
fn overwriting_the_same_keys_leaves_the_file_level() {
    let folder = Folder::new();
    let mut open = folder.open();
    assert_level(&folder.file(), |round| {
        (0..1000_u64)
            .for_each(|key| open.restore(&key.to_be_bytes(), &round.to_be_bytes().repeat(10)));
        open.checkpoint();
    });
}

#[test]
fn rolling_windows_on_leaves_the_file_level() {
    let folder = Folder::new();
    let (size, retention) = (Duration::from_secs(20), Duration::from_secs(120));
    let mut open =
        folder.open_as(Shape::Window { size, retention, duplicates: false }, true).unwrap();
    assert_level(&folder.file(), |round| {
        let time = Timestamp::EPOCH + size * round as u32;
        for key in (0..300_u64).map(u64::to_be_bytes) {
            let slot = Slot { key: &key, time, tie: 0 };
            open.store().put_slot(slot, Some(&[7; 80]), &Stamp::default()).unwrap();
        }
        open.store().seal();
        open.store().commit();
        open.checkpoint();
    });
    assert_eq!(open.keys().unwrap().len(), 6 * 300);
}

#[test]
fn the_directory_has_one_user_at_a_time() {
    let directory = tempfile::tempdir().unwrap();
    let first = StateDirectory::lock(directory.path(), "app").unwrap();
    let error = StateDirectory::lock(directory.path(), "app").err().unwrap();
    assert!(error.to_string().contains("locked by another instance"), "{error}");
    let permissions = fs::metadata(directory.path().join("app/millbeck")).unwrap().permissions();
    assert_eq!(std::os::unix::fs::PermissionsExt::mode(&permissions) & 0o077, 0);
    StateDirectory::lock(directory.path(), "another-app").unwrap();
    drop(first);
    StateDirectory::lock(directory.path(), "app").unwrap();
}

#[test]
fn a_file_that_a_reader_has_open_is_waited_for() {
    let folder = Folder::with_sample();
    let reader = redb::ReadOnlyDatabase::open(folder.file()).unwrap();
    let error = folder.open_as(Shape::KeyValue, true).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    drop(reader);
    folder.open();
    assert!(!folder.is_set_aside());
}

#[test]
fn a_removed_store_leaves_the_file_at_the_next_checkpoint_unless_it_has_no_log() {
    for (positions, rows_left) in [(vec![2000], 0), (vec![], 2000)] {
        let folder = Folder::with_sample();
        let mut open = folder.open();
        let layout = open.store().spec().layout.to_string();
        open.store().set_mark(Mark {
            layout,
            log_id: 1,
            partitions: 1,
            positions,
            ..Mark::default()
        });
        open.checkpoint();
        drop(open);
        let open_another = || folder.open_named("counts-2", Shape::KeyValue, true).unwrap();
        drop(open_another());
        assert_eq!(folder.open().keys().unwrap().len(), 2000);

        let mut another = open_another();
        another.restore(b"key", b"value");
        another.checkpoint();
        drop(another);
        assert_eq!(folder.open().keys().unwrap().len(), rows_left);
        assert_eq!(open_another().keys().unwrap(), [b"key"]);
    }
}
