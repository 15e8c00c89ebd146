//! The keys and values of a *layer* (a store's writes in memory), packed into large chunks.
//!
//! Packing saves memory. The more keys fit in the memory budget, the rarer are the checkpoints that save them
//! to disk, and the fewer times each page of the file is rewritten.

use std::hint::black_box;

/// Chunks double up to this size, so that a small layer stays small and a large one is never copied.
const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 512..=256 << 10;
/// Less garbage than this is not worth packing the rows again for.
const TOLERATED_GARBAGE: usize = 16 << 10;
/// The `value_length` of a deleted key.
const TOMBSTONE: u32 = u32::MAX;
/// The offsets that `touch` reads: one in each of a row's first cache lines. The CPU prefetches the rest of a
/// longer row by itself.
const TOUCHED: [usize; 3] = [0, 64, 128];

/// Where a row lies in the chunks: its key from `start`, and its value straight after.
#[derive(Clone, Copy)]
struct Row {
    chunk: u32,
    start: u32,
    key_length: u32,
    value_length: u32,
}

impl Row {
    #[inline]
    fn value_length(self) -> Option<usize> {
        (self.value_length != TOMBSTONE).then_some(self.value_length as usize)
    }
}

/// Rows, numbered in the order in which they were added. Each must be under 4 GiB.
#[derive(Default)]
pub(super) struct Rows {
    rows: Vec<Row>,
    chunks: Vec<Vec<u8>>,
    /// The chunks' size, apart from the room at the end of the last.
    used: usize,
    /// The part of `used` that overwritten values have left behind.
    garbage: usize,
}

impl Rows {
    #[inline]
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.used + self.rows.len() * size_of::<Row>()
    }

    pub fn trim(&mut self) {
        self.rows.shrink_to_fit();
    }

    pub fn content_bytes(&self) -> usize {
        self.used - self.garbage
    }

    #[inline]
    pub fn key(&self, id: u32) -> &[u8] {
        let row = self.rows[id as usize];
        &self.chunks[row.chunk as usize][row.start as usize..][..row.key_length as usize]
    }

    #[inline]
    pub fn value(&self, id: u32) -> Option<&[u8]> {
        let row = self.rows[id as usize];
        let start = (row.start + row.key_length) as usize;
        Some(&self.chunks[row.chunk as usize][start..][..row.value_length()?])
    }

    /// Prefetches rows into the CPU's cache: first where each lies, and then its first bytes.
    #[inline]
    pub fn touch(&self, ids: &[u32]) {
        black_box(ids.iter().fold(0, |all, &id| all ^ self.rows[id as usize].start));
        black_box(ids.iter().fold(0, |all, &id| {
            let row = self.rows[id as usize];
            let last =
                (row.key_length as usize + row.value_length().unwrap_or(0)).saturating_sub(1);
            let bytes = &self.chunks[row.chunk as usize][row.start as usize..];
            TOUCHED.iter().fold(all, |all, &at| all ^ bytes.get(at.min(last)).unwrap_or(&0))
        }));
    }

    #[inline]
    pub fn push(&mut self, key: &[u8], value: Option<&[u8]>) -> u32 {
        let row = self.append(key, value);
        self.rows.push(row);
        self.rows.len() as u32 - 1
    }

    /// Removes the last row.
    pub fn pop(&mut self) {
        let length = |row: Row| row.key_length as usize + row.value_length().unwrap_or(0);
        self.garbage += self.rows.pop().map_or(0, length);
        self.pack_if_wasteful();
    }

    /// Sets the value of row `id`. `key` must be that row's key.
    #[inline]
    pub fn replace(&mut self, id: u32, key: &[u8], value: Option<&[u8]>) {
        let row = &mut self.rows[id as usize];
        let (room, bytes) = (row.value_length().unwrap_or(0), value.unwrap_or_default());
        if bytes.len() <= room {
            let start = (row.start + row.key_length) as usize;
            self.chunks[row.chunk as usize][start..][..bytes.len()].copy_from_slice(bytes);
            row.value_length = value.map_or(TOMBSTONE, |value| value.len() as u32);
            self.garbage += room - bytes.len();
        } else {
            self.rows[id as usize] = self.append(key, value);
            self.garbage += key.len() + room;
        }
        self.pack_if_wasteful();
    }

    /// Gives row `id` another key of the same length.
    #[inline]
    pub fn rekey(&mut self, id: u32, key: &[u8]) {
        let row = self.rows[id as usize];
        self.chunks[row.chunk as usize][row.start as usize..][..row.key_length as usize]
            .copy_from_slice(key);
    }

    #[inline]
    fn pack_if_wasteful(&mut self) {
        if self.garbage > TOLERATED_GARBAGE && self.garbage > self.bytes() / 2 {
            self.pack();
        }
    }

    #[inline]
    fn append(&mut self, key: &[u8], value: Option<&[u8]>) -> Row {
        let length = key.len() + value.map_or(0, <[u8]>::len);
        let room = self.chunks.last().map(|chunk| chunk.capacity() - chunk.len());
        if room.is_none_or(|room| room < length) {
            self.used += room.unwrap_or(0);
            let size = self.used.clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end());
            // A large row gets a chunk of its own, which wastes nothing.
            self.chunks.push(Vec::with_capacity(if length > size / 8 { length } else { size }));
        }
        let last = self.chunks.len() - 1;
        let chunk = &mut self.chunks[last];
        let row = Row {
            chunk: last as u32,
            start: chunk.len() as u32,
            key_length: key.len() as u32,
            value_length: value.map_or(TOMBSTONE, |value| value.len() as u32),
        };
        chunk.extend_from_slice(key);
        chunk.extend_from_slice(value.unwrap_or_default());
        self.used += length;
        row
    }

    #[cold]
    fn pack(&mut self) {
        let old = std::mem::take(self);
        for id in 0..old.len() as u32 {
            self.push(old.key(id), old.value(id));
        }
    }

    /// No rows, with room to number as many as `other` has.
    pub fn for_as_many(other: &Self) -> Self {
        Self { rows: Vec::with_capacity(other.len()), ..Self::default() }
    }
}
