//! Gives each task of a rescaled sub-topology its times, from those of its *sources*: the old tasks whose keys it
//! can take. Does no I/O.
//!
//! Times are in *memos*, the named numbers in a task's offsets' metadata, which `docs/formats.md` lists. Each clock
//! starts at the earliest of the sources' times. So no window closes or expires, no timer fires, and no record is late,
//! sooner than it would have been in its old task. `floors` keeps the faster sources' times for their own keys. A memo
//! that has no rule here refuses the restore.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::{Timestamp, catch_panic};
use millbeck_processor::task::memo_names::{CARRIED, Kind, STREAM_TIME, Scope, short_name};
use millbeck_processor::task::{Remembered, TimeReport};

use super::Restore;
use super::counts::refused;
use super::routes::KEEP_THE_COUNT;
use crate::cluster::{Result, offsets};
use crate::group::losses::topics::ID_MEMO;
use crate::savepoint::manifest::{Manifest, Topic};
use crate::tasks::rescaled::RESCALED_MEMO;

pub(super) const CHOOSE_A_MULTIPLE: &str =
    "Choose a multiple of the old partition count, with which no tasks are merged";

/// How a memo's numbers in several tasks become one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rule {
    /// The memo is void, or is made anew.
    Omit,
    /// The lowest. A task without the memo has no time yet, and then the new task has none either.
    Clock,
    /// The lowest of those that there are.
    Lowest,
    Highest,
    /// How far final results have been emitted. Any one number would repeat or skip another task's.
    Finals,
    /// It counts the rows of a job that the commit came in the middle of.
    Unfinished,
    /// It is a processor's own.
    Users,
}

/// The sources of a task. A key's old and new partition are remainders of one hash, so they agree modulo the
/// greatest common divisor of the two counts.
pub(super) fn sources(partition: u32, (before, after): (u32, u32)) -> Vec<u32> {
    let divisor = common_divisor(before, after);
    (0..before).filter(|old| old % divisor == partition % divisor).collect()
}

pub(super) fn common_divisor(mut one: u32, mut other: u32) -> u32 {
    while other > 0 {
        (one, other) = (other, one % other);
    }
    one
}

pub(super) fn partition_time(input: &Topic, sources: &[u32]) -> Option<Timestamp> {
    sources.iter().map(|&old| offsets::decode(input.offset(old)?).partition_time).min()?
}

/// The highest of the partition times with which a task that has these sources starts.
pub(super) fn highest_seen(manifest: &Manifest, sub: usize, sources: &[u32]) -> Option<i64> {
    let times = manifest.inputs_of(sub).map(|input| partition_time(input, sources));
    times.max().flatten().map(Timestamp::as_millis)
}

/// Fails if the records under way in a repartition topic would be taken to be in order, and are not once several
/// partitions' are mixed. Their reader follows their timestamps if only one task has written them.
pub(super) fn check_under_way(
    manifest: &Manifest,
    topic: &Topic,
    counts: (u32, u32),
) -> Result<()> {
    let writers = manifest.repartition(topic).into_iter().flat_map(|it| &it.writers);
    let tasks = writers.flat_map(|&sub| {
        (0..manifest.inputs_of(sub).map(|it| it.partitions).max().unwrap_or(0))
            .map(move |it| (sub, it))
    });
    let written = |(sub, partition)| {
        TimeReport(manifest.memos_of(sub, partition)).progress(manifest.short_name(topic)).written
    };
    if sources(0, counts).len() == 1 || tasks.filter(|&task| written(task) > Some(0)).count() != 1 {
        return Ok(());
    }
    Err(refused("records that are under way would lose their order in time".into())
        .on_topic(&topic.name)
        .advise("Let the application process them, and create another savepoint"))
}

fn is_store(name: &str, manifest: &Manifest, sub: usize) -> bool {
    manifest.topology.stores().any(|store| store.0 == name && store.1 == sub)
}

/// What the DSL keeps in a memo that is named after a store, such as `time` for `totals.time2`.
fn use_in_operator<'a>(name: &'a str, manifest: &Manifest, sub: usize) -> Option<&'a str> {
    let (_, suffix) = name.rsplit_once('.').filter(|it| is_store(it.0, manifest, sub))?;
    Some(suffix.trim_end_matches(|c: char| c.is_ascii_digit()))
}

/// Whether a memo has the time of one of the DSL's operators.
pub(super) fn is_operators_time(name: &str, manifest: &Manifest, sub: usize) -> bool {
    use_in_operator(name, manifest, sub) == Some("time")
}

