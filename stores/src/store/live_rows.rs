//! Goes through the rows of a store's sources that are not deleted, in one direction.
//!
//! The sources are the store's *layers* of writes in memory and the saved rows under them, for each *segment*
//! (span of time) that the scan covers. A long run of tombstones is
//! noted as a *gap*, which later scans jump over.

use std::sync::atomic::Ordering;

use anyhow::Result;

use super::sources::Sources;
use super::{ByteStore, Segments, View};
use crate::gaps::SHORTEST_GAP;
use crate::range::{Blob, successor};
use crate::selection::Selection;

pub(crate) struct LiveRows<'a> {
    store: &'a ByteStore,
    view: View,
    segments: Segments,
    sources: Sources<'a>,
}

impl<'a> LiveRows<'a> {
    pub fn new(
        store: &'a ByteStore,
        view: View,
        selection: &Selection,
        descending: bool,
    ) -> Result<Self> {
        let segments = store.segments_of(view, selection)?;
        let mut rows = Self { store, view, segments, sources: Sources::new(descending) };
        rows.seek(selection)?;
        Ok(rows)
    }

    /// Starts every source afresh on what is left of `selection`. A `Selection` is the range of keys and
    /// times that a scan covers.
    fn seek(&mut self, selection: &Selection) -> Result<()> {
        self.sources.clear();
        if !selection.rows.is_empty() {
            self.store.add_sources(self.view, selection, &self.segments, &mut self.sources)?;
        }
        Ok(())
    }

    /// The next row within `selection`, which is narrowed by the gaps that are jumped over.
    #[inline]
    pub fn next(&mut self, selection: &mut Selection) -> Result<Option<(Blob, Blob)>> {
        // The first and the last of the tombstones since the previous row, and their number.
        let (mut run, mut length): (Option<(Blob, Blob)>, _) = (None, 0_usize);
        let found = loop {
            match self.sources.next()?.filter(|(key, _)| selection.rows.contains(key)) {
                None => break None,
                Some((key, Some(value))) => break Some((key, value)),
                Some(_) if self.view != View::Latest => {}
                Some((key, None)) => {
                    length += 1;
                    if length.is_multiple_of(SHORTEST_GAP) {
                        self.jump_over_gap(&key, selection)?;
                    }
                    run = Some((run.map_or_else(|| key.clone(), |(first, _)| first), key));
                }
            }
        };
        if let Some((first, last)) = run.filter(|_| length >= SHORTEST_GAP) {
            self.store.tombstones_passed.fetch_add(length, Ordering::Relaxed);
            let (start, end) =
                if self.sources.is_descending() { (last, first) } else { (first, last) };
            for &segment in &self.segments {
                let [start, end] = [&start, &end].map(|key| self.local(segment, key));
                self.store.gaps.add(start, successor(&end));
            }
        }
        Ok(found)
    }

    /// `key` with the segment's number in front, if the store has segments. Gaps are kept by such keys.
    fn local(&self, segment: u64, key: &[u8]) -> Blob {
        let prefix = &segment.to_be_bytes()[..self.store.spec().layout.prefix_length()];
        prefix.iter().chain(key).copied().collect()
    }

    /// Goes on after the stretch around `key` in which none of the segments has a row.
    fn jump_over_gap(&mut self, key: &[u8], selection: &mut Selection) -> Result<()> {
        let prefix_length = self.store.spec().layout.prefix_length();
        let descending = self.sources.is_descending();
        let edges = self.segments.iter().map(|&segment| {
            let (start, end) = self.store.gaps.around(&self.local(segment, key))?;
            Some(Blob::from_slice(&if descending { start } else { end }[prefix_length..]))
        });
        let Some(edges) = edges.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let edges = edges.into_iter();
        match if descending { edges.max() } else { edges.min() } {
            None => return Ok(()),
            Some(start) if descending => selection.rows.end = Some(start),
            Some(end) => selection.rows.start = end,
        }
        self.seek(selection)
    }
}
