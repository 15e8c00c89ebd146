//! Chooses the input from which a task takes its next record, and tells whether that record comes in the
//! order of the source partitions.
//!
//! - An input's *head* is its next record. The input is *interleaved* if several tasks write it, or write a
//!   topic upstream of it, and *awaited* if the other inputs wait while it is empty.
//! - A *look* is the runtime's check, at the broker, of how far the inputs' writers have got.
//! - A *watermark* is the event time that an input is known to have reached. The task's time is *held* while
//!   a watermark limits it. A *hold* is the earliest timestamp that waits in a buffer upstream.
//! - An input is *complete* for a moment once the task has read from it all that stems from the records which
//!   the source topics held then.
//! - `present` is the latest timestamp that may move time: normally the wall clock.

use std::time::Duration;

use millbeck_core::Timestamp;

use crate::task::Task;
use crate::task::input::{Input, Wait};
use crate::task::upstream::PRODUCER_SLACK;

/// A task whose earliest record is older than this is working through a backlog.
const RECENT: Duration = Duration::from_secs(10);

/// An input's next record.
#[derive(Clone, Copy)]
struct Next {
    input: usize,
    offset: i64,
    /// The record's timestamp, or the partition time if that timestamp is ahead of the wall clock.
    time: Timestamp,
}

impl Input {
    /// The timestamp of the input's next record. If there is none, or it is ahead of the wall clock, the
    /// partition time stands in for it.
    #[inline]
    fn next_time(&self, present: Timestamp) -> Timestamp {
        let head = self.head_timestamp().filter(|&head| head <= present);
        head.or(self.position().partition_time).unwrap_or(Timestamp::MIN)
    }

    /// The time that the input has reached by its own records and its writers' progress.
    #[inline]
    fn progress(&self, present: Timestamp) -> Timestamp {
        let (upstream, position) = (&self.upstream, self.position());
        let own = if upstream.interleaved {
            let stretch = upstream.in_order_from(position.offset);
            let stretch = stretch.filter(|_| self.head_timestamp().is_some());
            stretch.map(|stretch| stretch.limit.min(self.next_time(present)))
        } else {
            position.partition_time.max(Some(self.next_time(present)))
        };
        own.unwrap_or(Timestamp::MIN).max(upstream.watermark())
    }

    /// The input's watermark. No record that has yet to come is late by this time, unless it was already
    /// late in its source partition.
    pub(super) fn watermark(&self, present: Timestamp) -> Timestamp {
        let upstream = &self.upstream;
        let complete = upstream.reached.complete.as_ref().zip(upstream.cleared);
        let cleared = complete.map_or(Timestamp::MIN, |(it, cleared)| cleared.min(it.limit));
        self.progress(present).max(cleared).min(upstream.hold())
    }

    /// Whether this input has delivered all its records that belong before `next`, a record of another
    /// input.
    #[inline]
    fn is_past(&self, next: Next, present: Timestamp) -> bool {
        self.upstream.complete_at(next.input, next.offset + 1).is_some()
            || self.progress(present) > next.time
    }

    /// Whether this input lets time advance to `next`, a record of another input.
    #[inline]
    fn allows(&self, next: Next, present: Timestamp) -> bool {
        let upstream = &self.upstream;
        // If only this task writes the input, it need not be complete for `next` itself: processing `next`
        // can add no record to it that is earlier than `next`.
        let is_own = !upstream.awaited && !upstream.interleaved;
        let complete = upstream.complete_at(next.input, next.offset + i64::from(!is_own));
        next.time <= upstream.hold()
            && (complete.is_some_and(|it| next.time <= it.limit)
                || self.progress(present) >= next.time)
    }
}

impl Task {
    #[inline]
    fn next_of(&self, input: usize) -> Next {
        let (offset, present) = (self.inputs[input].position().offset, self.env.present());
        Next { input, offset, time: self.inputs[input].next_time(present) }
    }