fn rule(name: &str, manifest: &Manifest, sub: usize) -> Rule {
    let times = [Kind::Seen, Kind::StoreTime, Kind::Floor].map(Kind::prefix);
    let mut made_anew = [ID_MEMO, CARRIED, RESCALED_MEMO].into_iter().chain(times);
    if Scope::of(name) <= Scope::Run || made_anew.any(|prefix| name.starts_with(prefix)) {
        return Rule::Omit;
    }
    match (name, name.get(..2), use_in_operator(name, manifest, sub)) {
        (STREAM_TIME, ..) | (_, Some("~w"), _) | (.., Some("time" | "look")) => Rule::Clock,
        ("millbeck.waits", ..) | (_, Some("~h"), _) => Rule::Lowest,
        // A punctuator may skip a tick, and must not repeat one.
        ("millbeck.ticked" | "millbeck.retimed", ..) => Rule::Highest,
        (_, Some("~n" | "~m"), _) | (.., Some("sequence")) => Rule::Highest,
        (_, Some("~g" | "~t" | "~k" | "~p"), _) => Rule::Unfinished,
        _ if is_store(name, manifest, sub) => Rule::Finals,
        _ => Rule::Users,
    }
}

/// The memos of a task of the sub-topology `sub` that has these sources.
pub(super) fn memos(
    manifest: &Manifest,
    sub: usize,
    sources: &[u32],
    options: &Restore,
) -> Result<Remembered> {
    let of_task = |&old: &u32| {
        // Each input has a copy of every memo. As at a task's start, the highest counts.
        let mut memos = manifest.memos_of(sub, old);
        memos.sort();
        BTreeMap::from_iter(memos)
    };
    let tasks = Vec::from_iter(sources.iter().map(of_task));
    let (mut merged, mut earliest) = (Remembered::new(), Vec::new());
    for name in BTreeSet::from_iter(tasks.iter().flat_map(BTreeMap::keys)) {
        let numbers = Vec::from_iter(tasks.iter().map(|task| task.get(name).copied()));
        let present = Vec::from_iter(numbers.iter().copied().flatten());
        let number = match (options.memos.get(&**name), rule(name, manifest, sub)) {
            (Some(merge), Rule::Users) => {
                Some(catch_panic(|| merge(&present)).map_err(|cause| {
                    refused(format!("the function for the memo {name:?} has failed"))
                        .caused_by(cause)
                })?)
            }
            (_, Rule::Omit) => None,
            (_, Rule::Clock) => {
                let (seen, time) =
                    (short_name(Kind::Seen, name), numbers.iter().copied().min().flatten());
                let lowest_seen = tasks
                    .iter()
                    .map(|it| it.get(&*seen).max(it.get(name)).copied())
                    .min()
                    .flatten();
                merged
                    .extend(lowest_seen.filter(|_| lowest_seen > time).map(|it| (seen.into(), it)));
                earliest.push(time.unwrap_or(i64::MIN));
                // Without this memo, stream time would jump to the highest timestamp that has been seen.
                time.or((**name == *STREAM_TIME).then_some(i64::MIN))
            }
            (_, Rule::Lowest) => present.into_iter().min(),
            (_, Rule::Highest) => present.into_iter().max(),
            (_, Rule::Finals) if numbers.iter().all(|it| *it == numbers[0]) => numbers[0],
            (_, rule) => return Err(cannot_merge(name, rule)),
        };
        merged.extend(number.map(|number| (name.clone(), number)));
    }
    // Without a time of its own, a store would take that of its latest row, and expire the slower sources' windows.
    earliest.push(highest_seen(manifest, sub, sources).unwrap_or(i64::MIN));
    let stores = manifest.topology.stores().filter(|it| it.1 == sub);
    for (store, ..) in stores.filter(|it| it.2.starts_with("window") || it.2.starts_with("session"))
    {
        let name = short_name(Kind::StoreTime, store);
        let times = tasks.iter().filter_map(|task| task.get(&*name)).chain(&earliest);
        merged.extend(times.min().map(|&time| (name.as_str().into(), time)));
    }
    Ok(merged)
}

fn cannot_merge(name: &str, rule: Rule) -> millbeck_core::Error {
    match rule {
        Rule::Finals => refused(format!(
            "the old tasks have emitted the final results of the store {name:?} up to different times"
        ))
        .advise(CHOOSE_A_MULTIPLE)
        .advise(KEEP_THE_COUNT),
        Rule::Unfinished => refused(format!("a task was in the middle of emitting results, as its memo {name:?} shows"))
            .advise("Let the application finish that, and create another savepoint"),
        _ => refused(format!("nothing tells what becomes of the memo {name:?}"))
            .advise("Restore through the library, with `Restore::memo`"),
    }
}

#[test]
fn a_task_has_as_sources_exactly_the_old_tasks_that_its_keys_can_be_in() {
    for counts @ (before, after) in [(4, 6), (4, 8), (3, 5), (6, 4), (1, 3), (5, 1)] {
        for partition in 0..after {
            let hashes = (0..before * after).filter(|hash| hash % after == partition);
            let expected = Vec::from_iter(BTreeSet::from_iter(hashes.map(|hash| hash % before)));
            assert_eq!(sources(partition, counts), expected);
        }
    }
}
