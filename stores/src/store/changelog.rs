//! Turns a store's rows into changelog records at a commit, and records back into rows in a restore. The
//! records' bytes are those of Kafka Streams.
//!
//! A *commit batch* is the writes between two commits: *open* while it takes writes, and *sealed* once its
//! commit begins. A *slot* is a window's or a session's key and time, with a *tie*: the window's sequence
//! number or the session's start. A versioned store also logs *copies of history*, which keep its old
//! versions safe from compaction (see `history.rs`).
//!
//! A value is *stored* with its own timestamp in front if the store is timestamped, and with the time of its
//! write behind if the store has a TTL. A changelog record has those in its timestamp or a header.

use millbeck_core::{Batch, Error, ErrorKind, RawRecord, Timestamp};

use super::history::copy_number;
use super::versioned::TAKEN_HEADER;
use super::{ByteStore, Entry};
use crate::changes::Stamp;
use crate::layout::{Layout, LocalKey, Shape, Slot};
use crate::spec::StoreSpec;

/// Carries the time of a write under a TTL, when the record's timestamp is taken by the value's own.
const WRITTEN_HEADER: &str = "millbeck.ttl.written";

/// A commit batch's changelog records. With no transaction, `late` must wait until `early` is
/// acknowledged, so that a crash never deletes a row before what replaces it is written.
#[derive(Default)]
pub struct Logged {
    /// The puts; of a versioned store, the records before its first deletion.
    pub early: Batch<()>,
    /// The tombstones; of a versioned store, all records from its first deletion on.
    pub late: Batch<()>,
    /// Whether both must wait for the records of the task's other stores.
    pub after_others: bool,
}

impl Logged {
    /// Whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.early.is_empty() && self.late.is_empty()
    }
}

impl Layout {
    /// The changelog record for a row. `key` must be in the changelog's format already.
    fn record<'a>(
        &self,
        key: &'a [u8],
        stored: Option<&'a [u8]>,
        timestamp: Timestamp,
    ) -> RawRecord<'a> {
        let (value, written) = stored.map(|stored| self.split_value(stored)).unzip();
        let written = written.flatten();
        let timestamp = written.unwrap_or(timestamp).max(Timestamp::EPOCH);
        let mut record = RawRecord { key: Some(key), value, timestamp, ..RawRecord::default() };
        if let Some((&own, value)) =
            value.filter(|_| self.timestamped).and_then(<[u8]>::split_first_chunk)
        {
            record.value = Some(value);
            record.timestamp = Timestamp::from_millis(i64::from_be_bytes(own));
            if let Some(written) = written.filter(|&written| written != record.timestamp) {
                record.headers.push(WRITTEN_HEADER, written.as_millis().to_be_bytes());
            }
        }
        record
    }

    /// Writes a window's or a session's key to `out` in the changelog's format.
    fn logged_key(&self, row_key: &[u8], out: &mut Vec<u8>) {
        let (time, tie) = self.times(row_key);
        out.clear();
        out.extend_from_slice(&Self::user_key(row_key));
        out.extend_from_slice(&time.as_millis().to_be_bytes());
        match self.shape {
            Shape::Session { .. } => out.extend_from_slice(&tie.to_be_bytes()),
            _ => out.extend_from_slice(&(tie as u32).to_be_bytes()),
        }
    }

    /// The user's key in a changelog record. A copy of history has none.
    pub fn key_in_log<'a>(&self, record: &RawRecord<'a>) -> Option<&'a [u8]> {
        match self.shape {
            Shape::KeyValue => record.key,
            Shape::Versioned { .. } => record.key.filter(|_| copy_number(record).is_none()),
            Shape::Window { .. } | Shape::Session { .. } => {
                Some(self.logged_slot(record.key?)?.key)
            }
        }
    }

    /// The reverse of `logged_key`. `None` if the key is too short.
    pub(super) fn logged_slot<'a>(&self, logged_key: &'a [u8]) -> Option<Slot<'a>> {
        let (rest, tie) = if matches!(self.shape, Shape::Session { .. }) {
            logged_key.split_last_chunk().map(|(rest, &start)| (rest, i64::from_be_bytes(start)))?
        } else {
            logged_key
                .split_last_chunk()
                .map(|(rest, &tie)| (rest, u32::from_be_bytes(tie).into()))?
        };
        let (key, &time) = rest.split_last_chunk()?;
        Some(Slot { key, time: Timestamp::from_millis(i64::from_be_bytes(time)), tie })
    }
}

impl StoreSpec {
    /// The most that the changelog record of a put can count for against a size limit.
    #[inline]
    pub fn logged_size(&self, key: &[u8], value: Option<&[u8]>) -> usize {
        /// Room for a key's times and both of our headers, or for what a copy of history adds.
        const EXTRAS: usize = 96;
        let headers = self.log_headers.clone();
        RawRecord { key: Some(key), value, headers, ..RawRecord::default() }.wire_size() + EXTRAS
    }
}

