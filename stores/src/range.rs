//! Ranges of encoded keys, which scans ask for, and the byte string that holds a key or a value.

use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};

use smallvec::SmallVec;

/// A key or a value. Short ones need no allocation, such as a key of 16 bytes with a session's two times.
pub type Blob = SmallVec<[u8; 40]>;

/// The keys from [`start`](Self::start) up to, and not including, [`end`](Self::end), in byte order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyRange {
    pub(crate) start: Blob,
    pub(crate) end: Option<Blob>,
}

/// Compares two keys. They tend to differ within a few words, and calling `memcmp` costs more than comparing those.
#[inline]
pub(crate) fn compare(mut a: &[u8], mut b: &[u8]) -> Ordering {
    while let Some(((word, a_rest), (other, b_rest))) =
        a.split_first_chunk().zip(b.split_first_chunk())
    {
        if word != other {
            return u64::from_be_bytes(*word).cmp(&u64::from_be_bytes(*other));
        }
        (a, b) = (a_rest, b_rest);
    }
    a.iter().cmp(b)
}

/// The key that comes straight after `key`.
#[inline]
pub(crate) fn successor(key: &[u8]) -> Blob {
    let mut next = Blob::from_slice(key);
    next.push(0);
    next
}

impl KeyRange {
    /// The lowest key in the range. It may be empty.
    pub fn start(&self) -> &[u8] {
        &self.start
    }

    /// The lowest key above the range, unless the range has no end.
    pub fn end(&self) -> Option<&[u8]> {
        self.end.as_deref()
    }

    /// The range as `BTreeMap::range` takes it.
    pub fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (Bound::Included(self.start()), self.end().map_or(Bound::Unbounded, Bound::Excluded))
    }
}

/// For Millbeck's own crates; not part of the stable API.
#[doc(hidden)]
impl KeyRange {
    pub fn between(start: Bound<&[u8]>, end: Bound<&[u8]>) -> Self {
        let start = match start {
            Bound::Included(key) => Blob::from_slice(key),
            Bound::Excluded(key) => successor(key),
            Bound::Unbounded => Blob::new(),
        };
        let end = match end {
            Bound::Included(key) => Some(successor(key)),
            Bound::Excluded(key) => Some(Blob::from_slice(key)),
            Bound::Unbounded => None,
        };
        Self { start, end }
    }

    pub fn encoded<K, E>(
        range: impl RangeBounds<K>,
        encode: impl Fn(&K) -> Result<Vec<u8>, E>,
    ) -> Result<Self, E> {
        let bound = |bound| {
            Ok(match bound {
                Bound::Included(key) => Bound::Included(encode(key)?),
                Bound::Excluded(key) => Bound::Excluded(encode(key)?),
                Bound::Unbounded => Bound::Unbounded,
            })
        };
        let (start, end) = (bound(range.start_bound())?, bound(range.end_bound())?);
        Ok(Self::between(start.as_ref().map(Vec::as_slice), end.as_ref().map(Vec::as_slice)))
    }

    pub fn prefix(prefix: &[u8]) -> Self {
        let end = prefix.iter().rposition(|&byte| byte != u8::MAX).map(|last| {
            let mut above = Blob::from_slice(&prefix[..=last]);
            above[last] += 1;
            above
        });
        Self { start: Blob::from_slice(prefix), end }
    }
}

impl KeyRange {
    /// Whether the range has no keys. Check this first: `BTreeMap` panics on a range whose ends have crossed.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.end.as_ref().is_some_and(|end| compare(&self.start, end).is_ge())
    }

    #[inline]
    pub(crate) fn contains(&self, key: &[u8]) -> bool {
        compare(&self.start, key).is_le()
            && self.end.as_ref().is_none_or(|end| compare(key, end).is_lt())
    }

    /// Takes on each of these bounds that is tighter than its own.
    #[inline]
    pub(crate) fn narrow(&mut self, start: Option<Blob>, end: Option<Blob>) {
        if let Some(start) = start.filter(|it| compare(it, &self.start).is_gt()) {
            self.start = start;
        }
        if let Some(end) = end.filter(|it| self.end().is_none_or(|own| compare(it, own).is_lt())) {
            self.end = Some(end);
        }
    }

    /// Narrows the range to what comes after `key` in a scan in this direction.
    pub(crate) fn pass(&mut self, key: &[u8], descending: bool) {
        if descending {
            self.end = Some(Blob::from_slice(key));
        } else {
            self.start = successor(key);
        }
    }

    /// The same range with the number of `segment` in front of each key, as a store that is cut into segments
    /// by time holds its keys.
    pub(crate) fn in_segment(&self, segment: u64) -> Self {
        let behind = |key: &[u8]| {
            let mut whole = Blob::from_slice(&segment.to_be_bytes());
            whole.extend_from_slice(key);
            whole
        };
        let end = self.end().map(behind).or_else(|| Self::prefix(&segment.to_be_bytes()).end);
        Self { start: behind(&self.start), end }
    }
}

#[test]
fn keys_compare_as_slices_do() {
    let key = |length, place, byte| {
        Vec::from_iter((0..length).map(|at| if at == place { byte } else { 1 }))
    };
    let keys = (0..20)
        .flat_map(|length| (0..=length).flat_map(move |at| [0, 255].map(|it| key(length, at, it))));
    for a in keys.clone() {
        assert!(keys.clone().all(|b| compare(&a, &b) == a.cmp(&b)), "{a:?}");
    }
}
