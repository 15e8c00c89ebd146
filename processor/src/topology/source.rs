//! `Source` and `TimestampExtractor`, which say what a source node reads and how records get their
//! timestamps, and the reader that decodes those records in a task.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use millbeck_core::serdes::Pending;
use millbeck_core::{Codec, DropReason, ErrorKind, RawRecord, Record, Timestamp, catch_panic};

use crate::flow::graph::{MAIN_PORT, SourcePlan};
use crate::flow::{Env, Flow, Halted, Holder, Reader};
use crate::plan::{OffsetReset, Subscription};
use crate::settings::RecordTime;

type CustomTime<K, V> =
    Arc<dyn Fn(&Record<K, V>, Option<Timestamp>) -> Result<Option<Timestamp>> + Send + Sync>;

enum Extraction<K, V> {
    /// As `default.timestamp.extractor` says.
    Configured,
    BuiltIn(RecordTime),
    Custom(CustomTime<K, V>),
}

/// Gives each input record its timestamp. A negative timestamp is invalid.
///
/// ```
/// use millbeck::serdes::{EpochMillis, Utf8};
/// use millbeck::{Record, Source, TestDriver, Timestamp, TimestampExtractor, Topic, Topology};
///
/// // The event time is in the record's value.
/// let from_value = TimestampExtractor::new(|login: &Record<String, Timestamp>, _| Ok(Some(login.value)));
/// let mut builder = Topology::builder();
/// let logins = builder.source(Source::topic("logins").timestamps(from_value), Utf8, EpochMillis);
/// builder.sink("dated", logins, Utf8, EpochMillis);
///
/// let mut driver = TestDriver::new(&builder.build()?)?;
/// let (happened, sent) = (Timestamp::from_millis(1_000), Timestamp::from_millis(9_000));
/// driver.pipe(&Topic::new("logins", Utf8, EpochMillis), Record::new("alice".into(), happened, sent))?;
/// assert_eq!(driver.read(&Topic::new("dated", Utf8, EpochMillis))?[0].timestamp, happened);
/// # millbeck::Result::<()>::Ok(())
/// ```
pub struct TimestampExtractor<K, V>(Extraction<K, V>);

millbeck_core::debug_by_name!(TimestampExtractor<K, V>);

impl<K, V> TimestampExtractor<K, V> {
    /// The record's own timestamp; an invalid one is an error. The default, unless
    /// `default.timestamp.extractor` names another.
    pub fn record_time() -> Self {
        Self(Extraction::BuiltIn(RecordTime::OrFail))
    }

    /// The record's own timestamp; a record with an invalid one is skipped and counted.
    pub fn record_time_or_skip() -> Self {
        Self(Extraction::BuiltIn(RecordTime::OrSkip))
    }

    /// The record's own timestamp; an invalid one becomes the highest so far in its partition, and
    /// is an error if there has been none.
    pub fn record_time_or_partition_time() -> Self {
        Self(Extraction::BuiltIn(RecordTime::OrPartitionTime))
    }

    /// The time at which the record is read.
    pub fn wall_clock() -> Self {
        Self(Extraction::BuiltIn(RecordTime::WallClock))
    }

    /// An extractor that calls `extract` with the decoded record and the highest timestamp so far in its
    /// partition. If the result is `None` or negative, the record is skipped and counted. An error goes to
    /// the error policy as [`ErrorKind::Timestamp`].
    pub fn new(
        extract: impl Fn(&Record<K, V>, Option<Timestamp>) -> Result<Option<Timestamp>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self(Extraction::Custom(Arc::new(extract)))
    }

    #[inline]
    fn extract(
        &self,
        record: &Record<K, V>,
        partition_time: Option<Timestamp>,
        env: &Env,
    ) -> Result<Option<Timestamp>> {
        let valid = |time: &Timestamp| *time >= Timestamp::EPOCH;
        let way = match &self.0 {
            Extraction::Configured => env.settings.record_time,
            Extraction::BuiltIn(way) => *way,
            Extraction::Custom(extract) => {
                return Ok(extract(record, partition_time)?.filter(valid));
            }
        };
        Ok(match way {
            RecordTime::WallClock => Some(env.now),
            _ if valid(&record.timestamp) => Some(record.timestamp),
            RecordTime::OrSkip => None,
            RecordTime::OrPartitionTime if partition_time.is_some() => partition_time,
            RecordTime::OrPartitionTime | RecordTime::OrFail => {
                bail!(
                    "it carries {}; another `TimestampExtractor` could skip or replace that",
                    record.timestamp
                )
            }
        })
    }
}

