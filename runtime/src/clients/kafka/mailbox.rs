//! The channel that carries one partition's batches from the fetch thread to their reader. It counts the
//! bytes that it holds, for the `FetchScheduler`.
//!
//! When memory is short, the scheduler *stops* a partition (unassigns it for a while), and may *take back*
//! its waiting batches, which are then fetched again. A batch is `caught_up` if it reached the partition's
//! end.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use crossbeam_channel::Sender;
use futures::Stream;
use millbeck_core::{Error, Fetched};

use super::fetch_scheduler::Held;
use crate::cluster::Result;

/// The fetch thread adds no more batches while this many are waiting. The exception is the rest of a fetch
/// when the partition is stopped, which the consumer's memory allowance bounds.
const BATCHES: usize = 3;

#[derive(Default)]
struct State {
    batches: VecDeque<Fetched>,
    /// The total size of `batches`.
    bytes: usize,
    /// The size of the batch that the reader took last. It counts until the reader polls again.
    hand: usize,
    /// The offset after the batch that the reader took last.
    taken_to: i64,
    /// Whether that last batch was marked `caught_up`.
    caught_up: bool,
    /// The reader's waker, if it found the mailbox empty.
    waiting: Option<Waker>,
    /// Whether the reader has been woken for the first batch, which must then not be discarded.
    promised: bool,
    fetching: bool,
    /// The error that the reader gets after the last batch.
    failure: Option<Error>,
    /// One of the two ends has been dropped.
    closed: bool,
}

impl State {
    fn promised_bytes(&self) -> usize {
        self.batches.front().filter(|_| self.promised).map_or(0, |batch| batch.records.size())
    }

    fn next(&mut self) -> Option<Fetched> {
        let mut batch = self.batches.pop_front().or_else(|| {
            // The partition is no longer fetched, so it may have new records. An empty batch clears
            // `caught_up`.
            (self.caught_up && !self.fetching && !self.closed)
                .then(|| Fetched { next_offset: self.taken_to, ..Fetched::default() })
        })?;
        batch.caught_up &= self.fetching;
        self.hand = batch.records.size();
        self.bytes -= self.hand;
        (self.taken_to, self.caught_up) = (batch.next_offset, batch.caught_up);
        Some(batch)
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Creates both ends of a mailbox that starts at `offset`. The reader wakes the fetch thread through
/// `wake`.
pub(super) fn mailbox(offset: i64, wake: Sender<()>) -> (Mailbox, Reader) {
    let state = Arc::new(Mutex::new(State { taken_to: offset, ..State::default() }));
    (Mailbox(state.clone()), Reader { state, wake })
}

/// The fetch thread's end. Dropping it ends the feed, once the reader has taken the remaining batches.
pub(super) struct Mailbox(Arc<Mutex<State>>);

impl Mailbox {
    /// Applies `change`, and wakes the reader if it is waiting.
    fn tell(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.0);
        change(&mut state);
        let waiting = state.waiting.take();
        state.promised |= waiting.is_some() && !state.batches.is_empty();
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
    }

    pub fn push(&self, batch: Fetched) {
        self.tell(|state| {
            state.bytes += batch.records.size();
            state.batches.push_back(batch);
        });
    }

    pub fn fail(&self, error: Error) {
        lock(&self.0).failure = Some(error);
    }

    pub fn start_fetching(&self) {
        lock(&self.0).fetching = true;
    }

    pub fn stop_fetching(&self) {
        self.tell(|state| state.fetching = false);
    }

    /// Discards all batches except one that the reader has been woken for. Returns the offset to fetch from
    /// next.
    pub fn take_back(&self) -> i64 {
        let mut state = lock(&self.0);
        let kept = usize::from(state.promised);
        state.batches.truncate(kept);
        state.bytes = state.promised_bytes();
        state.batches.front().map_or(state.taken_to, |batch| batch.next_offset)
    }

    pub fn has_room(&self, batch_bytes: usize) -> bool {
        let state = lock(&self.0);
        state.batches.len() < BATCHES && state.bytes < BATCHES * batch_bytes
    }

    /// The mailbox's current usage, or `None` if the reader has been dropped.
    pub fn held(&self) -> Option<Held> {
        let state = lock(&self.0);
        (!state.closed).then(|| Held {
            mail: state.bytes,
            promised: state.promised_bytes(),
            hand: state.hand,
            hungry: state.waiting.is_some(),
        })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.tell(|state| (state.closed, state.fetching) = (true, false));
    }
}

pub(super) struct Reader {
    state: Arc<Mutex<State>>,
    wake: Sender<()>,
}

impl Stream for Reader {
    type Item = Result<Fetched>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut state = lock(&self.state);
        (state.hand, state.promised) = (0, false);
        let (polled, news) = match state.next() {
            // Waking the thread only at half empty lets it refill in one go.
            Some(batch) => (
                Poll::Ready(Some(Ok(batch))),
                !state.fetching || state.batches.len() <= BATCHES / 2,
            ),
            None if state.closed => (Poll::Ready(state.failure.take().map(Err)), false),
            None => {
                let first = state.waiting.replace(cx.waker().clone()).is_none();
                (Poll::Pending, first && !state.fetching)
            }
        };
        drop(state);
        if news {
            let _ = self.wake.try_send(());
        }
        polled
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        lock(&self.state).closed = true;
        let _ = self.wake.try_send(());
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};
    use millbeck_core::RawRecord;

