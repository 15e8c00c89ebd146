//! How each kind of store lays out its keys and values in one ordered map of bytes.
//!
//! - A *slot* is the place of a window, a session or a version: the user's key, a time and a *tie*, which
//!   orders the rows of one key and time.
//! - A *segment* holds the slots of one span of time, and is dropped whole once they have all expired.
//! - A *row key* is a key as a scan gives it. For a slot, that is the escaped user's key, the time and any
//!   tie. A *local key* is a row key with the segment's number in front, if the store has segments.
//!
//! `docs/formats.md` has the bytes.

use std::fmt;
use std::time::Duration;

use millbeck_core::Timestamp;
use smallvec::SmallVec;

use crate::range::{Blob, KeyRange};
use crate::row::split_segment;

/// A segment is half the retention, so that a read spans about three, and no less than this. Java's
/// minute would have each checkpoint of a busy join rewrite rows that have long expired.
const SHORTEST_SEGMENT: Duration = Duration::from_secs(1);
/// The segment that never expires, for a versioned store's latest values.
pub(crate) const LASTING_SEGMENT: u64 = u64::MAX;

/// A key as a store holds it in memory: the segment's number, if there are segments, then the row key.
pub(crate) type LocalKey = SmallVec<[u8; INLINE_KEY_BYTES]>;
const INLINE_KEY_BYTES: usize = 96;
/// A user's key of up to this length fits there, however it is escaped.
const SHORT_KEY_BYTES: usize = 32;
/// What follows an escaped key.
const KEY_END: [u8; 2] = [0, 0];

/// A task's clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// `None` until the task has a stream time.
    pub stream: Option<Timestamp>,
    /// The highest timestamp that the task has seen, which its stream time may have yet to reach.
    pub seen: Option<Timestamp>,
    /// The wall clock.
    pub wall: Timestamp,
}

/// How long a key lives after its last write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ttl {
    pub(crate) span: Duration,
    pub(crate) by_wall_clock: bool,
}

impl Ttl {
    /// Until the task's stream time is `span` past what it was at the write. Nothing expires while
    /// no records come, unless `stream.time.idle.ms` is set.
    pub fn stream_time(span: Duration) -> Self {
        Self::new(span, false)
    }

    /// Until `span` has passed on the wall clock, whether the application runs or not.
    pub fn wall_clock(span: Duration) -> Self {
        Self::new(span, true)
    }

    /// How long a key lives after its last write.
    pub fn span(self) -> Duration {
        self.span
    }

    /// Timestamps have whole milliseconds, and so must the span, to mean the same in a sum as in a
    /// comparison.
    fn new(span: Duration, by_wall_clock: bool) -> Self {
        Self { span: (Timestamp::EPOCH + span).since(Timestamp::EPOCH), by_wall_clock }
    }

    #[inline]
    pub(crate) fn clock(self, now: Now) -> Option<Timestamp> {
        if self.by_wall_clock { Some(now.wall) } else { now.stream }
    }

    /// The time from which a write's TTL counts. By stream time, a record that is ahead of stream time counts
    /// from its own `timestamp`, and one that is dated after `present` counts from `present`.
    #[inline]
    pub(crate) fn start(
        self,
        now: Now,
        timestamp: Timestamp,
        present: Timestamp,
    ) -> Option<Timestamp> {
        let own = if timestamp > present { Some(present) } else { now.seen.min(Some(timestamp)) };
        self.clock(Now { stream: now.stream.max(own), ..now })
    }

    #[inline]
    pub(crate) fn has_expired(self, written: Timestamp, now: Now) -> bool {
        self.clock(now).is_some_and(|now| now.since(written) >= self.span)
    }
}

/// What a store's keys are made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A key.
    KeyValue,
    /// A key and a window's start.
    Window {
        /// The windows' length.
        size: Duration,
        /// How far behind the latest start a window is kept.
        retention: Duration,
        /// Whether each put adds a value, rather than replace one.
        duplicates: bool,
    },
    /// A key and a session's end and start.
    Session {
        /// How far behind the latest end a session is kept.
        retention: Duration,
    },
    /// A key and a version's time.
    Versioned {
        /// How far behind the latest time history can be read and written.
        retention: Duration,
    },
}

/// A kind of store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// What the store's keys are made of.
    pub shape: Shape,
    /// Whether each value starts with a timestamp, which the changelog has as the record's.
    pub timestamped: bool,
    /// With a TTL, each stored value ends with the time of its write. Only for [`Shape::KeyValue`].
    pub ttl: Option<Ttl>,
    /// Whether the store has an index, to read its rows in the order of their times. A slot is indexed by its
    /// own time. An indexed key-value store holds timers, whose values end with their due time. Not for
    /// [`Shape::Versioned`].
    pub indexed: bool,
    /// Whether a window or a session that is exactly as old as the retention is still retained. It
    /// changes nothing that is stored, and so is no part of how the layout prints.
    pub keeps_boundary: bool,
}

