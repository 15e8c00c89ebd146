use std::ops::{Bound, RangeBounds};

use anyhow::Result;
use millbeck_core::{Error, catch_panic};

use crate::layer::Blob;
use crate::store::{ByteStore, View};

/// A key with its value, or with `None` for a tombstone.
type Row = (Blob, Option<Blob>);

/// One layer's rows, in key order.
pub(crate) type Rows<'a> = Box<dyn DoubleEndedIterator<Item = Result<Row>> + 'a>;

/// A range of encoded keys.
#[derive(Clone, Debug)]
pub struct KeyRange {
    /// The lower end.
    pub start: Bound<Blob>,
    /// The upper end.
    pub end: Bound<Blob>,
}

impl KeyRange {
    /// Every key.
    pub const ALL: Self = Self { start: Bound::Unbounded, end: Bound::Unbounded };

    /// The keys that start with `prefix`.
    pub fn prefix(prefix: &[u8]) -> Self {
        let end = prefix.iter().rposition(|&byte| byte != u8::MAX).map(|last| {
            let mut successor = Blob::from_slice(&prefix[..=last]);
            successor[last] += 1;
            successor
        });
        Self {
            start: Bound::Included(Blob::from_slice(prefix)),
            end: end.map_or(Bound::Unbounded, Bound::Excluded),
        }
    }

    pub(crate) fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (self.start.as_ref().map(Blob::as_slice), self.end.as_ref().map(Blob::as_slice))
    }

    /// Whether the ends have crossed. `BTreeMap` panics on such a range.
    fn is_inverted(&self) -> bool {
        use Bound::{Excluded, Included};
        match self.bounds() {
            (Included(start), Included(end)) => start > end,
            (Included(start) | Excluded(start), Included(end) | Excluded(end)) => start >= end,
            _ => false,
        }
    }
}

/// A store's keys and values in byte order, from either end.
pub struct Scan<'a> {
    store: &'a ByteStore,
    view: View,
    /// What is left: it narrows with every row, so the two ends never pass each other.
    range: KeyRange,
    ascending: Option<Merge<'a>>,
    descending: Option<Merge<'a>>,
    failed: bool,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(store: &'a ByteStore, view: View, range: KeyRange) -> Self {
        Self { store, view, range, ascending: None, descending: None, failed: false }
    }

    fn step(&mut self, descending: bool) -> Option<Result<(Blob, Blob), Error>> {
        if self.failed || self.range.is_inverted() {
            return None;
        }
        let row = catch_panic(|| self.advance(descending));
        self.failed = row.is_err();
        row.map_err(|cause| self.store.unreadable(cause)).transpose()
    }

    fn advance(&mut self, descending: bool) -> Result<Option<(Blob, Blob)>> {
        let slot = if descending { &mut self.descending } else { &mut self.ascending };
        let merge = match slot {
            Some(merge) => merge,
            None => slot.insert(Merge::new(self.store.rows(self.view, &self.range)?, descending)?),
        };
        while let Some((key, value)) = merge.next()? {
            if !RangeBounds::<[u8]>::contains(&self.range.bounds(), key.as_slice()) {
                break;
            }
            if let Some(value) = value {
                let end = if descending { &mut self.range.end } else { &mut self.range.start };
                *end = Bound::Excluded(key.clone());
                return Ok(Some((key, value)));
            }
        }
        Ok(None)
    }
}

impl Iterator for Scan<'_> {
    type Item = Result<(Blob, Blob), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(false)
    }
}

impl DoubleEndedIterator for Scan<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.step(true)
    }
}

/// Merges layers, given newest first, in one direction. The newest row of a key wins.
struct Merge<'a> {
    layers: Vec<(Option<Row>, Rows<'a>)>,
    descending: bool,
}

impl<'a> Merge<'a> {
    fn new(layers: Vec<Rows<'a>>, descending: bool) -> Result<Self> {
        let started = layers.into_iter().map(|mut rows| Ok((pull(&mut rows, descending)?, rows)));
        Ok(Self { layers: started.collect::<Result<_>>()?, descending })
    }

    fn next(&mut self) -> Result<Option<Row>> {
        let keys = self.layers.iter().filter_map(|(head, _)| Some(&head.as_ref()?.0));
        let Some(key) = if self.descending { keys.max() } else { keys.min() }.cloned() else {
            return Ok(None);
        };
        let mut newest = None;
        for (head, rows) in &mut self.layers {
            if let Some(row) = head.take_if(|(other, _)| *other == key) {
                newest.get_or_insert(row);
                *head = pull(rows, self.descending)?;
            }
        }
        Ok(newest)
    }
}

fn pull(rows: &mut Rows<'_>, descending: bool) -> Result<Option<Row>> {
    if descending { rows.next_back() } else { rows.next() }.transpose()
}
