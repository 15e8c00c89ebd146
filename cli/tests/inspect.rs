//! `millbeck inspect`, on the fixture with every kind of store. `tests/runtime/cli.rs` has the
//! commands that need a broker.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

struct State(TempDir);

impl State {
    fn new() -> Self {
        let state = Self(TempDir::new().unwrap());
        fs::create_dir_all(state.folder()).unwrap();
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../stores/tests/data/format-1");
        for file in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), state.folder().join(file.file_name())).unwrap();
        }
        state
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("app/millbeck")
    }

    fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = fs::read_dir(self.folder()).unwrap().map(|it| it.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    fn inspect(&self, arguments: &str) -> (Option<i32>, String, String) {
        inspect(self.0.path(), arguments)
    }

    fn json(&self, arguments: &str) -> Vec<Value> {
        let (code, out, errors) = self.inspect(&format!("--json {arguments}"));
        assert_eq!((code, &*errors), (Some(0), ""));
        out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn inspect(directory: &Path, arguments: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millbeck"));
    command.arg("inspect").arg(directory).args(arguments.split_whitespace());
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), out, errors)
}

#[test]
fn it_lists_every_store_with_as_many_rows_as_it_has_entries_and_changes_nothing() {
    let state = State::new();
    let (before, listing) = (state.files(), state.json("").remove(0));
    let stores = listing["stores"].as_array().unwrap();
    assert_eq!(stores.len(), 18);
    for store in stores {
        let [task, name] = ["task", "store"].map(|field| store[field].as_str().unwrap());
        let entries = state.json(&format!("--task {task} --store {name}"));
        assert!(entries.len() >= 3 && store["rows"] == entries.len(), "{store}: {entries:?}");
        assert_eq!((&store["application"], &store["positions"]), (&json!("app"), &json!([42, 0])));
        assert!(store["bytes"].as_u64().unwrap() > 0);
    }
    assert!(state.files() == before);
}

#[test]
fn each_level_of_the_directory_gives_the_same_table() {
    let state = State::new();
    let (_, table, _) = state.inspect("");
    let row = table.lines().find(|line| line.contains(" plain ")).unwrap();
    assert!(
        row.starts_with("app") && row.contains(" key-value ") && row.ends_with("42, 0"),
        "{table}"
    );
    for directory in [state.folder(), state.0.path().join("app")] {
        assert_eq!(inspect(&directory, "").1, table);
    }
}

#[test]
fn an_entry_has_the_users_key_and_value_and_the_times_of_its_kind() {
    let state = State::new();
    let newest = |store: &str| {
        let entries = state.json(&format!("--task 1_2 --store {store}"));
        let mut entry = entries.into_iter().find(|it| it["value"] == "new").unwrap();
        assert_eq!(entry.as_object_mut().unwrap().remove("task").unwrap(), "1_2");
        entry
    };
    let time = 160_000;
    assert_eq!(
        newest("window"),
        json!({"key": "a", "value": "new", "start": time, "timestamp": time})
    );
    assert_eq!(newest("duplicates"), json!({"key": "a", "value": "new", "start": time}));
    assert_eq!(newest("versioned"), json!({"key": "a", "value": "new", "timestamp": time}));
    for store in ["session", "indexed"] {
        assert_eq!(
            newest(store),
            json!({"key": "a", "value": "new", "start": time - 1, "end": time})
        );
    }
    assert_eq!(
        state.inspect("--task global --store wall-ttl").1,
        "global  \"\"  \"empty key\"  written=1970-01-01T00:00:00.001Z\n\
         global  \"a\"  \"old\"  written=1970-01-01T00:00:50Z\n\
         global  0x6100  \"\"  written=1970-01-01T00:02:30Z\n"
    );
}

#[test]
fn formats_and_a_limit_apply() {
    let state = State::new();
    let keys = |format: &str| {
        let entries = state.json(&format!("--store plain --limit 3 --keys {format}"));
        Value::from_iter(entries.iter().map(|entry| entry["key"].clone()))
    };
    assert_eq!(keys("text"), json!(["", "a", "a\0"]));
    assert_eq!(keys("int"), json!([{"hex": ""}, {"hex": "61"}, 0x6100]));
    assert_eq!(keys("base64"), json!(["", "YQ==", "YQA="]));
    assert_eq!(
        ["0", "4", "9"].map(|it| state.json(&format!("--store plain --limit {it}")).len()),
        [0, 4, 6]
    );
}

#[test]
fn a_damaged_file_is_named_and_hides_no_other() {
    let state = State::new();
    let (path, whole) = state.files().pop_first().unwrap();
    for damaged in [&b""[..], b"not a database", &whole[..whole.len() / 2]] {
        fs::write(&path, damaged).unwrap();
        let (code, out, errors) = state.inspect("");
        assert_eq!((code, out.matches("global").count()), (Some(1), 9), "{errors}");
        assert!(errors.contains("cannot read") && errors.contains("1_2.redb"), "{errors}");
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
}

#[test]
fn what_is_not_there_is_an_error() {
    let state = State::new();
    for ((code, out, errors), expected) in [
        (state.inspect("--store nothing"), "no file has a store \"nothing\""),
        (state.inspect("--task 9_9"), "no file of a task \"9_9\""),
        (inspect(TempDir::new().unwrap().path(), ""), "Millbeck has kept nothing there"),
        (inspect(&state.folder().join("missing"), ""), "cannot inspect"),
    ] {
        assert!((code, &*out) == (Some(1), "") && errors.contains(expected), "{errors}");
    }
}
