//! *Memos*: named numbers that a task commits in the metadata of its offsets.
//!
//! Processors use them through `Context::memo`, and the task keeps its own clocks in them. A processor's
//! memo is committed again only if the processor has *claimed* it by name since the task started.

pub mod names;

use std::sync::Arc;

use anyhow::{Result, ensure};

use self::names::RESET_MEMO;

/// The bytes available for all memos. The broker takes 4,096 characters of offset metadata, which hold the
/// memos and the partition time in base64.
const ROOM_BYTES: usize = 3059;
/// How many of those bytes processors may claim.
const MAX_BYTES: usize = 3000;
/// The bytes that a memo takes besides its name: the name's length, and the number.
const ENTRY_BYTES: usize = 12;

/// A processor's handle to a *memo*: one named number that is committed with the task's offsets, and so
/// survives a restart without a store. [`Context::memo`](crate::Context::memo) gives the handle.
///
/// ```
/// use millbeck::{Context, Memo, Processor, Record, Result};
/// # use millbeck::{TestDriver, Timestamp, Topic, Topology, serdes::{I64, Ignore}};
///
/// /// Numbers the records of its task.
/// struct Number(Option<Memo>);
///
/// impl Processor for Number {
///     type In = Record<(), ()>;
///     type Out = Record<(), i64>;
///
///     fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
///         self.0 = Some(ctx.memo("last-number")?);
///         Ok(())
///     }
///
///     fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
///         let memo = self.0.expect("`init` has run");
///         let number = ctx.recall(memo).unwrap_or(0) + 1;
///         ctx.remember(memo, number);
///         ctx.forward(record.with_value(number))
///     }
/// }
/// # let mut builder = Topology::builder();
/// # let events = builder.source("events", Ignore, Ignore);
/// # let numbers = builder.processor("number", events).build(|| Number(None));
/// # builder.sink("numbers", numbers, Ignore, I64);
/// # let mut driver = TestDriver::new(&builder.build()?)?;
///
/// for expected in [1, 2] {
///     driver.pipe(&Topic::new("events", Ignore, Ignore), Record::new((), (), Timestamp::EPOCH))?;
///     assert_eq!(driver.read(&Topic::new("numbers", Ignore, I64))?[0].value, expected);
/// }
/// # millbeck::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memo(usize);

/// Memos as they are committed: names, each with its number.
pub type Remembered = Vec<(Arc<str>, i64)>;

/// The highest number under `name`. Each input's offset carries a copy of every memo. Kafka Streams can
/// leave the copies different, and it too takes the highest.
pub fn highest(memos: &Remembered, name: &str) -> Option<i64> {
    memos.iter().filter(|(other, _)| **other == *name).map(|&(_, number)| number).max()
}

/// How many bytes an offset's metadata has left beside `memos`.
pub fn spare_bytes<'a>(memos: impl Iterator<Item = &'a (Arc<str>, i64)>) -> usize {
    ROOM_BYTES.saturating_sub(memos.map(|(name, _)| name.len() + ENTRY_BYTES).sum())
}

/// The first of `memos`, for as long as an offset's metadata has room for them.
pub(crate) fn as_many_as_fit(memos: impl Iterator<Item = (Arc<str>, i64)>) -> Remembered {
    let mut bytes = 0;
    let fits = |(name, _): &(Arc<str>, i64)| {
        bytes += name.len() + ENTRY_BYTES;
        bytes <= ROOM_BYTES
    };
    memos.take_while(fits).collect()
}

/// The memos of one task.
#[derive(Default)]
pub(crate) struct Memos {
    /// The memos that were committed before the task started. Those that nothing claims are not committed
    /// again.
    found: Remembered,
    /// The name, if any, and the current number of each claimed memo. A `Memo` is an index into this.
    claimed: Vec<(Option<Arc<str>>, Option<i64>)>,
    /// Memos that the runtime adds to every commit. They never change.
    pub constant: Remembered,
}