/// A row's place in a store that is not [`Shape::KeyValue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot<'a> {
    /// The user's key, encoded.
    pub key: &'a [u8],
    /// The time by which it expires: a window's start, or a session's or a version's end.
    pub time: Timestamp,
    /// What orders rows of one time: a duplicate's sequence number, or a session's start.
    pub tie: i64,
}

/// A store's own clock and counters, which roll back and are saved with its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    /// The latest time of any slot that was written.
    pub latest: Timestamp,
    /// The time from which retention counts back. It is `latest`, unless the store's
    /// [`TimeBounds`](crate::TimeBounds) have held it back.
    pub time: Timestamp,
    /// No session that ends after `time` is longer than this many milliseconds.
    pub longest_session: i64,
    /// The latest duplicate's sequence number.
    pub sequence: Option<u32>,
    /// The number of the oldest copy of a versioned store's history that its changelog has not deleted.
    pub first_copy: i64,
    /// The number that the next such copy will get.
    pub next_copy: i64,
}

impl Default for Progress {
    fn default() -> Self {
        let (latest, time) = (Timestamp::MIN, Timestamp::MIN);
        Self { latest, time, longest_session: 0, sequence: None, first_copy: 0, next_copy: 0 }
    }
}

impl Layout {
    /// The kind of store, in words.
    pub fn kind(&self) -> &'static str {
        match self.shape {
            Shape::KeyValue => "key-value",
            Shape::Window { duplicates: false, .. } => "window",
            Shape::Window { duplicates: true, .. } => "window duplicates",
            Shape::Session { .. } => "session",
            Shape::Versioned { .. } => "versioned",
        }
    }

    /// The kind of store, as far as that shapes its changelog's records.
    pub fn logged_kind(&self) -> &'static str {
        if self.has_timers() { "timers" } else { self.kind() }
    }

    pub(crate) fn has_timers(&self) -> bool {
        self.shape == Shape::KeyValue && self.indexed
    }

    /// A layout with no timestamps in its values, no TTL and no index.
    pub fn plain(shape: Shape) -> Self {
        Self { shape, timestamped: false, ttl: None, indexed: false, keeps_boundary: false }
    }

    /// How long slots are kept. `None` for a key-value store.
    #[inline]
    pub fn retention(&self) -> Option<Duration> {
        match self.shape {
            Shape::KeyValue => None,
            Shape::Window { retention, .. }
            | Shape::Session { retention }
            | Shape::Versioned { retention } => Some(retention),
        }
    }

    /// What makes this layout unusable, if anything does.
    pub fn mistake(&self) -> Option<&'static str> {
        let too_short = |span: Duration| span.as_millis() == 0;
        match self.shape {
            Shape::Window { size, retention, .. } if retention < size => {
                Some("has a retention that is shorter than its windows")
            }
            Shape::Window { retention, .. } | Shape::Session { retention }
                if too_short(retention) =>
            {
                Some("needs a retention of at least 1 ms")
            }
            _ if self.ttl.is_some_and(|ttl| too_short(ttl.span)) => {
                Some("needs a TTL of at least 1 ms")
            }
            _ if self.ttl.is_some() && self.indexed => Some("holds timers, and so takes no TTL"),
            _ => None,
        }
    }

    /// The length of the segment's number in front of a local key.
    #[inline]
    pub(crate) fn prefix_length(&self) -> usize {
        if self.shape == Shape::KeyValue && !self.indexed { 0 } else { size_of::<u64>() }
    }

    fn segment_millis(&self) -> u64 {
        let length = (self.retention().unwrap_or_default().as_millis() / 2)
            .max(SHORTEST_SEGMENT.as_millis());
        length.try_into().unwrap_or(u64::MAX)
    }

    /// The segment of a slot with this time. In an indexed store, rows have the even segments, and the index
    /// of each has the next odd one.
    #[inline]
    pub(crate) fn segment(&self, time: Timestamp) -> u64 {
        if self.shape == Shape::KeyValue {
            return 0;
        }
        (time.as_millis().max(0).unsigned_abs() / self.segment_millis()) << u8::from(self.indexed)
    }

    /// The latest time of a slot in this segment, or in the one that it indexes.
    pub(crate) fn segment_end(&self, segment: u64) -> Timestamp {
        let next = ((segment >> u8::from(self.indexed)) + 1).saturating_mul(self.segment_millis());
        Timestamp::from_millis(i64::try_from(next - 1).unwrap_or(i64::MAX))
    }

    /// The earliest time of a slot that is still retained.
    #[inline]
    pub(crate) fn horizon(&self, progress: Progress) -> Timestamp {
        match self.shape {
            Shape::KeyValue => Timestamp::MIN,
            Shape::Versioned { retention } => progress.time - retention,
            Shape::Window { retention, .. } | Shape::Session { retention } => {
                let boundary = Duration::from_millis((!self.keeps_boundary).into());
                progress.time - retention.saturating_sub(boundary)
            }
        }
    }

    /// Every segment below this one has expired.
    pub(crate) fn first_segment(&self, progress: Progress) -> u64 {
        self.segment(self.horizon(progress))
    }

    #[inline]
    fn has_tie(&self) -> bool {
        matches!(self.shape, Shape::Session { .. } | Shape::Window { duplicates: true, .. })
    }

    /// The length of the time and any tie, which follow the user's key in a row key.
    #[inline]
    pub(crate) fn times_length(&self) -> usize {
        size_of::<i64>() * (1 + usize::from(self.has_tie()))
    }

    /// The user's key, as it stands in a slot's local key. `None` for a row that is no slot: one of an index, or a
    /// versioned store's latest value.
    #[inline]
    pub(crate) fn escaped_user_key<'a>(&self, local_key: &'a [u8]) -> Option<&'a [u8]> {
        let (segment, row_key) = split_segment(local_key, self.prefix_length());
        let is_slot = segment != LASTING_SEGMENT && !self.is_index_row(local_key);
        row_key.get(..row_key.len().checked_sub(self.times_length())?).filter(|_| is_slot)
    }

    #[inline]
    pub(crate) fn is_index_row(&self, local_key: &[u8]) -> bool {
        self.indexed && split_segment(local_key, self.prefix_length()).0 % 2 == 1
    }

    /// Whether its rows are windows or sessions.
    #[inline]
    pub(crate) fn has_windows(&self) -> bool {
        matches!(self.shape, Shape::Window { .. } | Shape::Session { .. })
    }

    fn long_local_key(&self, slot: Slot<'_>) -> LocalKey {
        let mut local = LocalKey::from_slice(&self.segment(slot.time).to_be_bytes());
        escape(slot.key, &mut local);
        local.extend_from_slice(&ordered(slot.time.as_millis()));
        if self.has_tie() {
            local.extend_from_slice(&ordered(slot.tie));
        }
        local
    }

    #[inline(always)]
    pub(crate) fn local_key(&self, slot: Slot<'_>) -> LocalKey {
        if slot.key.len() > SHORT_KEY_BYTES {
            return self.long_local_key(slot);
        }
        // Most keys are short, and are quicker put together in place.
        let mut local = LocalKey::from_buf([0; INLINE_KEY_BYTES]);
        let bytes = &mut local[..];
        bytes[..8].copy_from_slice(&self.segment(slot.time).to_be_bytes());
        let times_at = 8 + escape_short(slot.key, &mut bytes[8..]) + KEY_END.len();
        bytes[times_at..][..8].copy_from_slice(&ordered(slot.time.as_millis()));
        bytes[times_at + 8..][..8].copy_from_slice(&ordered(slot.tie));
        local.truncate(times_at + self.times_length());
        local
    }

    /// The time and the tie of a key that a scan or a change gave.
    #[inline]
    pub fn times(&self, row_key: &[u8]) -> (Timestamp, i64) {
        let tail = |skipped: usize| {
            let rest = &row_key[..row_key.len().saturating_sub(skipped)];
            rest.last_chunk().map_or(0, |&bytes| from_ordered(bytes))
        };
        let (time, tie) = if self.has_tie() { (tail(8), tail(0)) } else { (tail(0), 0) };
        (Timestamp::from_millis(time), tie)
    }

    /// The user's key in a slot's row key, unescaped.
    pub fn user_key(row_key: &[u8]) -> Blob {
        let (mut key, mut rest) = (Blob::new(), row_key);
        loop {
            let zero = rest.iter().position(|&byte| byte == 0).unwrap_or(rest.len());
            key.extend_from_slice(&rest[..zero]);
            let [0, 1..=u8::MAX, tail @ ..] = &rest[zero..] else { return key };
            key.push(0);
            rest = tail;
        }
    }

    /// A stored value's own bytes, and with a TTL the time of its write.
    #[inline]
    pub(crate) fn split_value<'a>(&self, stored: &'a [u8]) -> (&'a [u8], Option<Timestamp>) {
        match stored.split_last_chunk().filter(|_| self.ttl.is_some()) {
            Some((value, &time)) => (value, Some(Timestamp::from_millis(i64::from_be_bytes(time)))),
            None => (stored, None),
        }
    }

    /// A stored value's own bytes, unless it has outlived its TTL.
    #[inline]
    pub(crate) fn live_value<'a>(&self, stored: &'a [u8], now: Now) -> Option<&'a [u8]> {
        let (value, written) = self.split_value(stored);
        let expired = self.ttl.zip(written).is_some_and(|(ttl, at)| ttl.has_expired(at, now));
        (!expired).then_some(value)
    }
}

