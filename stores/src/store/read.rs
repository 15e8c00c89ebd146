//! How a read finds its rows: in the *layers* of writes in memory, from the newest on, then in the read
//! cache, and then in the *base*, which holds the saved rows.
//!
//! A *slot* is the row of a window, a session or a version. Slots are grouped by time into *segments*, and a
//! *local key* is a row's key with its segment's number in front, if the store has segments.
//!
//! A `View` says whether a read sees uncommitted writes. A `Selection` is the range of keys and times that a
//! scan covers.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;

use millbeck_core::{Error, ErrorKind, Timestamp};
use smallvec::SmallVec;

use super::scan::Scan;
use super::{ByteStore, Segments, View};
use crate::base::{Base, Stretch};
use crate::layer::{Hashed, Layer, Write};
use crate::layout::{Now, Progress, Shape};
use crate::range::Blob;
use crate::row::{Rows, directed, split_segment};
use crate::selection::Selection;

/// With more rows of one key in a layer than this, a binary search beats walking through them all.
const LONGEST_CHAIN: usize = 24;

/// Copies a layer's rows for a scan, without their segment's number.
fn copied<'a>(
    rows: impl DoubleEndedIterator<Item = Write<'a>> + 'a,
    prefix_length: usize,
    descending: bool,
) -> Rows<'a> {
    let copy = move |(key, value): Write<'a>| {
        Ok((Blob::from_slice(&key[prefix_length..]), value.map(Blob::from_slice)))
    };
    directed(rows.map(copy), descending)
}

impl ByteStore {
    /// The layers that `view` sees and that are not empty, the newest first.
    #[inline]
    pub(super) fn layers(&self, view: View) -> impl Iterator<Item = &Layer> {
        let uncommitted = if view == View::Latest { 0 } else { 2 };
        let layers = [&self.open.layer, &self.sealed.layer, &self.committed];
        let layers = layers.into_iter().skip(uncommitted).chain(self.saving.as_deref());
        layers.filter(|layer| !layer.is_empty())
    }

    /// The store's clock and counters, with the writes that `view` sees.
    #[inline]
    pub(super) fn progress_in(&self, view: View) -> Progress {
        if view == View::Latest { self.progress } else { self.committed_progress }
    }

    /// The times that a retained slot can have: from the retention's start to the latest slot.
    #[inline]
    pub(super) fn retained(&self, view: View) -> RangeInclusive<Timestamp> {
        let progress = self.progress_in(view);
        self.spec.layout.horizon(progress)..=progress.latest
    }

    /// Passes what is stored under a local key, expired or not, to `read`.
    #[inline]
    pub(super) fn read<T>(
        &self,
        view: View,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Error> {
        let hashed = Hashed::new(key);
        if view == View::Latest
            && let Some(row) = self.open.layer.find(hashed)
        {
            self.last_read_row.store(row, Ordering::Relaxed);
            return Ok(self.open.layer.value(row).map(read));
        }
        self.read_below_open(view, hashed, read)
    }

    fn read_below_open<T>(
        &self,
        view: View,
        hashed: Hashed<'_>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Error> {
        let mut layers = self.layers(view).filter(|layer| !std::ptr::eq(*layer, &self.open.layer));
        if let Some(value) = layers.find_map(|layer| layer.get(hashed)) {
            return Ok(value.map(read));
        }
        let prefix_length = self.spec.layout.prefix_length();
        let found = if self.spec.is_persistent() {
            self.cache.read_through(&self.base, hashed, prefix_length, read)
        } else {
            self.base.get(hashed.key(), prefix_length, read)
        };
        found.map_err(|cause| self.unreadable(cause))
    }

    /// The selected rows that have not expired.
    pub fn scan(&self, view: View, mut selection: Selection, now: Now) -> Scan<'_> {
        if self.spec.layout.retention().is_some() {
            let (wanted, retained) = (&selection.times, self.retained(view));
            // `highest_tie` is the latest session start that is wanted. Such a session cannot end much later,
            // however far ahead others are.
            let Progress { time, longest_session, .. } = self.progress_in(view);
            let longest = selection.highest_tie.saturating_add(longest_session);
            let end = Timestamp::from_millis(longest).max(time).min(*retained.end());
            selection.times = *wanted.start().max(retained.start())..=end.min(*wanted.end());
        }
        Scan::new(self, view, selection, Some(now))
    }

