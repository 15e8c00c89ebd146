//! The queues between the fetcher's worker and the partitions' readers. Each partition's *inbox* holds *pieces*,
//! which are runs of its records.
//!
//! One lock covers all inboxes, so that a reader of several partitions sees a response all at once. A
//! partition's *share* is the memory that its inbox may always take (see `budget`).

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use millbeck_core::{Fetched, LogPosition, TopicPartition};
use tokio::sync::Notify;

use crate::error::{Error, Result};
use crate::lock;

pub(super) type FeedId = u64;

#[derive(Default)]
pub(super) struct Inboxes {
    state: Mutex<State>,
    /// Notified when a feed is opened or dropped.
    pub feeds_changed: Notify,
    /// Notified when a reader has made enough room for another fetch.
    pub room_made: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub by_feed: BTreeMap<FeedId, Inbox>,
    /// The feeds that the worker has yet to learn of.
    pub opened: Vec<(FeedId, TopicPartition, LogPosition)>,
    pub share: usize,
    /// How often a reader has freed memory beyond its share.
    pub repayments: u64,
    /// Whether the readers or the worker are gone.
    pub is_closed: bool,
    /// The source of feed ids, and of the numbers that put hungry readers in order.
    counter: u64,
}

/// How full an inbox is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stock {
    /// The bytes of the pieces that wait.
    pub queued: usize,
    /// The bytes of the piece that the reader took last. It counts until the reader asks for the next.
    pub in_hand: usize,
    /// Set while the reader waits for records. A lower number has waited longer.
    pub hunger: Option<u64>,
}

impl Stock {
    pub fn held(self) -> usize {
        self.queued + self.in_hand
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    pub stock: Stock,
    pieces: VecDeque<Fetched>,
    /// The `next_offset` and `caught_up` of the piece that the reader took last.
    taken: (i64, bool),
    waker: Option<Waker>,
    /// Set once no more pieces will come. The reader gets any error after the last.
    end: Option<Result<()>>,
}

impl Inboxes {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Lets `change` work on the inboxes, and then wakes the readers that have something to take.
    pub fn deliver(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        let ready =
            state.by_feed.values_mut().filter(|it| !it.pieces.is_empty() || it.end.is_some());
        let wakers = Vec::from_iter(ready.filter_map(|inbox| inbox.waker.take()));
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Ends every feed, and the worker.
    pub fn close(&self) {
        self.deliver(|state| {
            state.is_closed = true;
            state.by_feed.values_mut().for_each(|inbox| inbox.finish(Ok(())));
        });
        self.feeds_changed.notify_one();
    }
}

impl Inbox {
    /// Adds pieces, which may be none. With them the partition has been read up to `position`.
    pub fn push(&mut self, pieces: Vec<Fetched>, position: LogPosition, caught_up: bool) {
        if self.pieces.back().is_some_and(|last| last.records.is_empty()) {
            self.pieces.pop_back();
        }
        self.pieces.back_mut().into_iter().for_each(|last| last.caught_up = false);
        self.stock.queued += pieces.iter().map(|piece| piece.records.size()).sum::<usize>();
        self.stock.hunger.take_if(|_| !pieces.is_empty());
        self.pieces.extend(pieces);
        if self.pieces.is_empty() && self.taken != (position.offset, caught_up) {
            self.pieces.push_back(Fetched::default());
        }
        if let Some(last) = self.pieces.back_mut() {
            (last.next_offset, last.leader_epoch) = (position.offset, position.leader_epoch);
            last.caught_up = caught_up;
        }
    }

    pub fn finish(&mut self, outcome: Result<()>) {
        self.end.get_or_insert(outcome);
    }

    /// Drops the last pieces until the inbox is within `share`, but keeps the first, so that every fetch brings
    /// progress. If any were dropped, returns the position to fetch from again.
    pub fn trim(&mut self, share: usize) -> Option<LogPosition> {
        let before = self.pieces.len();
        while self.stock.held() > share && self.pieces.len() > 1 && self.end.is_none() {
            self.stock.queued -= self.pieces.pop_back()?.records.size();
        }
        self.pieces.back().filter(|_| self.pieces.len() < before).map(Fetched::end)
    }
}

/// The readers' hold on the inboxes. When it is dropped, the worker ends.
pub(super) struct Readers(pub Arc<Inboxes>);

impl Drop for Readers {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// A stream of one partition's records. It ends after an error.
///
/// An item counts against the fetcher's allowance until the feed is polled again. Its `caught_up` holds until
/// the next item, which may be an empty one that only clears the flag.
pub struct Feed {
    readers: Arc<Readers>,
    id: FeedId,
}

millbeck_core::debug_by_name!(Feed);

impl Feed {
    pub(super) fn open(
        readers: Arc<Readers>,
        partition: TopicPartition,
        from: LogPosition,
    ) -> Self {
        let mut state = readers.0.lock();
        state.counter += 1;
        let (id, end) = (state.counter, state.is_closed.then_some(Err(Error::closed())));
        state.by_feed.insert(id, Inbox { taken: (from.offset, false), end, ..Inbox::default() });
        state.opened.push((id, partition, from));
        drop(state);
        readers.0.feeds_changed.notify_one();
        Self { readers, id }
    }
}

impl futures::Stream for Feed {
    type Item = Result<Fetched>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let inboxes = &*self.readers.0;
        let mut guard = inboxes.lock();
        let state = &mut *guard;
        let Some(inbox) = state.by_feed.get_mut(&self.id) else { return Poll::Ready(None) };
        let before = inbox.stock;
        state.repayments += u64::from(before.in_hand > 0 && before.held() > state.share);
        inbox.stock.in_hand = 0;
        let polled = match (inbox.pieces.pop_front(), &mut inbox.end) {
            (Some(piece), _) => {
                inbox.stock.in_hand = piece.records.size();
                inbox.stock.queued -= inbox.stock.in_hand;
                inbox.taken = (piece.next_offset, piece.caught_up);
                Poll::Ready(Some(Ok(piece)))
            }
            (None, Some(end)) => Poll::Ready(std::mem::replace(end, Ok(())).err().map(Err)),
            (None, None) => {
                state.counter += 1;
                inbox.stock.hunger.get_or_insert(state.counter);
                inbox.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        };
        let now = inbox.stock;
        let is_low = now.queued == 0 || now.held() <= state.share / 2;
        drop(guard);
        if is_low && now != before {
            inboxes.room_made.notify_one();
        }
        polled
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let inbox = self.readers.0.lock().by_feed.remove(&self.id);
        // Its pieces are freed outside the lock.
        drop(inbox);
        self.readers.0.feeds_changed.notify_one();
    }
}
