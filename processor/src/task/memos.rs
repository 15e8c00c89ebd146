//! The numbers that a task commits with its offsets.

use std::sync::Arc;

use anyhow::{Result, ensure};

/// The broker takes 4,096 characters of metadata, which is base64 of these and the partition time.
const MAX_BYTES: usize = 3000;
/// A name's length and a number.
const ENTRY_BYTES: usize = 12;

/// Tells one reset of the application from another. The tool commits it, and the tasks pass it on.
pub const RESET_MEMO: &str = "millbeck.reset";

/// A processor's handle to one number that outlives it: see [`Context::memo`](crate::Context::memo).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memo(usize);

/// Names, each with its number.
pub type Remembered = Vec<(Arc<str>, i64)>;

#[derive(Default)]
pub(crate) struct Memos {
    /// What was committed before. What no processor asks for is not committed again.
    found: Remembered,
    claimed: Vec<(Arc<str>, Option<i64>)>,
}

impl Memos {
    pub fn load(&mut self, found: Remembered) {
        let was_reset = found.iter().any(|(name, _)| **name == *RESET_MEMO);
        self.found.extend(found);
        if was_reset {
            // Nothing else is claimed before the processors are made, and another input may have a later one.
            self.claimed.clear();
            let _ = self.claim(RESET_MEMO);
        }
    }

    pub fn claim(&mut self, name: &str) -> Result<Memo> {
        if let Some(index) = self.claimed.iter().position(|(other, _)| **other == *name) {
            return Ok(Memo(index));
        }
        let names = self.claimed.iter().map(|(name, _)| &**name).chain([name]);
        let bytes: usize = names.map(|name| name.len() + ENTRY_BYTES).sum();
        ensure!(
            bytes <= MAX_BYTES,
            "the task's memos take more than {MAX_BYTES} bytes: shorten their names"
        );
        // Each input has a copy. Where Kafka Streams left them different, it takes the highest too.
        let found = self.found.iter().filter(|(other, _)| **other == *name);
        self.claimed.push((name.into(), found.map(|&(_, number)| number).max()));
        Ok(Memo(self.claimed.len() - 1))
    }

    #[inline]
    pub fn get(&self, Memo(index): Memo) -> Option<i64> {
        self.claimed.get(index)?.1
    }

    #[inline]
    pub fn set(&mut self, Memo(index): Memo, number: i64) {
        if let Some((_, slot)) = self.claimed.get_mut(index) {
            *slot = Some(number);
        }
    }

    pub fn remembered(&self) -> Remembered {
        self.claimed.iter().filter_map(|(name, number)| Some((name.clone(), (*number)?))).collect()
    }
}
