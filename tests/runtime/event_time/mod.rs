//! Event time: the same answer live or replayed, whatever the dates and the age of the data.

mod changelogs;
mod future;
mod idle;
mod old_version;
mod rekeyed;
mod released;
pub mod status;

use std::collections::BTreeMap;
use std::time::Duration;

use millbeck::dsl::{StreamsBuilder, TimeWindows};
use millbeck::serdes::Utf8;
use millbeck::{Optimization, Source, Timestamp, Topology, partition_for_key};

use crate::bed::*;
use crate::kafka::Raw;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

/// By key and window start.
type Counts = BTreeMap<(String, i64), i64>;

#[derive(Clone, Copy, PartialEq)]
enum Emit {
    Updates,
    Finals,
}

fn millis(span: Duration) -> i64 {
    span.as_millis() as i64
}

/// The start of the hour that was `ago`.
fn hour_of(ago: Duration) -> i64 {
    (Timestamp::now() - ago).as_millis() / millis(HOUR) * millis(HOUR)
}

fn key_in(partition: u32, partitions: u32) -> String {
    let mut keys = (0..).map(|number| format!("k{number}"));
    keys.find(|key| partition_for_key(key.as_bytes(), partitions) == partition).unwrap()
}

fn minutes() -> TimeWindows {
    TimeWindows::tumbling(MINUTE).grace(10 * SECOND)
}

/// Re-keys by value, and counts into the bed's topic `out`.
fn count_by_value(
    bed: &Bed,
    source: impl Into<Source<String, String>>,
    windows: TimeWindows,
    emit: Emit,
) -> Topology {
    let builder = StreamsBuilder::new();
    let groups = builder.stream(source, Utf8, Utf8).group_by(|_, value| Ok(value.clone()), Utf8);
    let windowed = groups.windowed_by(windows);
    let windowed = if emit == Emit::Finals { windowed.emit_on_close() } else { windowed };
    windowed.count("counts").updates().to(&*bed.name("out"));
    builder.build(Optimization::NONE).unwrap()
}

/// What [`count_by_value`] must come to, for tumbling windows of this size.
fn counted(records: &[Raw], size: Duration) -> Counts {
    let mut counts = Counts::new();
    for record in records {
        let start = record.timestamp.as_millis() / millis(size) * millis(size);
        *counts.entry((utf8(&record.value), start)).or_default() += 1;
    }
    counts
}

/// Every result of [`count_by_value`], each key's in order.
async fn results(bed: &Bed) -> Vec<((String, i64), i64)> {
    let decode = |record: &Raw| {
        let (key, start) = record.key.as_ref().unwrap().split_last_chunk().unwrap();
        ((utf8(&Some(key.into())), i64::from_be_bytes(*start)), long(&record.value))
    };
    bed.records(&bed.name("out")).await.iter().map(decode).collect()
}

async fn last_results(bed: &Bed) -> Counts {
    results(bed).await.into_iter().collect()
}
