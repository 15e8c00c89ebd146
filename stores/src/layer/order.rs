//! A layer's rows in key order, at four bytes a row.

use super::rows::Rows;
use crate::range::KeyRange;

/// A new row shifts at most this many others, and the long run is shifted once for this many rows.
const RECENT_ROWS: usize = 1024;

/// Two sorted runs of row numbers, which have no key in common.
pub(super) struct Order {
    settled: Vec<u32>,
    recent: Vec<u32>,
}

pub(super) fn sorted(rows: &Rows) -> Vec<u32> {
    let mut ids = Vec::from_iter(0..rows.len() as u32);
    ids.sort_unstable_by_key(|&id| rows.key(id));
    ids
}

/// How many rows of `run` come before `key`.
fn rank(run: &[u32], rows: &Rows, key: &[u8]) -> usize {
    run.partition_point(|&id| rows.key(id) < key)
}

impl Order {
    pub fn new(rows: &Rows) -> Self {
        Self { settled: sorted(rows), recent: Vec::new() }
    }

    pub fn insert(&mut self, rows: &Rows, id: u32) {
        self.recent.insert(rank(&self.recent, rows, rows.key(id)), id);
        if self.recent.len() == RECENT_ROWS {
            self.settle(rows);
        }
    }

    /// Merges in place, from the top down.
    fn settle(&mut self, rows: &Rows) {
        let mut unmoved = self.settled.len();
        self.settled.resize(unmoved + self.recent.len(), 0);
        while let Some(id) = self.recent.pop() {
            let (place, below) =
                (rank(&self.settled[..unmoved], rows, rows.key(id)), self.recent.len());
            self.settled.copy_within(place..unmoved, place + below + 1);
            self.settled[place + below] = id;
            unmoved = place;
        }
    }

    /// The part of each run that lies in `range`.
    pub fn runs(&self, rows: &Rows, range: &KeyRange) -> [&[u32]; 2] {
        [&self.settled, &self.recent].map(|run| {
            let rest = &run[rank(run, rows, range.start())..];
            range.end().map_or(rest, |end| &rest[..rank(rest, rows, end)])
        })
    }
}
