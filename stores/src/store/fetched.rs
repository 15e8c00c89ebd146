//! Rows that were read from the base, kept in the room that the budget has to spare: a table that
//! is mostly read has few of its rows in any other layer.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use crate::layer::{Hashed, Layer};

/// It starts afresh when it has turned away this many rows for each that it has, since other keys
/// may have become the busy ones.
const REFUSALS_PER_ROW: usize = 16;

/// Each commit writes through to it, so its rows are never older than the base's.
#[derive(Default)]
pub(super) struct Fetched {
    pub layer: Layer,
    /// The size up to which it takes rows.
    pub allowance: usize,
    refusals: usize,
}

impl Fetched {
    pub fn offer(&mut self, key: Hashed<'_>, value: &[u8]) {
        if self.layer.bytes() + value.len() < self.allowance {
            self.layer.put(key, Some(value));
            return;
        }
        self.refusals += 1;
        if self.refusals > REFUSALS_PER_ROW * self.layer.len() {
            (self.layer, self.refusals) = Default::default();
        }
    }

    #[inline]
    pub fn update(&mut self, key: Hashed<'_>, value: Option<&[u8]>) {
        if let Some(row) = self.layer.find(key) {
            self.layer.replace(row, key.key(), value);
        }
    }
}

/// Reads share their store. A serde's panic under the lock leaves the rows as they were.
#[derive(Default)]
pub(super) struct Shared(Mutex<Fetched>);

impl Shared {
    /// `None` while another read has it: that is no reason to wait, when the base has every row.
    #[inline]
    pub fn if_free(&self) -> Option<MutexGuard<'_, Fetched>> {
        match self.0.try_lock() {
            Ok(fetched) => Some(fetched),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub fn own(&mut self) -> &mut Fetched {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}
