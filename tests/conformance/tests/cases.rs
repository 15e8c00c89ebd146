//! The committed cases, or those in the file `CONFORMANCE_CASES`, on the test driver.

use std::collections::{BTreeMap, BTreeSet};

use millbeck::Optimization;
use millbeck_conformance::{Case, Outcome, Settings, Text, committed_cases, replay};

fn assert_all<T: PartialEq + std::fmt::Debug>(
    settings: Settings,
    view: impl Fn(&Case, &Outcome) -> T,
) {
    let cases = committed_cases().unwrap();
    assert!(cases.len() >= 300);
    let mut wrong = Vec::new();
    for case in &cases {
        let found = replay(case, settings).unwrap_or_else(|error| panic!("{}: {error}", case.name));
        let mut expected = case.expect.clone().unwrap();
        expected.stores.values_mut().for_each(|rows| rows.sort());
        let (found, expected) = (view(case, &found), view(case, &expected));
        if found != expected {
            eprintln!("{}:\n   found {found:?}\nexpected {expected:?}", case.name);
            wrong.push(&case.name);
        }
    }
    assert!(wrong.is_empty(), "{} of {} differ: {wrong:?}", wrong.len(), cases.len());
}

fn everything(_: &Case, outcome: &Outcome) -> Outcome {
    outcome.clone()
}

/// The topics and stores that tell how many updates a table gave, which is what a cache changes:
/// those after a table's updates are used as events, after a time limit, or after a regrouping
/// whose aggregate lists each addition and subtraction.
fn traces_of_updates(case: &Case) -> BTreeSet<&str> {
    let (mut traces, mut updates) = (BTreeSet::new(), BTreeSet::new());
    for step in &case.steps {
        let (id, op) = (step["id"].as_str().unwrap(), step["op"].as_str().unwrap());
        let inputs = step["in"].as_array().into_iter().flatten();
        let inputs = BTreeSet::from_iter(inputs.filter_map(|id| id.as_str()?.split('.').next()));
        let lists = matches!(op, "reduce" | "aggregate") && step["value"].is_string();
        let as_events = !matches!(op, "to" | "toStream") && !inputs.is_disjoint(&updates);
        if lists || as_events || step["limit"].is_number() || !inputs.is_disjoint(&traces) {
            traces.extend(["id", "topic", "store"].iter().filter_map(|field| step[field].as_str()));
        }
        updates.extend(
            (op == "toStream" || (op == "count" && step["value"].is_string())).then_some(id),
        );
    }
    traces
}

/// The rows that each output topic ends with, and the stores'.
fn final_rows(case: &Case, outcome: &Outcome) -> impl PartialEq + std::fmt::Debug + use<> {
    let (traces, mut stores) = (traces_of_updates(case), outcome.stores.clone());
    let mut rows = BTreeMap::<(String, Text), Text>::new();
    for (topic, outputs) in outcome.outputs.iter().filter(|it| !traces.contains(&**it.0)) {
        rows.extend(outputs.iter().map(|it| ((topic.clone(), it.0.clone()), it.1.clone())));
    }
    // A group whose only row came and went has a count of 0, or none if the cache hid that row.
    rows.retain(|_, value| value.as_ref().is_some_and(|value| value != "0"));
    stores.values_mut().for_each(|rows| rows.retain(|row| row.1 != "0"));
    stores.retain(|store, _| !traces.contains(&**store));
    (rows, stores)
}

#[test]
fn they_agree_with_kafka_streams() {
    assert_all(Settings::default(), everything);
}

#[test]
fn optimizations_change_nothing() {
    assert_all(Settings { optimization: Optimization::ALL, ..Settings::default() }, everything);
}

#[test]
fn the_cache_changes_no_final_value() {
    assert_all(Settings { cache: true, ..Settings::default() }, final_rows);
}

#[test]
fn nor_does_a_cache_that_holds_everything_until_the_end() {
    assert_all(Settings { cache: true, one_commit: true, ..Settings::default() }, final_rows);
}
