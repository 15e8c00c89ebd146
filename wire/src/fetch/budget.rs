//! Divides a fetcher's memory allowance, and decides how much to ask for in each partition.
//!
//! | A quarter for | Which is |
//! |---|---|
//! | Shares | The same for each partition. A partition whose batches fit its share never waits for another |
//! | The pool | Lent to partitions that have run out of records, longest wait first. A broker gives whole batches only, and with many partitions one batch exceeds a share |
//! | The last loan | Which may exceed what is left in the pool, since a batch's size is known only once it is decompressed |
//! | Responses | As they come off the sockets |
//!
//! With 32 MiB and 400 partitions, a share is 20 KiB. A partition with batches of 200 KiB can therefore be fetched
//! only on a loan, of which the pool has 16 of 512 KiB.
//!
//! Readers can stop with the pool in their inboxes, as a join does that waits for its other side. That is a
//! *stall*. The inboxes are then trimmed to their shares, and the rest is fetched again later. If single records
//! fill the pool, there is nothing to trim, and the pool gets an *overdraft*.

use std::time::Duration;

use tokio::time::Instant;

use super::FetchSettings;
use super::inbox::Stock;
use super::unpack::Room;

/// A larger share would only keep records out of the CPU's caches for longer.
const LARGEST_SHARE: usize = 8 << 20;
/// Below glibc's threshold for mapping an allocation afresh.
const LARGEST_PIECE: usize = 96 << 10;
const SMALLEST_RESPONSE: usize = 16 << 10;
/// The pool makes this many loans at a time, unless batches are larger.
const LOANS: usize = 16;
/// After so long without a repayment, the pool has stalled. Readers that read abreast stall as a matter of
/// course, and others only when they are paused.
const ABREAST_PATIENCE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Budget {
    quarter: usize,
    expected_partitions: usize,
    abreast: bool,
    pub share: usize,
    overdraft: usize,
    /// What the inboxes hold beyond their shares.
    borrowed: usize,
    /// What requests under way are expected to borrow.
    promised: usize,
    /// Since when a hungry partition has been refused a loan, and the count of repayments at that time.
    refused_since: Option<(Instant, u64)>,
}

/// What a partition may ask for, in bytes of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Grant {
    pub bytes: usize,
    /// The part of `bytes` that comes from the pool.
    pub loan: usize,
}

impl Budget {
    pub fn new(settings: &FetchSettings) -> Self {
        let (quarter, expected_partitions) = (settings.allowance / 4, settings.partitions.max(4));
        let (share, overdraft, borrowed, promised, refused_since) = Default::default();
        let abreast = settings.abreast;
        Self {
            quarter,
            expected_partitions,
            abreast,
            share,
            overdraft,
            borrowed,
            promised,
            refused_since,
        }
    }

    /// Starts from what the inboxes hold now, and from the loans that are `promised` to requests under way.
    pub fn take_stock(&mut self, stocks: impl ExactSizeIterator<Item = Stock>, promised: usize) {
        let partitions = stocks.len().max(self.expected_partitions);
        self.share = (self.quarter / partitions).clamp(1, LARGEST_SHARE);
        self.borrowed = stocks.map(|stock| stock.held().saturating_sub(self.share)).sum();
        self.promised = promised;
        if self.borrowed + promised == 0 {
            self.overdraft = 0;
        }
    }

    pub fn piece_bytes(&self) -> usize {
        (self.share / 2).min(LARGEST_PIECE)
    }

    /// The limit on a response. Each of the `brokers` can send two at a time.
    pub fn response_bytes(&self, brokers: usize) -> usize {
        (self.quarter / 2 / brokers.max(1)).max(SMALLEST_RESPONSE)
    }

    fn unlent(&self) -> usize {
        (self.quarter + self.overdraft).saturating_sub(self.borrowed)
    }

    pub fn is_exhausted(&self) -> bool {
        self.unlent() == 0
    }

    /// Decides whether a partition is to be fetched now. Its next batch is expected to take `needed` bytes.
    pub fn grant(&mut self, stock: Stock, needed: usize) -> Option<Grant> {
        let own = self.share.saturating_sub(stock.held());
        let worthwhile = if self.abreast { needed } else { needed.max(self.quarter / LOANS) };
        if stock.queued == 0 && worthwhile > own && self.unlent() > self.promised {
            self.promised += worthwhile - own;
            return Some(Grant { bytes: worthwhile, loan: worthwhile - own });
        }
        (own >= needed && own >= self.share / 2).then_some(Grant { bytes: own, loan: 0 })
    }

    /// How much of a response may go into an inbox. Loans that are only promised do not count, since these bytes
    /// have arrived, and dropping them would waste a fetch.
    pub fn room(&self, stock: Stock) -> Room {
        let usual = self.share.saturating_sub(stock.held()) + self.unlent();
        let may_borrow = self.unlent() > 0;
        Room {
            usual,
            most: usual + if may_borrow { self.quarter } else { 0 },
            takes_any_record: may_borrow,
        }
    }

    /// Notes that `bytes` have gone into an inbox.
    pub fn spend(&mut self, stock: Stock, bytes: usize) {
        self.borrowed += bytes.saturating_sub(self.share.saturating_sub(stock.held()));
    }

    /// Notes whether a hungry partition is without a loan that it needs. If so, returns when that will count as a stall.
    pub fn stall_time(&mut self, is_refused: bool, repayments: u64) -> Option<Instant> {
        let unchanged = self.refused_since.filter(|&(_, before)| before == repayments);
        self.refused_since = is_refused.then(|| unchanged.unwrap_or((Instant::now(), repayments)));
        let patience = if self.abreast { ABREAST_PATIENCE } else { PATIENCE };
        self.refused_since.map(|(since, _)| since + patience)
    }

    /// Ends a stall. If no inbox could be trimmed, the pool grows by enough for one more loan.
    pub fn end_stall(&mut self, has_trimmed: bool) {
        self.refused_since = None;
        if !has_trimmed {
            self.overdraft = (self.borrowed + 1).saturating_sub(self.quarter);
        }
    }
}
