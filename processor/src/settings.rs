//! What a task is told of the configuration.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::TopicPartition;
use millbeck_stores::{Log, Shape, StoreSpec};

use crate::placement::{Partitioners, Placements};
use crate::plan::{Backing, StorePlan};
use crate::policy::ErrorPolicy;
use crate::wrapper::Wrapper;

/// The built-in timestamp extractors, which `default.timestamp.extractor` can name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RecordTime {
    /// As [`record_time`](crate::topology::TimestampExtractor::record_time).
    #[default]
    OrFail,
    /// As [`record_time_or_skip`](crate::topology::TimestampExtractor::record_time_or_skip).
    OrSkip,
    /// As [`record_time_or_partition_time`](crate::topology::TimestampExtractor::record_time_or_partition_time).
    OrPartitionTime,
    /// As [`wall_clock`](crate::topology::TimestampExtractor::wall_clock).
    WallClock,
}

/// The part of the configuration that shapes a task's results.
#[derive(Clone, Debug)]
pub struct TaskSettings {
    /// The prefix of internal topics.
    pub application_id: Arc<str>,
    /// `max.task.idle.ms`: how long to wait for an input that has no lag. `None` waits for no input,
    /// lagging or not.
    pub max_idle: Option<Duration>,
    /// Whether stores that ask for a record cache get one.
    pub record_cache: bool,
    /// Whether a commit is a transaction.
    pub is_exactly_once: bool,
    /// The size limit of an output or changelog record.
    pub max_record_bytes: usize,
    /// The timestamp extractor of a source that has none of its own.
    pub record_time: RecordTime,
    /// Whether a timestamp ahead of the wall clock moves time like any other.
    pub trusts_future_timestamps: bool,
    /// How far ahead of the wall clock a timestamp may be, for the topics that the task's results reach to
    /// accept it.
    pub max_timestamp_lead: Option<Duration>,
    /// `stream.time.idle.ms`: after this long with no record, event time advances with the wall clock. With
    /// `None` it never does.
    pub idle_advance: Option<Duration>,
    /// Whether the task is [told](crate::task::Task::take_look) how far its inputs' writers have got. The
    /// test driver does not tell it, since the driver delivers every record at once.
    pub has_looks: bool,
    /// What to do about bad records.
    pub error_policy: ErrorPolicy,
    /// `unchecked.stores`: the stores whose rows need not decode for the application to start.
    pub unchecked_stores: BTreeSet<String>,
    /// The topic to which the error policy's dead letters go.
    pub dead_letter_topic: Option<String>,
    /// How topics are partitioned, where the user has said so.
    pub partitioners: Partitioners,
    /// What the tasks of this instance have learned, from sampled keys, about how topics are partitioned.
    pub placements: Placements,
    /// Whether an error shows the input record that led to it.
    pub errors_quote_records: bool,
    /// What is put around every call of a processor.
    pub wrapper: Option<Wrapper>,
}

impl TaskSettings {
    /// The defaults.
    pub fn new(application_id: &str) -> Self {
        Self {
            application_id: application_id.into(),
            max_idle: Some(Duration::ZERO),
            record_cache: true,
            is_exactly_once: true,
            max_record_bytes: 1 << 20,
            record_time: RecordTime::default(),
            trusts_future_timestamps: false,
            max_timestamp_lead: None,
            idle_advance: None,
            has_looks: true,
            error_policy: ErrorPolicy::default(),
            unchecked_stores: BTreeSet::new(),
            dead_letter_topic: None,
            partitioners: Partitioners::default(),
            placements: Placements::default(),
            errors_quote_records: false,
            wrapper: None,
        }
    }
}

impl StorePlan {
    /// The specification of the part of this store that the task for `partition` keeps.
    pub fn spec(&self, settings: &TaskSettings, partition: u32) -> StoreSpec {
        let log = match (&self.backing, self.changelog_topic(&settings.application_id)) {
            (_, Some(topic)) => Log::Changelog(TopicPartition::new(topic, partition)),
            (Backing::Source(topic), _) => Log::Source(TopicPartition::new(&**topic, partition)),
            (Backing::Global(topic), _) => Log::Global(topic.as_str().into()),
            _ => Log::None,
        };
        // As in Java: no two duplicates share a row, so a cache could only delay them.
        let duplicates = matches!(self.layout.shape, Shape::Window { duplicates: true, .. });
        StoreSpec {
            name: self.name.clone(),
            layout: self.layout,
            home: self.home.clone(),
            log,
            cached: self.cached
                && settings.record_cache
                && !duplicates
                && (settings.is_exactly_once || !self.caches_only_exactly_once),
            log_headers: self.log_headers.clone(),
        }
    }
}