/// Two layouts that print alike can read each other's data.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind())?;
        if self.timestamped {
            f.write_str(" timestamped")?;
        }
        if let Some(ttl) = self.ttl {
            f.write_str(if ttl.by_wall_clock { " ttl=wall-clock" } else { " ttl=stream-time" })?;
        }
        if self.indexed {
            f.write_str(" indexed")?;
        }
        self.retention().map_or(Ok(()), |span| write!(f, " retention={}", span.as_millis()))
    }
}

/// Encodes a number so that its bytes sort as the number does.
#[inline]
pub(crate) fn ordered(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

#[inline]
pub(crate) fn from_ordered(bytes: [u8; 8]) -> i64 {
    i64::from_be_bytes(bytes) ^ i64::MIN
}

/// Appends `key` in a form that sorts as it does whatever follows, even where one key starts another.
#[inline]
pub(crate) fn escape<const N: usize>(key: &[u8], out: &mut SmallVec<[u8; N]>) {
    for part in key.chunks(SHORT_KEY_BYTES) {
        let mut escaped = [0; 2 * SHORT_KEY_BYTES];
        let length = escape_short(part, &mut escaped);
        out.extend_from_slice(&escaped[..length]);
    }
    out.extend_from_slice(&KEY_END);
}

/// Writes `key` with 255 after each zero, and returns the length of that. `out` must be zeros, twice as many as
/// `key` has bytes. Those after the result stay zero.
#[inline(always)]
fn escape_short(key: &[u8], out: &mut [u8]) -> usize {
    if !has_zero(key) {
        out[..key.len()].copy_from_slice(key);
        return key.len();
    }
    // This has no branch, since the zeros in a number come at places that cannot be predicted.
    key.iter().fold(0, |length, &byte| {
        let is_zero = u8::from(byte == 0);
        out[length..][..2].copy_from_slice(&[byte, is_zero * u8::MAX]);
        length + 1 + usize::from(is_zero)
    })
}

/// Looks at every byte, which for a short key is quicker than a search that can stop early.
#[inline(always)]
fn has_zero(key: &[u8]) -> bool {
    key.iter().fold(false, |found, &byte| found | (byte == 0))
}

/// The lowest row key that the user's `key` can have.
#[inline]
fn first_row(key: &[u8]) -> Blob {
    let mut row = Blob::new();
    escape(key, &mut row);
    row
}

/// The rows of the user's `keys`, at any time.
pub(crate) fn rows_of_keys(keys: &KeyRange) -> KeyRange {
    KeyRange { start: first_row(keys.start()), end: keys.end().map(first_row) }
}

/// The rows of one key from one time to another, inclusive.
#[inline]
pub(crate) fn rows_of_key(key: &[u8], from: Timestamp, to: Timestamp) -> KeyRange {
    let mut start = first_row(key);
    let mut end = Blob::from_slice(&start);
    start.extend_from_slice(&ordered(from.as_millis()));
    match to.as_millis().checked_add(1) {
        Some(after) => end.extend_from_slice(&ordered(after)),
        // No row has this in place of `KEY_END`, and it comes before those of any longer key.
        None => end.last_mut().into_iter().for_each(|last| *last = 1),
    }
    KeyRange { start, end: Some(end) }
}

/// The rows of an index from one time to another, inclusive.
pub(crate) fn rows_of_times(from: Timestamp, to: Timestamp) -> KeyRange {
    let end = KeyRange::prefix(&ordered(to.as_millis())).end;
    KeyRange { start: Blob::from_slice(&ordered(from.as_millis())), end }
}

#[test]
fn a_key_of_any_length_is_escaped_and_read_back() {
    let retention = Duration::from_secs(10);
    let window = Shape::Window { size: retention, retention, duplicates: false };
    for shape in [window, Shape::Session { retention }] {
        let layout =
            Layout { shape, timestamped: false, ttl: None, indexed: false, keeps_boundary: false };
        for (length, byte) in (0..90).flat_map(|length| [0, 1, 128, 255].map(|it| (length, it))) {
            for place in 0..=length {
                let key = Vec::from_iter((0..length).map(|at| if at == place { byte } else { 1 }));
                let slot = Slot { key: &key, time: Timestamp::from_millis(123_456), tie: -7 };
                let escaped =
                    key.iter().flat_map(|&it| if it == 0 { vec![0, 255] } else { vec![it] });
                let times = [ordered(123_456), ordered(-7)].concat();
                let mut expected = Vec::from_iter(24_u64.to_be_bytes().into_iter().chain(escaped));
                expected.extend(KEY_END.iter().chain(&times[..layout.times_length()]));
                assert_eq!(layout.local_key(slot)[..], expected);
                assert_eq!(Layout::user_key(&expected[8..])[..], key);
            }
        }
    }
}