impl ByteStore {
    /// The sealed commit batch's records: each changed key once, or each version in the order of writing.
    pub(super) fn logged(&mut self) -> Logged {
        let (layout, mut logged) = (self.spec.layout, Logged::default());
        if self.spec.changelog().is_none() {
            return logged;
        }
        if let Shape::Versioned { .. } = layout.shape {
            for (mut record, ()) in self.sealed.journal.iter() {
                self.finish(&mut record);
                let late = record.value.is_none() || !logged.late.is_empty();
                if late { &mut logged.late } else { &mut logged.early }.push(record, ());
            }
            self.log_history(if logged.late.is_empty() {
                &mut logged.early
            } else {
                &mut logged.late
            });
            return logged;
        }
        let (layer, mut buffer) = (&self.sealed.layer, Vec::new());
        logged.early = Batch::with_capacity(layer.len(), layer.content_bytes());
        for ((mut key, stored), &timestamp) in layer.iter().zip(&self.sealed.timestamps) {
            if layout.is_index_row(key) {
                continue;
            }
            key = &key[layout.prefix_length()..];
            if layout.shape != Shape::KeyValue {
                layout.logged_key(key, &mut buffer);
                key = &buffer;
            }
            let batch = if stored.is_some() { &mut logged.early } else { &mut logged.late };
            let mut record = layout.record(key, stored, timestamp);
            self.finish(&mut record);
            batch.push(record, ());
        }
        logged
    }

    /// Adds the store's configured headers.
    #[inline]
    fn finish(&self, record: &mut RawRecord<'_>) {
        for (name, value) in self.spec.log_headers.iter().filter(|_| record.value.is_some()) {
            record.headers.push(name, value.unwrap_or_default());
        }
    }

    /// Applies a committed record of the store's log. The open commit batch must be empty.
    #[inline]
    pub fn restore(&mut self, mut record: RawRecord<'_>) -> Result<(), Error> {
        if self.spec.changelog().is_some() {
            record.unescape_timestamp();
        }
        let has_copies = matches!(self.spec.layout.shape, Shape::Versioned { .. })
            && self.spec.changelog().is_some();
        match has_copies.then(|| copy_number(&record)).flatten() {
            Some(number) => self.restore_copy(number, record.value)?,
            None if record.timestamp > self.bounds.refused_after => {}
            None => self.write_record(&record, Entry::Restored)?,
        }
        self.count_restored(1);
        Ok(())
    }

    /// Counts restored records as committed, together with the store's clock and counters as they stand.
    #[inline]
    pub(super) fn count_restored(&mut self, records: usize) {
        self.sealed_progress = self.progress;
        self.count_committed(self.progress, records);
    }

    /// Applies a record of the store's source topic in the open commit batch, just as a restore would.
    pub fn put_record(&mut self, record: &RawRecord<'_>, stamp: &Stamp) -> Result<(), Error> {
        self.open.records += 1;
        self.write_record(record, Entry::Open(stamp))
    }

    /// Turns a record of the changelog or the source topic into a write to this kind of store.
    #[inline]
    fn write_record(&mut self, record: &RawRecord<'_>, entry: Entry<'_>) -> Result<(), Error> {
        // As in Java, a record with no key belongs to no key.
        let Some(key) = record.key else { return Ok(()) };
        let (layout, timestamp) = (self.spec.layout, record.timestamp.max(Timestamp::EPOCH));
        let (mut value, mut stored) = (record.value, LocalKey::new());
        if let Some(bytes) = value.filter(|_| layout.timestamped || layout.ttl.is_some()) {
            let time = timestamp.as_millis().to_be_bytes();
            let written = record.headers.get(WRITTEN_HEADER).filter(|written| written.len() == 8);
            stored.extend_from_slice(if layout.timestamped { &time } else { &[] });
            stored.extend_from_slice(bytes);
            stored.extend_from_slice(layout.ttl.map_or(&[], |_| written.unwrap_or(&time)));
            value = Some(&stored);
        }
        let duplicates = match layout.shape {
            Shape::KeyValue => return self.write_key(key, value, entry),
            Shape::Versioned { .. } if record.headers.iter().any(|it| it.0 == TAKEN_HEADER) => {
                return self.insert_version(key, value, timestamp, entry).map(drop);
            }
            Shape::Versioned { .. } => {
                return self.write_version(key, value, timestamp, entry).map(drop);
            }
            Shape::Window { duplicates, .. } => duplicates,
            Shape::Session { .. } => false,
        };
        let slot = layout.logged_slot(key).ok_or_else(|| self.not_its_log("a key", key))?;
        if duplicates {
            self.note_sequence(slot.tie as u32);
        }
        self.write_slot(slot, value, entry)
    }

    /// The error for a record that this kind of store cannot have written.
    #[cold]
    pub(super) fn not_its_log(&self, what: &str, bytes: &[u8]) -> Error {
        let message = format!(
            "{what} of {} bytes is too short to have the times that the store {:?} needs",
            bytes.len(),
            self.spec.name
        );
        Error::new(ErrorKind::Topic, message)
            .advise("The topic was written for another kind of store. Give this one a new name")
    }
}
