//! One partition of the in-memory cluster.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use millbeck_core::{Batch, Fetched, Headers, RawRecord, Timestamp};

const FETCH_RECORDS: usize = 1000;

struct Stored {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    timestamp: Timestamp,
    headers: Headers,
}

/// What a log has at one offset.
pub(crate) struct Entry {
    /// `None` for a transaction's marker, which takes an offset and is never delivered.
    record: Option<Stored>,
    pub transaction: Option<u64>,
    pub aborted: bool,
}

impl Entry {
    pub fn record(&self) -> Option<RawRecord<'_>> {
        let Stored { key, value, timestamp, headers } = self.record.as_ref()?;
        let (key, value) = (key.as_deref(), value.as_deref());
        Some(RawRecord { key, value, timestamp: *timestamp, headers: headers.clone() })
    }
}

#[derive(Default)]
pub(crate) struct Log {
    start: i64,
    entries: VecDeque<Entry>,
    /// The first offset of each open transaction.
    open: BTreeMap<u64, i64>,
}

impl Log {
    pub fn extent(&self) -> Range<i64> {
        self.start..self.start + self.entries.len() as i64
    }

    /// Appends a record, and returns the offset after it.
    pub fn append(&mut self, record: RawRecord<'_>, transaction: Option<u64>) -> i64 {
        let offset = self.extent().end;
        if let Some(transaction) = transaction {
            self.open.entry(transaction).or_insert(offset);
        }
        let RawRecord { key, value, timestamp, headers } = record;
        let (key, value) = (key.map(<[u8]>::to_vec), value.map(<[u8]>::to_vec));
        let record = Some(Stored { key, value, timestamp, headers });
        self.entries.push_back(Entry { record, transaction, aborted: false });
        offset + 1
    }

    pub fn end_transaction(&mut self, transaction: u64, commit: bool) {
        let Some(first) = self.open.remove(&transaction) else { return };
        let transaction = Some(transaction);
        self.entries.push_back(Entry { record: None, transaction, aborted: false });
        let since = self.entries.iter_mut().skip((first - self.start).max(0) as usize);
        since
            .filter(|entry| entry.transaction == transaction)
            .for_each(|entry| entry.aborted = !commit);
    }

    /// The entry at an offset within the log's extent.
    pub fn entry(&self, offset: i64) -> &Entry {
        &self.entries[(offset - self.start) as usize]
    }

    /// The last stable offset: the first offset of the oldest open transaction, or else the end.
    pub fn stable_end(&self) -> i64 {
        self.open.values().copied().min().unwrap_or(self.extent().end)
    }

    /// Removes and returns the records before `offset`.
    pub fn take_head(&mut self, offset: i64) -> Self {
        let (start, count) = (self.start, (offset.min(self.extent().end) - self.start).max(0));
        self.start += count;
        Self { start, entries: self.entries.drain(..count as usize).collect(), ..Self::default() }
    }

    /// Undoes `take_head`, unless more has been deleted since.
    #[cfg(feature = "harness")]
    pub fn put_back(&mut self, mut head: Self) {
        if head.extent().end == self.start {
            head.entries.append(&mut self.entries);
            (self.start, self.entries) = (head.start, head.entries);
        }
    }

    /// All that a read-committed consumer gets.
    pub fn committed(&self) -> Vec<Batch<i64>> {
        let (mut offset, mut batches) = (self.start, Vec::new());
        while let Some(fetched) = self.fetch(offset, true).filter(|it| it.next_offset > offset) {
            offset = fetched.next_offset;
            batches.push(fetched.records);
        }
        batches
    }

    /// Reads one batch from `offset`, or returns `None` if that is out of range.
    pub fn fetch(&self, offset: i64, committed_only: bool) -> Option<Fetched> {
        let extent = self.extent();
        if offset < extent.start || offset > extent.end {
            return None;
        }
        let end = if committed_only { self.stable_end().max(offset) } else { extent.end };
        let next_offset = end.min(offset + FETCH_RECORDS as i64);
        let mut records = Batch::default();
        for offset in offset..next_offset {
            let entry = self.entry(offset);
            if let Some(record) = entry.record().filter(|_| !(committed_only && entry.aborted)) {
                records.push(record, offset);
            }
        }
        Some(Fetched { records, next_offset, leader_epoch: None, caught_up: next_offset == end })
    }
}
