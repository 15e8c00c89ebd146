//! The timestamp of a record, and its arithmetic with durations.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Milliseconds since the Unix epoch, as on a Kafka record.
///
/// Arithmetic saturates, so a record dated at the end of time overflows nothing.
///
/// ```
/// use std::time::Duration;
/// use millbeck::Timestamp;
///
/// let start = Timestamp::from_millis(1_000);
/// let end = start + Duration::from_secs(2);
/// assert_eq!(end.as_millis(), 3_000);
/// assert_eq!(end.since(start), Duration::from_secs(2));
/// assert_eq!(Timestamp::MAX + Duration::from_secs(2), Timestamp::MAX);
/// ```
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
// By this name the Avro serde knows that the number is milliseconds.
#[serde(rename = "millbeck.Timestamp")]
pub struct Timestamp(i64);

impl Timestamp {
    /// The start of 1970.
    pub const EPOCH: Self = Self(0);
    /// Before every other timestamp. It stands for a time that is not known yet.
    #[doc(hidden)]
    pub const MIN: Self = Self(i64::MIN);
    /// The latest timestamp there is.
    pub const MAX: Self = Self(i64::MAX);

    /// The instant `millis` after the epoch. Kafka takes a negative value to mean "no timestamp".
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    /// Milliseconds since the epoch.
    pub const fn as_millis(self) -> i64 {
        self.0
    }

    /// The system's time. A processor should ask its context instead, which tests can control.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// The time from `earlier` to `self`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

/// How far two machines' clocks may differ. A saved time that is further ahead of the wall clock than this
/// is assumed to come from a record with a wrong timestamp.
#[doc(hidden)]
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

#[inline]
fn whole_millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(UNIX_EPOCH) {
            Ok(after) => Self::EPOCH + after,
            Err(before) => Self::EPOCH - before.duration(),
        }
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(whole_millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(whole_millis(duration)))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
