//! Window, session and versioned stores against what Kafka Streams answered to the same operations.
//!
//! `tests/java/StoreCases.java` writes the cases. `JAVA_STORE_CASES` names another file of them.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use millbeck::serdes::{Nullable, Utf8};
use millbeck::{
    Placement, Result, SessionStore, StoreBuilder, StoreKind, Timestamp, Version, VersionedStore,
    WindowStore,
};
use serde_json::{Value, json};

use crate::topologies::*;

type Text = Option<String>;

fn text(value: &Value) -> Text {
    value.as_str().map(String::from)
}

fn time(value: &Value) -> Timestamp {
    at(value.as_i64().unwrap())
}

fn keys(op: &[Value]) -> (Bound<String>, Bound<String>) {
    let bound = |key| text(key).map_or(Bound::Unbounded, Bound::Included);
    (bound(&op[1]), bound(&op[2]))
}

/// Also checks that the scan gives the same from its other end.
fn rows<T, I: DoubleEndedIterator<Item = Result<T>>>(
    scan: impl Fn() -> I,
    show: fn(T) -> Value,
) -> Value {
    let forwards: Vec<Value> = scan().map(|row| show(row.unwrap())).collect();
    assert!(scan().rev().map(|row| show(row.unwrap())).eq(forwards.iter().rev().cloned()));
    forwards.into()
}

/// Like the next two, it gives `None` where Java is known to be wrong.
fn window(store: &mut WindowStore<'_, String, Text>, op: &[Value]) -> Option<Value> {
    let key = || text(&op[1]).unwrap();
    let show = |(window, value): (millbeck::Windowed<String>, Text)| {
        json!([window.key, window.start.as_millis(), value])
    };
    Some(match op[0].as_str().unwrap() {
        "put" => json!(store.put(&key(), time(&op[2]), &text(&op[3])).unwrap()),
        "fetch" => json!(store.fetch(&key(), time(&op[2])).unwrap()),
        "range" => rows(
            || store.fetch_range(&key(), time(&op[2])..=time(&op[3])),
            |(start, value)| json!([start.as_millis(), value]),
        ),
        // Java's upper bound for this key lies below the rows of "a".
        "keys" if op[2] == "a\0" => return None,
        "keys" => rows(|| store.fetch_keys(keys(op), time(&op[3])..=time(&op[4])), show),
        _ => rows(|| store.iter(), show),
    })
}

fn session(store: &mut SessionStore<'_, String, Text>, op: &[Value]) -> Option<Value> {
    let key = || text(&op[1]).unwrap();
    Some(match op[0].as_str().unwrap() {
        "put" if op[4].is_null() => {
            json!(store.delete(&key(), time(&op[2]), time(&op[3])).unwrap())
        }
        "put" => json!(store.put(&key(), time(&op[2]), time(&op[3]), &text(&op[4])).unwrap()),
        "fetch" => json!(store.fetch(&key(), time(&op[2]), time(&op[3])).unwrap()),
        "find" => rows(
            || store.find(&key(), time(&op[2])..=time(&op[3])),
            |(it, value)| json!([it.start.as_millis(), it.end.as_millis(), value]),
        ),
        _ => rows(
            || store.find_keys(keys(op), time(&op[3])..=time(&op[4])),
            |(it, value)| json!([it.key, it.start.as_millis(), it.end.as_millis(), value]),
        ),
    })
}

fn versioned(
    store: &mut VersionedStore<'_, String, Text>,
    op: &[Value],
    forgotten: &mut BTreeSet<String>,
) -> Option<Value> {
    let (name, key) = (op[0].as_str().unwrap(), text(&op[1]).unwrap());
    let show = |found: Version<Text>| json!([found.value, found.valid_from.as_millis()]);
    let (trusted, latest) = (!forgotten.contains(&key), store.get(&key).unwrap());
    // Java forgets a deletion that replaces the latest value at the same time.
    let deletes = name == "delete" || (name == "put" && op[3].is_null());
    if deletes && latest.as_ref().is_some_and(|latest| latest.valid_from == time(&op[2])) {
        forgotten.insert(key.clone());
    }
    let answer = match name {
        "put" => json!(match store.put(&key, time(&op[2]), &text(&op[3])).unwrap() {
            Placement::Latest => -1,
            Placement::Until(next) => next.as_millis(),
            _ => i64::MIN,
        }),
        "delete" => {
            let before = store.get_as_of(&key, time(&op[2])).unwrap();
            let done = store.delete(&key, time(&op[2])).unwrap() != Placement::Expired;
            json!(before.filter(|_| done).map(show))
        }
        "get" => json!(latest.map(show)),
        // Java leaves a version's end out.
        _ => json!(store.get_as_of(&key, time(&op[2])).unwrap().map(|it| json!([
            it.value,
            it.valid_from.as_millis(),
            null
        ]))),
    };
    trusted.then_some(answer)
}

fn replay<S: StoreKind>(
    store: StoreBuilder<S>,
    case: &Value,
    mut answer: impl FnMut(&mut S::View<'_>, &[Value]) -> Option<Value>,
) -> usize {
    let (mut driver, store) = driver_with(store);
    let mut compared = 0;
    for op in case["ops"].as_array().unwrap() {
        let op = op.as_array().unwrap();
        if let Some(ours) = answer(&mut driver.store(&store), op) {
            assert_eq!(Some(&ours), op.last(), "{op:?} of {case}");
            compared += 1;
        }
        driver.commit().unwrap();
    }
    compared
}

#[test]
fn the_stores_answer_as_javas_do() {
    let other =
        std::env::var_os("JAVA_STORE_CASES").map(|path| std::fs::read_to_string(path).unwrap());
    let (mut compared, mut all) = (0, 0);
    for line in other.as_deref().unwrap_or(include_str!("../data/java-stores.jsonl")).lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let [size, retention] =
            ["size", "retention"].map(|name| Duration::from_millis(case[name].as_u64().unwrap()));
        let (windows, mut forgotten) =
            (StoreBuilder::window("s", Utf8, Nullable(Utf8), size, retention), BTreeSet::new());
        all += case["ops"].as_array().unwrap().len();
        compared += match case["kind"].as_str().unwrap() {
            "window" => replay(windows, &case, window),
            "duplicates" => replay(windows.with_duplicates(), &case, window),
            "session" => {
                replay(StoreBuilder::session("s", Utf8, Nullable(Utf8), retention), &case, session)
            }
            _ => replay(
                StoreBuilder::versioned("s", Utf8, Nullable(Utf8), retention),
                &case,
                |store, op| versioned(store, op, &mut forgotten),
            ),
        };
    }
    println!("{compared} of {all} answers compared");
    assert!(compared > all * 9 / 10);
}
