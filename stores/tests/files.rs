//! The task's file and the state directory.

use std::fs;
use std::path::Path;

use millbeck_core::{Error, ErrorKind, Timestamp};
use millbeck_stores::{
    KeyRange, Mark, Stamp, StateDirectory, StoreSpec, TaskFile, TaskState, View,
};

const MARK: Mark = Mark {
    log_id: 7 << 100,
    partitions: 4,
    position: 42,
    as_of: Timestamp::from_millis(1_700_000_000_000),
};

fn open(path: &Path) -> Result<(TaskState, TaskFile), Error> {
    let mut state = TaskState::new([StoreSpec {
        name: "counts".into(),
        persistent: true,
        changelog: None,
        cached: false,
    }]);
    let (file, saved) = TaskFile::open(path, 1 << 20, &["counts".into()])?;
    state.load(saved);
    Ok((state, file))
}

fn checkpoint(state: &mut TaskState, file: &TaskFile) {
    let checkpoint = state.begin_checkpoint().unwrap();
    state.finish_checkpoint(file.save(&checkpoint).unwrap());
}

fn contents(state: &TaskState) -> Vec<(Vec<u8>, Vec<u8>)> {
    let rows = state.stores[0].scan(View::Latest, KeyRange::ALL).map(Result::unwrap);
    rows.map(|(key, value)| (key.to_vec(), value.to_vec())).collect()
}

fn sample() -> Vec<(Vec<u8>, Vec<u8>)> {
    vec![
        (b"".into(), b"empty key".into()),
        (b"a".into(), b"".into()),
        (b"\xff".into(), vec![9; 100]),
    ]
}

fn write_sample(path: &Path) {
    let (mut state, file) = open(path).unwrap();
    sample().iter().for_each(|(key, value)| state.stores[0].apply(key, Some(value[..].into())));
    state.stores[0].set_mark(MARK);
    checkpoint(&mut state, &file);
}

#[test]
fn format_1_still_opens() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("0_0.redb");
    fs::write(&path, include_bytes!("data/format-1.redb")).unwrap();
    let (state, _file) = open(&path).unwrap();
    assert_eq!(contents(&state), sample());
    assert_eq!(state.stores[0].mark(), Some(MARK));
}

#[test]
fn only_committed_writes_reach_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("0_0.redb");
    let (mut state, file) = open(&path).unwrap();
    let store = &mut state.stores[0];
    store.put(b"committed", Some(b"1"), &Stamp::default()).unwrap();
    store.seal(|_| ());
    store.commit();
    store.put(b"sealed", Some(b"2"), &Stamp::default()).unwrap();
    store.seal(|_| ());
    store.put(b"open", Some(b"3"), &Stamp::default()).unwrap();
    checkpoint(&mut state, &file);
    assert_eq!(contents(&state).len(), 3);
    drop((state, file));
    assert_eq!(contents(&open(&path).unwrap().0), [(b"committed".into(), b"1".into())]);
}

#[test]
fn a_wiped_store_keeps_nothing_of_its_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("0_0.redb");
    write_sample(&path);
    let (mut state, file) = open(&path).unwrap();
    state.stores[0].wipe();
    assert_eq!(contents(&state), []);
    state.stores[0].apply(b"new", Some(b"1"[..].into()));
    checkpoint(&mut state, &file);
    assert_eq!(contents(&state), [(b"new".into(), b"1".into())]);
}

#[test]
fn a_damaged_file_is_set_aside() {
    let damages: [fn(Vec<u8>) -> Vec<u8>; 4] = [
        |file| file[..file.len() / 2].into(),
        |file| file[..100].into(),
        |file| vec![0; file.len()],
        |_| b"not redb".into(),
    ];
    for damage in damages {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("0_0.redb");
        write_sample(&path);
        fs::write(&path, damage(fs::read(&path).unwrap())).unwrap();
        let (state, _file) = open(&path).unwrap();
        assert_eq!((contents(&state), state.stores[0].mark()), (vec![], None));
        assert!(path.with_extension("damaged").exists());
    }
}

#[test]
fn a_newer_format_is_refused_and_kept() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("0_0.redb");
    let database = redb::Database::create(&path).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction
        .open_table(redb::TableDefinition::<(), u32>::new("format"))
        .unwrap()
        .insert((), 2)
        .unwrap();
    transaction.commit().unwrap();
    drop(database);
    for _ in 0..2 {
        let error = open(&path).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Storage);
        assert!(error.to_string().contains("version 2"), "{error}");
    }
}

#[test]
fn overwriting_the_same_keys_leaves_the_file_level() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("0_0.redb");
    let (mut state, file) = open(&path).unwrap();
    let sizes: Vec<u64> = (0..200_u64)
        .map(|round| {
            (0..1000_u64).for_each(|key| {
                state.stores[0]
                    .apply(&key.to_be_bytes(), Some(round.to_be_bytes().repeat(10).into()))
            });
            checkpoint(&mut state, &file);
            fs::metadata(&path).unwrap().len()
        })
        .collect();
    assert!(sizes[20..].iter().max() <= sizes[..20].iter().max(), "{sizes:?}");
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
