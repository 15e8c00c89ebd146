//! A persistent store's read cache: rows that its base has too, kept in whatever room the memory budget
//! has to spare, because reading the base costs ten times as much.
//!
//! Rows enter in two ways. The layers that the latest checkpoints saved are kept whole, which costs no
//! copy and lets a scan of recent windows skip the base. Other rows are added as they are read.
//!
//! The *base* is the store's redb file or backend. A *layer* is a set of writes in memory, which a
//! *checkpoint* saves to the base. A *slot* is the row of a window, a session or a version.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, TryLockError};

use anyhow::Result;
use millbeck_core::Timestamp;

use crate::base::Base;
use crate::layer::{Hashed, Layer};
use crate::range::Blob;

/// Each saved layer costs a lookup for every key that it lacks.
const MOST_SAVED_LAYERS: usize = 3;
/// The fetched rows are dropped once this many have been turned away for each of them, since other keys
/// may have become the busy ones.
const REFUSALS_PER_ROW: usize = 16;

pub(crate) struct ReadCache {
    /// The newest first, each with the time of the latest slot in the base before the layer was saved.
    saved: VecDeque<(Arc<Layer>, Timestamp)>,
    /// The time of the latest slot in the base.
    latest_in_base: Timestamp,
    /// Locked, because reads share their store. A serde's panic under the lock leaves the rows valid.
    fetched: Mutex<Fetched>,
}

/// Rows that were read from the base. Each commit updates them, so they are never older than the base's.
#[derive(Default)]
struct Fetched {
    rows: Layer,
    /// The size up to which rows are added.
    allowance: usize,
    /// How many rows were turned away for lack of room.
    refusals: usize,
    /// The key that was last sought in the base and is not in `rows`, with its value if it has one. A write to a
    /// table reads its key's old value, which the processor has usually just read too.
    latest: Option<(Blob, Option<Blob>)>,
}

impl Fetched {
    /// Keeps a row that was just read from the base, if there is room.
    fn offer(&mut self, key: Hashed<'_>, value: &[u8]) {
        if self.rows.bytes() + value.len() < self.allowance {
            self.rows.put(key, Some(value));
            return;
        }
        self.latest = Some((Blob::from_slice(key.key()), Some(Blob::from_slice(value))));
        self.refusals += 1;
        if self.refusals > REFUSALS_PER_ROW * self.rows.len() {
            (self.rows, self.refusals) = Default::default();
        }
    }
}

impl ReadCache {
    pub fn new(latest_in_base: Timestamp) -> Self {
        Self { saved: VecDeque::new(), latest_in_base, fetched: Mutex::default() }
    }

    /// Passes a key's value to `read`, from the cache or else from `base`.
    #[inline]
    pub fn read_through<T>(
        &self,
        base: &Base,
        key: Hashed<'_>,
        prefix_length: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        if let Some(value) = self.saved_layers().find_map(|layer| layer.get(key)) {
            return Ok(value.map(read));
        }
        let mut fetched = match self.fetched.try_lock() {
            Ok(fetched) => Some(fetched),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            // There is no reason to wait for another read, since the base has every row.
            Err(TryLockError::WouldBlock) => None,
        };
        if let Some(value) = fetched.as_ref().and_then(|it| it.rows.get(key)) {
            return Ok(value.map(read));
        }
        let latest = fetched.as_ref().and_then(|it| it.latest.as_ref());
        if let Some((_, value)) = latest.filter(|it| *it.0 == *key.key()) {
            return Ok(value.as_deref().map(read));
        }
        let found = base.get(key.key(), prefix_length, |value| {
            fetched.iter_mut().for_each(|fetched| fetched.offer(key, value));
            read(value)
        })?;
        if let Some(fetched) = fetched.as_mut().filter(|_| found.is_none()) {
            fetched.latest = Some((Blob::from_slice(key.key()), None));
        }
        Ok(found)
    }

    /// Takes note of a committed write.
    #[inline]
    pub fn update(&mut self, key: Hashed<'_>, value: Option<&[u8]>) {
        let rows = &mut self.fetched().rows;
        if let Some(row) = rows.find(key) {
            rows.replace(row, key.key(), value);
        }
    }

    /// Keeps a layer that a checkpoint has just saved.
    pub fn keep_saved(&mut self, layer: Arc<Layer>, latest_in_base: Timestamp) {
        self.fetched().latest = None;
        let before = std::mem::replace(&mut self.latest_in_base, latest_in_base);
        if !layer.is_empty() {
            self.saved.truncate(MOST_SAVED_LAYERS - 1);
            self.saved.push_front((layer, before));
        }
    }

    #[inline]
    pub fn saved_layers(&self) -> impl Iterator<Item = &Layer> {
        self.saved.iter().map(|(layer, _)| &**layer)
    }

    /// The layers that together have every saved slot from `time` on. `None` if some are only in the base.
    #[inline]
    pub fn saved_since(&self, time: Timestamp) -> Option<impl Iterator<Item = &Layer>> {
        let earlier = self.saved.iter().map(|&(_, before)| before);
        let needed = [self.latest_in_base].into_iter().chain(earlier).position(|it| it < time)?;
        Some(self.saved_layers().take(needed))
    }

    #[inline]
    pub fn fetched_rows(&mut self) -> &Layer {
        &self.fetched().rows
    }

    #[inline]
    fn fetched(&mut self) -> &mut Fetched {
        self.fetched.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bytes(&mut self) -> usize {
        self.saved_layers().map(Layer::bytes).sum::<usize>() + self.fetched_rows().bytes()
    }

    /// Drops the fetched rows or, if there are none, the oldest saved layer.
    pub fn shrink(&mut self) {
        if std::mem::take(self.fetched()).rows.is_empty() {
            self.saved.pop_back();
        }
    }

    /// Lets the fetched rows grow by so many bytes.
    pub fn allow_more(&mut self, bytes: usize) {
        let fetched = self.fetched();
        // `latest` is not counted, so it is not kept for long.
        (fetched.allowance, fetched.latest) = (fetched.rows.bytes() + bytes, None);
    }
}
