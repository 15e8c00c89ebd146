//! Which segments a scan has to look into.
//!
//! A store with a retention is cut into numbered *segments*, each with the rows of one span of time.
//!
//! Segments' numbers rise with time. Rows are in the *layers* of writes in memory, or in the *base*, which
//! holds the saved rows.

use std::ops::RangeInclusive;

use anyhow::Result;
use millbeck_core::Timestamp;
use smallvec::SmallVec;

use super::{ByteStore, View};

/// Looking into so many segments is quicker than finding out which of them have rows.
const FEW_SEGMENTS: u64 = 8;

pub(crate) type Segments = SmallVec<[u64; 4]>;

impl ByteStore {
    /// The numbers in `range` of the segments that hold rows, with perhaps some empty ones. A row that is
    /// dated far ahead can lie millions of segments from the others, so a long range is searched.
    pub(super) fn segments(&self, view: View, range: RangeInclusive<u64>) -> Result<Segments> {
        // With an index, every other number is that of an index segment.
        let step = 1 + u64::from(self.spec.layout.indexed);
        if range.end().saturating_sub(*range.start()) <= FEW_SEGMENTS * step {
            return Ok(range.step_by(step as usize).collect());
        }
        let (mut segments, mut from) = (Segments::new(), *range.start());
        while let Some(segment) = self.next_segment(view, from)?.filter(|it| range.contains(it)) {
            segments.push(segment / step * step);
            from = segment / step * step + step;
        }
        Ok(segments)
    }

    /// The first part of `times` that can have rows. A scan by time reads that part alone, so that it does
    /// not open every segment for each row that it gives.
    pub(crate) fn first_times(
        &self,
        view: View,
        times: RangeInclusive<Timestamp>,
    ) -> Result<RangeInclusive<Timestamp>> {
        let layout = &self.spec.layout;
        let (first, last) = (layout.segment(*times.start()), layout.segment(*times.end()));
        if last.saturating_sub(first) <= FEW_SEGMENTS {
            return Ok(times);
        }
        let segment = self.next_segment(view, first)?.unwrap_or(last).min(last);
        Ok(*times.start()..=layout.segment_end(segment).min(*times.end()))
    }

    /// The first segment from this one on that may have a row or a tombstone.
    fn next_segment(&self, view: View, from: u64) -> Result<Option<u64>> {
        let in_layers = self.layers(view).filter_map(|layer| layer.next_segment(from));
        Ok(in_layers.chain(self.base.next_segment(from)?).min())
    }
}
