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

use super::scan::Scan;
use super::sources::Sources;
use super::{ByteStore, Segments, View};
use crate::base::{Base, Stretch};
use crate::layer::{Hashed, Layer, Slots};
use crate::layout::{Now, Progress};
use crate::selection::Selection;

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

    /// As `read`, but past the writes since the last commit began.
    pub(super) fn read_below_open<T>(
        &self,
        view: View,
        hashed: Hashed<'_>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Error> {
        let mut layers = self.layers(view).filter(|layer| !std::ptr::eq(*layer, &self.open.layer));
        if let Some(value) = layers.find_map(|layer| layer.get(hashed)) {
            return Ok(value.map(read));
        }
        if let Some(mut saved) = self.saved_since(|| self.spec.layout.times(hashed.key()).0) {
            return Ok(saved.find_map(|layer| layer.get(hashed)).flatten().map(read));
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
            selection.narrow_to(*wanted.start().max(retained.start())..=end.min(*wanted.end()));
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

    /// Adds the sorted sequences of rows that a scan merges. Of two that have the same key, the newer comes first.
    pub(super) fn add_sources<'a>(
        &'a self,
        view: View,
        selection: &Selection,
        segments: &Segments,
        sources: &mut Sources<'a>,
    ) -> anyhow::Result<()> {
        let (layout, rows) = (&self.spec.layout, &selection.rows);
        let prefix_length = layout.prefix_length();
        let stretches = segments.iter().map(|&segment| Stretch { segment, prefix_length, rows });
        let key = selection.key().map(Hashed::new);
        let saved = key.and_then(|_| self.saved_since(|| *selection.times.start()));
        let reads_base = saved.is_none();
        for layer in self.layers(view).chain(saved.into_iter().flatten()) {
            let mut add_run =
                |ids: &'a [u32]| sources.add_layer(layer, prefix_length, ids.iter().copied());
            match key.map(|key| layer.slots(key, rows, layout)) {
                None => stretches.clone().flat_map(|it| layer.runs(&it.local())).for_each(add_run),
                Some(Some(Slots::Many([settled, recent]))) => {
                    add_run(settled);
                    add_run(recent);
                }
                Some(Some(Slots::Few(ids))) => {
                    sources.add_layer(layer, prefix_length, ids.into_iter())
                }
                Some(None) => {}
            }
        }
        for stretch in stretches.filter(|_| reads_base) {
            let rows = self.base.rows(stretch, sources.is_descending())?;
            rows.map_or(Ok(()), |rows| sources.add(rows))?;
        }
        Ok(())
    }

    /// The cached layers that have every saved window or session from `time` on, if the base need not be read.
    /// No other row's time is sure to be at most the store's latest.
    #[inline]
    fn saved_since(
        &self,
        time: impl FnOnce() -> Timestamp,
    ) -> Option<impl Iterator<Item = &Layer>> {
        (self.spec.layout.has_windows() && self.spec.is_persistent())
            .then(|| self.cache.saved_since(time()))?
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
