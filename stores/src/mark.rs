//! What is saved beside a store's rows, so that a restart knows where to resume the restore.
//!
//! A store's *log* is the topic that restores it: its changelog or a source topic. The *mark* says how much
//! of the log the rows include. The *bookmark* is the mark together with the store's own clock and counters,
//! and is saved as JSON.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use millbeck_core::{LogPosition, Timestamp, read_versioned};
use serde::{Deserialize, Serialize};

use crate::layout::Progress;

/// The version of the formats of both a task's file and a bookmark.
pub(crate) const FORMAT_VERSION: u32 = 1;
pub(crate) const NEWER_FORMAT: &str =
    "Run the newer Millbeck that wrote it, or delete it to rebuild it from the changelog";

/// Where a store's committed data stands in its log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The `Layout` of the data, as `Display` prints it.
    pub layout: String,
    /// The log's topic id, which a recreated topic does not share. With no log, a number that
    /// changes when the application is reset.
    pub log_id: u128,
    /// The number of partitions over which the store's keys are spread.
    pub partitions: u32,
    /// For each partition of the log that the store holds, the first offset that it has not applied.
    pub positions: Vec<i64>,
    /// The leader epoch that goes with each position for which one is known, by its index in `positions`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub leader_epochs: BTreeMap<usize, i32>,
    /// A time, in milliseconds, at which the store had seen every tombstone that mattered to it. With no log,
    /// the time since which its task has run on this instance.
    pub as_of: i64,
}

impl Mark {
    /// The position at index `place`, with its leader epoch.
    pub fn position(&self, place: usize) -> Option<LogPosition> {
        let leader_epoch = self.leader_epochs.get(&place).copied();
        Some(LogPosition { offset: *self.positions.get(place)?, leader_epoch })
    }

    /// Whether the store can be restored from a topic.
    pub fn has_log(&self) -> bool {
        !self.positions.is_empty()
    }
}

/// The marks of a task's stores, by store name.
pub type Marks = BTreeMap<String, Mark>;

/// A position in a changelog and a time. No row before the position has a later time, unless that row has
/// been logged again after the position. Milestones tell how much of a changelog has expired.
pub(crate) type Milestone = (i64, Timestamp);

/// All that is saved with a store's rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bookmark {
    pub mark: Option<Mark>,
    pub progress: Progress,
    pub milestones: VecDeque<Milestone>,
}

/// A bookmark as JSON. `held`, `copies` and `milestones` are left out where they add nothing.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    mark: Option<Mark>,
    /// `Progress::latest`: the latest time of any row.
    time: Timestamp,
    sequence: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    held: Option<Held>,
    /// `Progress::first_copy` and `Progress::next_copy`, which number a versioned store's history records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    copies: Option<(i64, i64)>,
    #[serde(default, skip_serializing_if = "VecDeque::is_empty")]
    milestones: VecDeque<Milestone>,
}

/// Saved only while the time from which retention counts is held back behind the latest row's.
#[derive(Serialize, Deserialize)]
struct Held {
    time: Timestamp,
    longest_session: i64,
}

impl Bookmark {
    pub fn write(self) -> String {
        let Self { mark, progress, milestones } = self;
        let Progress { latest, time, longest_session, sequence, first_copy, next_copy } = progress;
        let stored = Stored {
            version: FORMAT_VERSION,
            mark,
            time: latest,
            sequence,
            held: (time != latest).then_some(Held { time, longest_session }),
            copies: (next_copy > 0).then_some((first_copy, next_copy)),
            milestones,
        };
        serde_json::to_string(&stored).expect("numbers and text always serialize")
    }

    pub fn read(text: &str) -> Result<Self> {
        let Stored { mark, time: latest, sequence, held, copies, milestones, .. } =
            read_versioned(text.as_bytes(), FORMAT_VERSION)?;
        let Held { time, longest_session } =
            held.unwrap_or(Held { time: latest, longest_session: 0 });
        let (first_copy, next_copy) = copies.unwrap_or_default();
        let progress = Progress { latest, time, longest_session, sequence, first_copy, next_copy };
        Ok(Self { mark, progress, milestones })
    }
}

#[test]
fn the_optional_fields_are_pinned() {
    let text = r#"{"version":1,"mark":{"layout":"","log_id":1,"partitions":2,"positions":[5,8],"leader_epochs":{"1":3},"as_of":0},"time":900,"sequence":null,"held":{"time":500,"longest_session":7},"copies":[3,9],"milestones":[[4,100],[9,900]]}"#;
    let bookmark = Bookmark::read(text).unwrap();
    let Progress { latest, time, longest_session, first_copy, next_copy, .. } = bookmark.progress;
    let numbers = [latest.as_millis(), time.as_millis(), longest_session, first_copy, next_copy];
    assert_eq!(numbers, [900, 500, 7, 3, 9]);
    let epochs = [0, 1].map(|place| bookmark.mark.as_ref()?.position(place)?.leader_epoch);
    assert_eq!(epochs, [None, Some(3)]);
    assert_eq!(bookmark.write(), text);
}
