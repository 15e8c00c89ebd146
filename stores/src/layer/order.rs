//! Sorts the numbered rows of a *layer* (a store's writes in memory) by key, at four bytes a row.
//!
//! New rows go into a short sorted run, `recent`, which is merged into the long one, `settled`, when it is
//! full. So an insert seldom shifts the long run.

use super::rows::Rows;
use crate::range::{KeyRange, compare};

/// The length at which `recent` is merged into `settled`.
const RECENT_ROWS: usize = 1024;
/// The bytes of a key that a pass of `sort` compares. With a row's number they fill a `u128`: a *head*.
const HEAD_BYTES: usize = 12;
/// The most passes by heads before whole keys are compared. Keys can differ in their segment's number, then
/// agree on a prefix, and then agree on all but a time.
const PASSES: usize = 3;
/// Up to this many rows are sorted by their whole keys at once.
const FEW_ROWS: usize = 8;

/// Two sorted runs of row numbers, which have no key in common.
pub(super) struct Order {
    settled: Vec<u32>,
    recent: Vec<u32>,
    /// How many bytes at the start of each key are left out of comparisons.
    skipped: usize,
}

/// Sorts the rows `ids` by their keys, without the first `skipped` bytes of each.
pub(super) fn sorted(rows: &Rows, ids: impl Iterator<Item = u32>, skipped: usize) -> Vec<u32> {
    let mut heads = Vec::from_iter(ids.map(u128::from));
    sort(rows, &mut heads, skipped, PASSES);
    heads.iter().map(|&head| head as u32).collect()
}

/// Sorts `heads`, whose low 32 bits are row numbers, by the rows' keys. Comparing two rows directly would
/// miss the CPU's cache twice. So each head gets its key's first bytes after the prefix that all keys share,
/// and only heads that tie take another pass.
fn sort(rows: &Rows, heads: &mut [u128], skipped: usize, passes: usize) {
    let key = |head: u128| &rows.key(head as u32)[skipped..];
    if heads.len() <= FEW_ROWS || passes == 0 {
        return heads.sort_unstable_by_key(|&head| key(head));
    }
    let common = heads.iter().map(|&head| key(head)).reduce(|common, key| {
        &common[..common.iter().zip(key).take_while(|(a, b)| a == b).count()]
    });
    for head in heads.iter_mut() {
        let (rest, mut bytes) = (&key(*head)[common.map_or(0, <[u8]>::len)..], [0; HEAD_BYTES + 4]);
        let length = rest.len().min(HEAD_BYTES);
        bytes[..length].copy_from_slice(&rest[..length]);
        *head = u128::from_be_bytes(bytes) | u128::from(*head as u32);
    }
    heads.sort_unstable();
    for ties in heads.chunk_by_mut(|a, b| a >> 32 == b >> 32) {
        sort(rows, ties, skipped, passes - 1);
    }
}

/// How many rows of `run` come before `key`.
#[inline]
fn rank(run: &[u32], rows: &Rows, skipped: usize, key: &[u8]) -> usize {
    let is_before = |&id: &u32| compare(&rows.key(id)[skipped..], key).is_lt();
    // Keys often rise with time, and ranges often have no real end.
    if run.last().is_none_or(is_before) { run.len() } else { run.partition_point(is_before) }
}

/// Where the row `id` belongs in `run`.
#[inline]
fn place_of(run: &[u32], rows: &Rows, skipped: usize, id: u32) -> usize {
    rank(run, rows, skipped, &rows.key(id)[skipped..])
}

impl Order {
    pub fn new(rows: &Rows, ids: impl Iterator<Item = u32>, skipped: usize) -> Self {
        Self { settled: sorted(rows, ids, skipped), recent: Vec::new(), skipped }
    }

    pub fn insert(&mut self, rows: &Rows, id: u32) {
        self.recent.insert(place_of(&self.recent, rows, self.skipped, id), id);
        if self.recent.len() == RECENT_ROWS {
            self.settle(rows);
        }
    }

    pub fn remove(&mut self, rows: &Rows, id: u32) {
        for run in [&mut self.recent, &mut self.settled] {
            let place = place_of(run, rows, self.skipped, id);
            if run.get(place) == Some(&id) {
                run.remove(place);
                return;
            }
        }
    }

    /// Merges `recent` into `settled` in place, from the highest key down.
    fn settle(&mut self, rows: &Rows) {
        let mut unmoved = self.settled.len();
        self.settled.resize(unmoved + self.recent.len(), 0);
        while let Some(id) = self.recent.pop() {
            let place = place_of(&self.settled[..unmoved], rows, self.skipped, id);
            let below = self.recent.len();
            self.settled.copy_within(place..unmoved, place + below + 1);
            self.settled[place + below] = id;
            unmoved = place;
        }
    }

    /// The part of each run that lies in `range`, whose keys lack the skipped bytes.
    pub fn runs(&self, rows: &Rows, range: &KeyRange) -> [&[u32]; 2] {
        [&self.settled, &self.recent].map(|run| {
            let rest = &run[rank(run, rows, self.skipped, range.start())..];
            range.end().map_or(rest, |end| &rest[..rank(rest, rows, self.skipped, end)])
        })
    }
}