    /// The input whose record has the lowest timestamp, unless something must be waited for.
    #[inline]
    pub(in crate::task) fn choose_input(&mut self) -> Option<usize> {
        (self.idle_deadline, self.env.time.blocked) = (None, false);
        let heads = || {
            let inputs = self.inputs.iter().enumerate();
            inputs.filter_map(|(index, input)| Some((input.head_timestamp()?, index)))
        };
        let (lowest, mut chosen) = heads().min()?;
        // A record with a wrong, future timestamp is ordered by its partition time. Otherwise it would
        // block its input until the other inputs' whole backlog was processed.
        if self.inputs.len() > 1 && lowest < self.env.now - RECENT {
            let place = |(head, index): (Timestamp, usize)| {
                let before = self.inputs[index].position().partition_time;
                (before.filter(|_| self.env.is_misdated(head)).unwrap_or(head), index)
            };
            chosen = heads().map(place).min()?.1;
        }
        let Some(max_idle) = self.env.settings.max_idle else { return Some(chosen) };
        if self.env.time.follows_looks {
            chosen = self.unfinished_table(chosen).unwrap_or(chosen);
            self.env.time.blocked = self.awaits_look(chosen);
        }
        let waits = self.inputs.len() > 1 && self.awaits_records(max_idle);
        (!waits && !self.env.time.blocked).then_some(chosen)
    }

    /// The input of a table that has to be read before the next record of `input` is joined to it. Several
    /// tasks write that table, so earlier rows may still follow its next record.
    #[inline]
    fn unfinished_table(&self, input: usize) -> Option<usize> {
        self.inputs[input].upstream.tables.iter().copied().find(|&index| {
            let table = &self.inputs[index];
            table.upstream.interleaved
                && table.upstream.awaited
                && table.head_timestamp().is_some()
                && !table.is_past(self.next_of(input), self.env.present())
        })
    }

    /// Whether the next record of `input` has to wait for a look.
    ///
    /// It waits if an input that has run out may have earlier records on their way. An old record that ends
    /// a silence also waits, for a look that shows it to be in order, so that its results come exactly as
    /// in Kafka Streams. A live record does not wait for that, since time has to be held for it in any
    /// case.
    #[inline]
    fn awaits_look(&self, input: usize) -> bool {
        let (next, present) = (self.next_of(input), self.env.present());
        let is_undecided = !(self.env.time.held || self.env.time.is_beside_old_version)
            && self.inputs[input].upstream.is_undecided(next.offset)
            && next.time <= present - PRODUCER_SLACK;
        let may_have_earlier = |other: &Input| {
            other.head_timestamp().is_none()
                && other.upstream.awaited
                && !other.is_past(next, present)
        };
        is_undecided || self.inputs.iter().any(may_have_earlier)
    }

    /// Whether an input has records on the broker, or has yet to be idle for `max_idle`.
    #[inline]
    fn awaits_records(&mut self, max_idle: Duration) -> bool {
        let mut lagging = false;
        for input in &mut self.inputs {
            match input.wait(max_idle, self.env.now) {
                Wait::No => {}
                Wait::Until(deadline) => {
                    self.idle_deadline = self.idle_deadline.max(Some(deadline))
                }
                Wait::ForFetch => lagging = true,
            }
        }
        lagging || self.idle_deadline.is_some()
    }

    /// Whether time can follow the input's next record, as it would in Kafka Streams.
    #[inline]
    pub(super) fn is_in_order(&self, input: usize) -> bool {
        let (next, present) = (self.next_of(input), self.env.present());
        let own = &self.inputs[input].upstream;
        let stretch = own.in_order_from(next.offset);
        (!own.interleaved || stretch.is_some_and(|it| next.time <= it.limit))
            && (self.inputs.iter().enumerate())
                .all(|(index, other)| index == input || other.allows(next, present))
    }
}