impl Memos {
    /// Adds the memos that were committed with one input's offset.
    pub fn load(&mut self, found: Remembered) {
        let was_reset = found.iter().any(|(name, _)| **name == *RESET_MEMO);
        self.found.extend(found);
        if was_reset {
            // Claim the reset memo afresh, since this input may have a later one than the inputs before it.
            // No other claim is lost, because the processors do not exist yet.
            self.claimed.clear();
            let _ = self.claim(RESET_MEMO);
        }
    }

    /// Gives the handle of the memo `name`, which starts with its committed number. Fails if there is no
    /// room.
    pub fn claim(&mut self, name: &str) -> Result<Memo> {
        if let Some(index) =
            self.claimed.iter().position(|(other, _)| other.as_deref() == Some(name))
        {
            return Ok(Memo(index));
        }
        ensure!(
            self.bytes_with([name]) <= MAX_BYTES,
            "the task's memos take more than {MAX_BYTES} bytes: shorten their names"
        );
        self.claimed.push((Some(name.into()), self.found(name)));
        Ok(Memo(self.claimed.len() - 1))
    }

    /// A number with no name, which is undone like a memo and is never committed.
    pub fn claim_unnamed(&mut self) -> Memo {
        self.claimed.push((None, None));
        Memo(self.claimed.len() - 1)
    }

    /// Copies the current numbers, so that `go_back_to` can undo a skipped record.
    pub fn save(&self, numbers: &mut Vec<Option<i64>>) {
        numbers.clear();
        numbers.extend(self.claimed.iter().map(|&(_, number)| number));
    }

    /// Restores what `save` copied. A memo that was claimed since gets its committed number.
    pub fn go_back_to(&mut self, numbers: &[Option<i64>]) {
        for (index, (name, number)) in self.claimed.iter_mut().enumerate() {
            let committed = || highest(&self.found, name.as_ref()?);
            *number = numbers.get(index).copied().unwrap_or_else(committed);
        }
    }

    /// The number that was committed under a name, without a claim on it.
    pub fn found(&self, name: &str) -> Option<i64> {
        highest(&self.found, name)
    }

    /// Every memo that was committed, once for each input.
    pub fn all_found(&self) -> &Remembered {
        &self.found
    }

    /// The committed memos whose names begin with `prefix`, each with the rest of its name.
    pub fn found_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, i64)> {
        self.found.iter().filter_map(move |(name, it)| Some((name.strip_prefix(prefix)?, *it)))
    }

    /// The bytes that the claimed memos would take, together with memos of these names.
    fn bytes_with<'a>(&'a self, more: impl IntoIterator<Item = &'a str>) -> usize {
        let names = self.claimed.iter().filter_map(|(name, _)| name.as_deref()).chain(more);
        names.map(|name| name.len() + ENTRY_BYTES).sum()
    }

    /// Fails unless memos with these names fit beside those that are claimed.
    pub fn check_room<'a>(&'a self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let bytes = self.bytes_with(names);
        ensure!(
            bytes <= ROOM_BYTES,
            "its memos take {bytes} bytes, and there is room for {ROOM_BYTES}"
        );
        Ok(())
    }

    #[inline]
    pub fn get(&self, Memo(index): Memo) -> Option<i64> {
        self.claimed.get(index)?.1
    }

    #[inline]
    pub fn set(&mut self, Memo(index): Memo, number: Option<i64>) {
        if let Some((_, slot)) = self.claimed.get_mut(index) {
            *slot = number;
        }
    }

    /// The memos to commit: the claimed ones that have numbers, then the task's `own`, then the constant
    /// ones, and then the `dispensable` ones for as long as there is room.
    pub fn remembered(&self, own: Remembered, dispensable: Remembered) -> Remembered {
        let claimed = self.claimed.iter().filter_map(|(name, it)| name.clone().zip(*it));
        let needed = claimed.chain(own).chain(self.constant.iter().cloned());
        as_many_as_fit(needed.chain(dispensable))
    }
}