/// The topics that the user asked for. The builder checks them, and compiles a pattern.
pub(crate) enum Wanted {
    Topics(Vec<String>),
    Pattern(String),
}

/// How far ahead of the wall clock a source lets a record be dated.
#[derive(Clone, Copy)]
pub(crate) enum MaxAhead {
    /// As far as the topics that the record's results can reach will accept.
    Broker,
    /// As `Broker`, but no further than this.
    Limit(Duration),
    /// No limit, because the records have already passed another source, or are only copied into a store.
    Unlimited,
}

/// What a source reads, and how. A topic's name converts to one.
///
/// ```
/// use millbeck::serdes::Utf8;
/// use millbeck::{OffsetReset, Record, Source, TestDriver, Timestamp, Topic, Topology};
///
/// let mut builder = Topology::builder();
/// let all_regions = Source::pattern("orders-.*").offset_reset(OffsetReset::Latest);
/// let orders = builder.source(all_regions, Utf8, Utf8);
/// builder.sink("archive", orders, Utf8, Utf8);
///
/// let mut driver = TestDriver::new(&builder.build()?)?;
/// let order = Record::new("alice".into(), "tea".into(), Timestamp::from_millis(1_000));
/// driver.pipe(&Topic::new("orders-eu", Utf8, Utf8), order.clone())?;
/// assert_eq!(driver.read(&Topic::new("archive", Utf8, Utf8))?, [order]);
/// # millbeck::Result::<()>::Ok(())
/// ```
#[must_use]
pub struct Source<K, V> {
    pub(crate) wanted: Wanted,
    pub(crate) name: Option<String>,
    pub(crate) offset_reset: Option<OffsetReset>,
    pub(crate) timestamps: TimestampExtractor<K, V>,
    pub(crate) max_ahead: MaxAhead,
}

millbeck_core::debug_by_name!(Source<K, V>);

impl<K, V> Source<K, V> {
    fn new(wanted: Wanted) -> Self {
        Self {
            wanted,
            name: None,
            offset_reset: None,
            timestamps: TimestampExtractor(Extraction::Configured),
            max_ahead: MaxAhead::Broker,
        }
    }

    /// One topic.
    pub fn topic(topic: impl Into<String>) -> Self {
        Self::topics([topic])
    }

    /// Several topics.
    pub fn topics(topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Wanted::Topics(topics.into_iter().map(Into::into).collect()))
    }

    /// Every topic whose whole name matches a regular expression, apart from Kafka's and this
    /// application's internal topics.
    pub fn pattern(pattern: impl Into<String>) -> Self {
        Self::new(Wanted::Pattern(pattern.into()))
    }

    /// The node's name in logs, errors and the description.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Overrides `auto.offset.reset` for this source.
    pub fn offset_reset(self, reset: OffsetReset) -> Self {
        Self { offset_reset: Some(reset), ..self }
    }

    /// Sets how the source's records get their timestamps.
    pub fn timestamps(self, timestamps: TimestampExtractor<K, V>) -> Self {
        Self { timestamps, ..self }
    }

    /// Drops and counts a record whose timestamp is more than `limit` ahead of the wall clock.
    ///
    /// Without a limit, such a record is processed, but moves no time until the wall clock has passed it. A
    /// record that is further ahead than the broker accepts is dropped in either case.
    pub fn max_ahead(self, limit: Duration) -> Self {
        Self { max_ahead: MaxAhead::Limit(limit), ..self }
    }

    /// Whether the source has a [`max_ahead`](Self::max_ahead).
    #[doc(hidden)]
    pub fn has_max_ahead(&self) -> bool {
        matches!(self.max_ahead, MaxAhead::Limit(_))
    }

    /// The topic, if the source names exactly one.
    #[doc(hidden)]
    pub fn only_topic(&self) -> Option<&str> {
        let Wanted::Topics(topics) = &self.wanted else { return None };
        topics.first().filter(|_| topics.len() == 1).map(String::as_str)
    }
}

impl<K, V> From<&str> for Source<K, V> {
    fn from(topic: &str) -> Self {
        Self::topic(topic)
    }
}

impl<K, V> From<String> for Source<K, V> {
    fn from(topic: String) -> Self {
        Self::topic(topic)
    }
}

