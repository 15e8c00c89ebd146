//! A few of a store's rows, found without sorting its *layers* of writes in memory.
//!
//! After a restore a layer can have millions of rows. A scan would sort them all, which stalls the task's
//! thread, and every later write to that layer would then have to keep the order.

use super::{ByteStore, View};
use crate::layer::{Hashed, Layer};
use crate::layout::{Now, Shape};
use crate::range::{Blob, KeyRange};
use crate::row::split_segment;
use crate::selection::Selection;

impl ByteStore {
    /// `count` of the rows that a scan of the whole store gives, or all if it has fewer. A read that fails
    /// ends the sample early; it fails again, with its cause, when a record needs that row.
    pub fn sample(&self, count: usize, now: Now) -> Vec<(Blob, Blob)> {
        let in_memory = Vec::from_iter(from_both_ends(self.live_rows_in_memory(now), count));
        if in_memory.len() == count {
            return in_memory;
        }
        let scan = self.scan(View::Latest, Selection::plain(KeyRange::default()), now);
        from_both_ends(scan, count).map_while(Result::ok).collect()
    }

    /// The layers' rows that are not deleted, replaced or expired, in the order of their writing within each.
    fn live_rows_in_memory(&self, now: Now) -> impl DoubleEndedIterator<Item = (Blob, Blob)> {
        let layout = &self.spec.layout;
        let layers = Vec::from_iter(self.layers(View::Latest).enumerate());
        let live_row = move |depth: usize, layer: &Layer, id: u32| {
            let (local_key, value) = layer.row(id);
            let value = value?;
            let (segment, key) = split_segment(local_key, layout.prefix_length());
            let time = layout.times(key).0;
            // An index and a versioned store's latest values lie in segments that no scan reads.
            let is_scanned = segment == layout.segment(time)
                && (layout.shape == Shape::KeyValue || self.retained(View::Latest).contains(&time));
            let mut newer = self.layers(View::Latest).take(depth);
            if !is_scanned || newer.any(|it| it.find(Hashed::new(local_key)).is_some()) {
                return None;
            }
            Some((Blob::from_slice(key), Blob::from_slice(layout.live_value(value, now)?)))
        };
        layers.into_iter().flat_map(move |(depth, layer)| {
            (0..layer.len() as u32).filter_map(move |id| live_row(depth, layer, id))
        })
    }
}

fn from_both_ends<T>(
    mut rows: impl DoubleEndedIterator<Item = T>,
    count: usize,
) -> impl Iterator<Item = T> {
    (0..count)
        .map_while(move |taken| if taken < count / 2 { rows.next() } else { rows.next_back() })
}

#[test]
fn a_sample_of_restored_rows_sorts_nothing() {
    use millbeck_core::{RawRecord, TopicPartition};

    use crate::{Home, Layout, Log, StoreSpec};

    let mut store = ByteStore::new(StoreSpec {
        name: "rows".into(),
        layout: Layout::plain(Shape::KeyValue),
        home: Home::File,
        log: Log::Changelog(TopicPartition::new("log", 0)),
        cached: false,
        log_headers: Default::default(),
    });
    for key in [5, 1, 9, 7, 3] {
        let record = RawRecord { key: Some(&[key]), value: Some(b"row"), ..Default::default() };
        store.restore(record).unwrap();
    }
    // A scan would give 1 and 9.
    let sample = store.sample(2, Now::default());
    assert_eq!(Vec::from_iter(sample.iter().map(|(key, _)| key[0])), [5, 3]);
}
