//! Merges sorted sequences of rows, a scan's *sources*, into one. The newest source that has a key wins.
//!
//! A source is a part of a *layer* of writes in memory, or of the saved rows.

use anyhow::Result;

use crate::layer::Layer;
use crate::range::{Blob, compare};
use crate::row::{Row, Rows, directed};

pub(super) struct Sources<'a> {
    descending: bool,
    /// Those that have not ended, the newest first. Each has its next row, and the rest unless that is the last.
    open: Vec<(Row, Option<Rows<'a>>)>,
}

impl<'a> Sources<'a> {
    pub fn new(descending: bool) -> Self {
        Self { descending, open: Vec::new() }
    }

    pub fn is_descending(&self) -> bool {
        self.descending
    }

    pub fn clear(&mut self) {
        self.open.clear();
    }

    /// Adds a source that is no newer than the others. Its rows must be in the scan's direction.
    pub fn add(&mut self, mut rows: Rows<'a>) -> Result<()> {
        self.open.extend(rows.next().transpose()?.map(|first| (first, Some(rows))));
        Ok(())
    }

    /// As `add`, for a layer's rows `ids` in ascending order. Their keys lose the first `prefix_length` bytes.
    #[inline]
    pub fn add_layer(
        &mut self,
        layer: &'a Layer,
        prefix_length: usize,
        mut ids: impl DoubleEndedIterator<Item = u32> + ExactSizeIterator + 'a,
    ) {
        let copy = move |id| {
            let (key, value) = layer.row(id);
            (Blob::from_slice(&key[prefix_length..]), value.map(Blob::from_slice))
        };
        let Some(first) = (if self.descending { ids.next_back() } else { ids.next() }) else {
            return;
        };
        let rest = (ids.len() > 0).then(|| directed(ids.map(copy).map(Ok), self.descending));
        self.open.push((copy(first), rest));
    }

    /// The newest row or tombstone of the next key.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Row>> {
        let heads = self.open.iter().map(|((key, _), _)| key).enumerate();
        let order = |a, b| if self.descending { compare(b, a) } else { compare(a, b) };
        let Some((newest, _)) = heads.min_by(|a, b| order(a.1, b.1)) else { return Ok(None) };
        for older in (newest + 1..self.open.len()).rev() {
            if compare(&self.open[older].0.0, &self.open[newest].0.0).is_eq() {
                self.pull(older)?;
            }
        }
        self.pull(newest).map(Some)
    }

    /// Takes a source's next row, and removes the source if that was its last.
    #[inline]
    fn pull(&mut self, source: usize) -> Result<Row> {
        let (head, rest) = &mut self.open[source];
        Ok(match rest.as_mut().and_then(Iterator::next).transpose()? {
            Some(next) => std::mem::replace(head, next),
            None => self.open.remove(source).0,
        })
    }
}