    use super::*;

    fn batch(offset: i64, caught_up: bool) -> Fetched {
        let mut batch = Fetched { next_offset: offset + 1, caught_up, ..Fetched::default() };
        batch.records.push(RawRecord { value: Some(&[0; 100]), ..RawRecord::default() }, offset);
        batch
    }

    fn fetching(offset: i64) -> (Mailbox, Reader) {
        let (mailbox, reader) = mailbox(offset, crossbeam_channel::bounded(1).0);
        mailbox.start_fetching();
        (mailbox, reader)
    }

    fn poll(reader: &mut Reader) -> Option<(i64, bool)> {
        let batch = reader.next().now_or_never()?.unwrap().unwrap();
        Some((batch.next_offset, batch.caught_up))
    }

    #[test]
    fn a_partition_that_is_not_fetched_is_not_caught_up() {
        let (mailbox, mut reader) = fetching(0);
        mailbox.push(batch(0, true));
        assert_eq!([poll(&mut reader), poll(&mut reader)], [Some((1, true)), None]);
        mailbox.stop_fetching();
        assert_eq!([poll(&mut reader), poll(&mut reader)], [Some((1, false)), None]);

        mailbox.start_fetching();
        mailbox.push(batch(1, true));
        mailbox.stop_fetching();
        assert_eq!([poll(&mut reader), poll(&mut reader)], [Some((2, false)), None]);
    }

    #[test]
    fn a_batch_counts_until_the_next_poll_and_can_be_taken_back_unless_it_is_promised() {
        let ((mailbox, mut reader), size) = (fetching(5), batch(0, false).records.size());
        assert_eq!(poll(&mut reader), None);
        (5..8).for_each(|offset| mailbox.push(batch(offset, false)));
        assert_eq!(mailbox.take_back(), 6);
        assert_eq!(mailbox.held(), Some(Held { mail: size, promised: size, ..Held::default() }));

        assert_eq!(poll(&mut reader), Some((6, false)));
        mailbox.push(batch(6, false));
        assert_eq!(mailbox.take_back(), 6);
        assert_eq!(mailbox.held(), Some(Held { hand: size, ..Held::default() }));
        assert_eq!(poll(&mut reader), None);
        assert_eq!(mailbox.held(), Some(Held { hungry: true, ..Held::default() }));
    }
}