    /// The segments that a scan looks into. The selection's times must be retained.
    pub(crate) fn segments_of(
        &self,
        view: View,
        selection: &Selection,
    ) -> anyhow::Result<Segments> {
        let (layout, Selection { times, by_time, .. }) = (&self.spec.layout, selection);
        let segments = layout.segment(*times.start())..=layout.segment(*times.end());
        Ok(self.segments(view, segments)?.iter().map(|it| it + u64::from(*by_time)).collect())
    }

    /// The sorted sequences of rows that a scan merges. Of two that have the same key, the newer comes first.
    pub(crate) fn sources(
        &self,
        view: View,
        selection: &Selection,
        segments: &Segments,
        descending: bool,
    ) -> anyhow::Result<Vec<Rows<'_>>> {
        let (layout, Selection { rows, times, .. }) = (&self.spec.layout, selection);
        let (prefix_length, segments) = (layout.prefix_length(), segments.iter().copied());
        let local =
            |segment| if prefix_length > 0 { rows.in_segment(segment) } else { rows.clone() };
        // Only a window's or a session's time is sure to be no later than the store's latest.
        let timed = matches!(layout.shape, Shape::Window { .. } | Shape::Session { .. });
        let saved = selection
            .key()
            .filter(|_| timed && self.spec.is_persistent())
            .and_then(|_| self.cache.saved_since(*times.start()));
        let (reads_base, key) = (saved.is_none(), selection.key().map(Hashed::new));
        let mut sources = Vec::new();
        for layer in self.layers(view).chain(saved.into_iter().flatten()) {
            if let Some(few) = key.and_then(|key| self.few_slots(layer, key, selection)) {
                sources.extend(
                    (!few.is_empty()).then(|| copied(few.into_iter(), prefix_length, descending)),
                );
                continue;
            }
            let runs = segments.clone().flat_map(|segment| layer.runs(&local(segment)));
            let runs =
                runs.filter(|run| !run.is_empty()).map(|run| run.iter().map(|&id| layer.row(id)));
            sources.extend(runs.map(|run| copied(run, prefix_length, descending)));
        }
        for segment in segments.filter(|_| reads_base) {
            let stretch = Stretch { segment, prefix_length, rows, local: local(segment) };
            sources.extend(self.base.rows(stretch, descending)?);
        }
        Ok(sources)
    }

    /// A layer's selected rows of one key, in order, unless that key has so many that a search is quicker.
    #[inline]
    fn few_slots<'a>(
        &self,
        layer: &'a Layer,
        key: Hashed<'_>,
        selection: &Selection,
    ) -> Option<SmallVec<[Write<'a>; 2]>> {
        let (layout, mut few) = (&self.spec.layout, SmallVec::<[Write<'a>; 2]>::new());
        let margins = (layout.prefix_length(), layout.times_length());
        for (count, row) in layer.group(key, margins).enumerate() {
            if count == LONGEST_CHAIN {
                return None;
            }
            // Other kinds of row lie in other segments, and can look like a slot.
            let (segment, rest) = split_segment(row.0, margins.0);
            if selection.rows.contains(rest) && segment == layout.segment(layout.times(rest).0) {
                few.push(row);
            }
        }
        few.sort_unstable();
        Some(few)
    }

    /// The error for a failed read. Also marks the file as damaged, if `cause` shows that it is.
    #[cold]
    pub(crate) fn unreadable(&self, cause: anyhow::Error) -> Error {
        if let Base::File(snapshot) = &self.base {
            snapshot.damage.note(&cause);
        }
        Error::new(ErrorKind::Storage, format!("cannot read the store {:?}", self.spec.name))
            .caused_by(cause)
            .advise("Check the disk and restart: a damaged file is rebuilt from the changelog")
    }
}