impl SourcePlan {
    pub(crate) fn new<K: Send + 'static, V: Send + 'static>(
        subscription: Subscription,
        offset_reset: Option<OffsetReset>,
        codec: Codec<K, V>,
        timestamps: TimestampExtractor<K, V>,
        max_ahead: MaxAhead,
    ) -> Self {
        let internal = matches!(subscription, Subscription::Repartition { .. });
        let timestamps = Arc::new(timestamps);
        let unhashed_tail = crate::plan::unhashed_tail(|key| codec.key.partition_key(key));
        let new_reader = move || -> Box<dyn Reader> {
            Box::new(TypedReader {
                codec: codec.clone(),
                timestamps: timestamps.clone(),
                max_ahead,
                internal,
                head: None,
            })
        };
        let new_reader = Arc::new(new_reader);
        Self {
            subscription,
            offset_reset,
            is_placed_by_key: false,
            unhashed_tail,
            node: 0,
            new_reader,
        }
    }
}

/// Decodes the records of one input partition, one at a time, and gives them their timestamps.
struct TypedReader<K, V> {
    codec: Codec<K, V>,
    timestamps: Arc<TimestampExtractor<K, V>>,
    max_ahead: MaxAhead,
    /// Whether the topic is a repartition topic.
    internal: bool,
    /// The record that `load` decoded last, until a child takes it.
    head: Holder<Record<K, V>>,
}

impl<K: Send + 'static, V: Send + 'static> Reader for TypedReader<K, V> {
    fn load(
        &mut self,
        flow: &mut Flow<'_>,
        mut raw: RawRecord<'_>,
        partition_time: Option<Timestamp>,
    ) -> Result<Option<Timestamp>, Halted> {
        if self.internal {
            raw.unescape_timestamp();
        }
        let topic = flow.env.origin.map_or("", |(input, _)| &flow.env.partitions[input].topic);
        let (codec, head) = (&self.codec, &mut self.head);
        let decode = move || Ok(head.insert(Cell::new(codec.decode(topic, raw)?)).get_mut());
        let record = match catch_panic(decode) {
            Ok(record) => record,
            Err(cause) if Pending::is_behind(&cause) => {
                flow.env.serde_retry = Some(flow.env.now + Pending::RETRY_PAUSE);
                return Ok(None);
            }
            Err(cause) => {
                return flow
                    .settle(Err(cause), ErrorKind::Decode, "a record does not decode")
                    .map(|()| None);
            }
        };
        match catch_panic(|| self.timestamps.extract(record, partition_time, flow.env)) {
            Ok(Some(timestamp)) => {
                if timestamp > flow.env.now && !self.max_ahead.admits(flow, timestamp)? {
                    return Ok(None);
                }
                record.timestamp = timestamp;
                Ok(Some(timestamp))
            }
            Ok(None) => {
                flow.skip(
                    flow.locate(millbeck_core::Error::new(ErrorKind::Timestamp, NO_TIMESTAMP)),
                );
                Ok(None)
            }
            Err(cause) => {
                flow.settle(Err(cause), ErrorKind::Timestamp, NO_TIMESTAMP).map(|()| None)
            }
        }
    }

    fn emit(&mut self, flow: &mut Flow<'_>) -> Result<(), Halted> {
        #[cfg(feature = "opentelemetry")]
        let _span = (self.head.as_mut())
            .and_then(|record| crate::flow::trace::span_for(flow.env, &record.get_mut().headers))
            .map(|span| flow.env.provenance.span.insert(span).clone().entered());
        // Children catch their own panics. This catches a panic in the record's `Clone`.
        let outcome = catch_panic(|| {
            let _ = flow.forward_from(MAIN_PORT, &mut self.head);
            self.head = None;
            Ok(())
        });
        flow.settle(outcome, ErrorKind::Processing, "cannot copy a record")
    }
}

impl MaxAhead {
    /// Whether a record whose timestamp is ahead of the wall clock may be processed. If it may not, this
    /// has counted the drop, and sent any dead letter.
    #[cold]
    fn admits(self, flow: &mut Flow<'_>, timestamp: Timestamp) -> Result<bool, Halted> {
        let lead = timestamp.since(flow.env.now);
        match (self, flow.env.settings.max_timestamp_lead) {
            (Self::Unlimited, _) => Ok(true),
            (Self::Limit(limit), _) if lead > limit => {
                flow.count_drop(DropReason::TooFarAhead);
                Ok(false)
            }
            (_, Some(limit)) if lead > limit => {
                let cause = anyhow!(
                    "its timestamp, {timestamp}, is {lead:?} ahead of the clock, and the application's \
                     topics take {limit:?} (message.timestamp.after.max.ms)"
                );
                flow.refuse_future_record(cause).map(|()| false)
            }
            _ => Ok(true),
        }
    }
}

const NO_TIMESTAMP: &str = "a record has no valid timestamp";
