//! Encoded records: one that is borrowed, and a batch that keeps many in one buffer.

use crate::{Headers, Timestamp};

/// Marks a record of an internal topic that was written through librdkafka, and whose timestamp is really 0.
const ZERO_TIMESTAMP_HEADER: &str = "millbeck.timestamp.zero";

/// The most that Kafka's framing adds to a record that is alone in its batch.
const RECORD_FRAMING: usize = 100;
/// The most that Kafka's framing adds to each header.
const HEADER_FRAMING: usize = 10;
/// About what a header takes in memory besides its bytes: two allocations, and its place in a list.
const HEADER_MEMORY: usize = 112;

/// An encoded record, borrowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RawRecord<'a> {
    /// The key, unless it is null.
    pub key: Option<&'a [u8]>,
    /// The value, unless it is null.
    pub value: Option<&'a [u8]>,
    /// The timestamp, which is negative if the record has none.
    pub timestamp: Timestamp,
    /// The headers.
    pub headers: Headers,
}

impl RawRecord<'_> {
    /// The record's size as message size limits count it, rounded up.
    #[inline]
    pub fn wire_size(&self) -> usize {
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        RECORD_FRAMING
            + length(self.key)
            + length(self.value)
            + header_size(&self.headers, HEADER_FRAMING)
    }

    /// Changes a timestamp of 0 to 1, because librdkafka would replace 0 with the current time
    /// (confluentinc/librdkafka#1153). On an `internal` topic the record also gets a header, by which
    /// [`unescape_timestamp`](Self::unescape_timestamp) restores the 0.
    #[inline]
    pub fn escape_timestamp(&mut self, internal: bool) {
        if self.timestamp == Timestamp::EPOCH {
            self.timestamp = Timestamp::from_millis(1);
            if internal {
                self.headers.push_null(ZERO_TIMESTAMP_HEADER);
            }
        }
    }

    /// Gives a record from an internal topic its timestamp of 0 back.
    pub fn unescape_timestamp(&mut self) {
        if self.timestamp.as_millis() == 1 && self.headers.remove(ZERO_TIMESTAMP_HEADER) {
            self.timestamp = Timestamp::EPOCH;
        }
    }
}

/// The bytes of the names and values, and `overhead` more for each header.
#[inline]
fn header_size(headers: &Headers, overhead: usize) -> usize {
    if headers.is_empty() {
        return 0;
    }
    let sizes = headers.iter().map(|(name, value)| name.len() + value.map_or(0, <[u8]>::len));
    sizes.sum::<usize>() + headers.len() * overhead
}

/// Encoded records in one buffer, each with a `Tag`: its offset, or where it is going.
#[derive(Clone, Debug)]
pub struct Batch<Tag> {
    bytes: Vec<u8>,
    slots: Vec<Slot<Tag>>,
    header_bytes: usize,
}

/// One record of a batch. Its key and then its value lie in the batch's buffer, from `start`.
#[derive(Clone, Debug)]
struct Slot<Tag> {
    start: usize,
    /// A length of -1 stands for null, as on the wire.
    key_length: i32,
    value_length: i32,
    timestamp: Timestamp,
    headers: Headers,
    tag: Tag,
}

impl<Tag> Default for Batch<Tag> {
    fn default() -> Self {
        Self { bytes: Vec::new(), slots: Vec::new(), header_bytes: 0 }
    }
}

impl<Tag> Batch<Tag> {
    /// What each record adds to [`size`](Self::size), besides its key, value and headers.
    pub const RECORD_OVERHEAD: usize = size_of::<Slot<Tag>>();

    /// What `record` would add to [`size`](Self::size).
    #[inline]
    pub fn size_of(record: &RawRecord<'_>) -> usize {
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let headers = header_size(&record.headers, HEADER_MEMORY);
        Self::RECORD_OVERHEAD + length(record.key) + length(record.value) + headers
    }

    /// An empty batch with room for `records` whose keys and values add up to `bytes`.
    pub fn with_capacity(records: usize, bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(bytes),
            slots: Vec::with_capacity(records),
            header_bytes: 0,
        }
    }

    /// Takes the records, and leaves an empty batch with capacity for as many again.
    pub fn take(&mut self) -> Self {
        let room = Self::with_capacity(self.slots.len(), self.bytes.len());
        std::mem::replace(self, room)
    }

    /// Copies a record in. Kafka's size limits keep its key and value under 2 GiB.
    #[inline(always)]
    pub fn push(&mut self, record: RawRecord<'_>, tag: Tag) {
        let RawRecord { key, value, timestamp, headers } = record;
        let length = |bytes: Option<&[u8]>| bytes.map_or(-1, |bytes| bytes.len() as i32);
        let (start, key_length, value_length) = (self.bytes.len(), length(key), length(value));
        self.header_bytes += header_size(&headers, HEADER_MEMORY);
        // Push the slot first. After the copies, this write would have to wait for their cache misses.
        self.slots.push(Slot { start, key_length, value_length, timestamp, headers, tag });
        self.bytes.extend_from_slice(key.unwrap_or_default());
        self.bytes.extend_from_slice(value.unwrap_or_default());
    }

    /// Frees the room that no record has taken, so that [`size`](Self::size) is all that the batch holds.
    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.slots.shrink_to_fit();
    }

    /// Keeps only the first `records` records.
    pub fn truncate(&mut self, records: usize) {
        let Some(first) = self.slots.get(records) else { return };
        self.bytes.truncate(first.start);
        let dropped =
            self.slots.drain(records..).map(|slot| header_size(&slot.headers, HEADER_MEMORY));
        self.header_bytes -= dropped.sum::<usize>();
    }

    /// The record at `index`, and its tag.
    #[inline]
    pub fn get(&self, index: usize) -> Option<(RawRecord<'_>, &Tag)> {
        self.slots.get(index).map(|slot| (slot.record(&self.bytes), &slot.tag))
    }

    /// Every record and its tag, in order.
    pub fn iter(&self) -> impl Iterator<Item = (RawRecord<'_>, &Tag)> {
        self.slots.iter().map(|slot| (slot.record(&self.bytes), &slot.tag))
    }

    /// The same records, each with the tag that `retag` makes of its old one.
    ///
    /// # Errors
    /// The first error that `retag` returns.
    pub fn try_retag<New, E>(
        self,
        mut retag: impl FnMut(Tag) -> Result<New, E>,
    ) -> Result<Batch<New>, E> {
        let Self { bytes, slots, header_bytes } = self;
        let retagged = slots.into_iter().map(|slot| {
            let Slot { start, key_length, value_length, timestamp, headers, tag } = slot;
            Ok(Slot { start, key_length, value_length, timestamp, headers, tag: retag(tag)? })
        });
        // `collect` reuses the old vector's allocation.
        let slots = retagged.collect::<Result<_, E>>()?;
        Ok(Batch { bytes, slots, header_bytes })
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// About how many bytes of memory the records take.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.header_bytes + self.slots.len() * Self::RECORD_OVERHEAD
    }
}

impl<Tag> Slot<Tag> {
    #[inline]
    fn record<'a>(&self, bytes: &'a [u8]) -> RawRecord<'a> {
        let part =
            |start: usize, length: i32| Some(&bytes[start..][..usize::try_from(length).ok()?]);
        RawRecord {
            key: part(self.start, self.key_length),
            value: part(self.start + self.key_length.max(0) as usize, self.value_length),
            timestamp: self.timestamp,
            headers: self.headers.clone(),
        }
    }
}
