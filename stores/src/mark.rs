//! What is saved with a store's data, to say what that data is.

use std::collections::BTreeMap;

use anyhow::Result;
use millbeck_core::{Timestamp, read_versioned};
use serde::{Deserialize, Serialize};

use crate::layout::Progress;

/// Of a task's file and of a bookmark alike.
pub(crate) const FORMAT_VERSION: u32 = 1;
pub(crate) const NEWER_FORMAT: &str =
    "Run the newer Millbeck that wrote it, or delete it to rebuild it from the changelog";

/// Where a store's committed data stands in its log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The layout that the data has, as it prints.
    pub layout: String,
    /// The log's topic id, which a recreated topic does not share. With no log, a number that
    /// changes when the application is reset.
    pub log_id: u128,
    /// The number of partitions over which the store's keys are spread.
    pub partitions: u32,
    /// For each partition that it holds, the first offset that it does not have.
    pub positions: Vec<i64>,
    /// A time, in milliseconds, at which it had seen every tombstone that mattered to it.
    pub as_of: i64,
}

/// By store.
pub type Marks = BTreeMap<String, Mark>;

#[derive(Serialize, Deserialize)]
struct Bookmark {
    version: u32,
    mark: Option<Mark>,
    time: i64,
    sequence: Option<u32>,
}

pub(crate) fn write_bookmark(mark: Option<&Mark>, progress: Progress) -> String {
    let (time, sequence) = (progress.time.as_millis(), progress.sequence);
    let bookmark = Bookmark { version: FORMAT_VERSION, mark: mark.cloned(), time, sequence };
    serde_json::to_string(&bookmark).expect("numbers and text always serialize")
}

pub(crate) fn read_bookmark(text: &str) -> Result<(Option<Mark>, Progress)> {
    let Bookmark { mark, time, sequence, .. } = read_versioned(text.as_bytes(), FORMAT_VERSION)?;
    Ok((mark, Progress { time: Timestamp::from_millis(time), sequence }))
}
