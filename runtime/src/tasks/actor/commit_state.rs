//! Where a task stands in a commit, as a state machine with no I/O.
//!
//! The committer, which owns the producer, sends each task a *barrier*. The task then takes no more input,
//! waits for its async *calls*, releases its record caches a *slice* of rows at a time, and *seals* what it
//! has done into a batch. The task works on while that batch is committed. If its calls take too long it
//! *sits out* this commit, and joins a later one. An *early commit* is an optional one, which only tells
//! the readers of a repartition topic how far event time has got.
//!
//! ```text
//! Working -> AtBarrier -> Sealed -> Working, or Stopped after its last commit
//!              ^    |
//!              |    +---> SatOut, or Stopped if it gives its calls up
//!              +------------+
//! ```

use std::time::Duration;

use tokio::time::Instant;

/// How long a commit waits for a task's async calls. At most a quarter of the shortest transaction
/// timeout.
const CALL_PATIENCE: Duration = Duration::from_millis(250);
/// After waiting for its calls at a barrier, a task works this many times as long before it will wait for
/// them at an early commit.
const WORK_PER_WAIT: u32 = 20;
/// After this many slices at one barrier, the record caches release the rest at once. A callback that
/// keeps refilling them is then reported as an error, instead of looping for ever.
const MOST_RELEASES: usize = 1000;

enum Phase<B> {
    Working,
    AtBarrier {
        /// When the task first stopped taking input for this batch.
        since: Instant,
        /// When the task sits the commit out, if its calls have not ended.
        deadline: Instant,
        /// How many slices the task's record caches have released so far.
        releases: usize,
    },
    /// The task has missed a commit. It takes no input until its calls have ended and it has sealed.
    SatOut {
        since: Instant,
    },
    /// The batch's commit is in flight.
    Sealed {
        batch: B,
        is_last: bool,
    },
    /// The task has stopped, and the outcome of its last commit is known.
    Stopped,
}

/// What a task whose calls have not ended does at a barrier.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum WithCalls {
    Waits,
    SitsOut,
    /// The task drops its calls and stops. Their records are processed again by the task's next owner.
    GivesUp,
}

/// One task's progress through its commits. `B` is what the actor has to remember of a sealed batch.
pub(super) struct CommitState<B> {
    phase: Phase<B>,
    /// Set once the task is to stop after its next commit. If its calls have not ended by this time, the
    /// task drops them and stops without that commit.
    give_up_at: Option<Instant>,
    has_asked_for_commit: bool,
    /// Before this time, a task with calls in flight sits an early commit out rather than wait for them.
    next_early_wait: Instant,
}

impl<B> CommitState<B> {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Working,
            give_up_at: None,
            has_asked_for_commit: false,
            next_early_wait: now,
        }
    }

    #[inline]
    pub fn takes_input(&self) -> bool {
        matches!(self.phase, Phase::Working | Phase::Sealed { .. }) && self.give_up_at.is_none()
    }

    pub fn is_at_barrier(&self) -> bool {
        matches!(self.phase, Phase::AtBarrier { .. })
    }

    pub fn is_releasing_caches(&self) -> bool {
        matches!(self.phase, Phase::AtBarrier { releases: 1.., .. })
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.phase, Phase::Sealed { .. })
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped)
    }

    pub fn is_finishing(&self) -> bool {
        self.give_up_at.is_some()
    }

    pub fn may_wait_for_early_commit(&self, now: Instant) -> bool {
        now >= self.next_early_wait
    }

    /// When the actor must look at this state again, even if nothing else happens.
    pub fn alarm(&self, has_calls: bool) -> Option<Instant> {
        match self.phase {
            Phase::AtBarrier { deadline, .. } => Some(deadline),
            // These cannot ask for a commit, so an alarm that has passed would wake the actor without end.
            Phase::Sealed { .. } | Phase::Stopped => None,
            Phase::Working | Phase::SatOut { .. } => {
                self.give_up_at.filter(|_| has_calls && !self.has_asked_for_commit)
            }
        }
    }

    /// Makes the task's next commit its last. Only the first call sets `give_up_at`.
    pub fn finish(&mut self, give_up_at: Instant) {
        self.give_up_at.get_or_insert(give_up_at);
    }

    /// Whether to ask the committer for a commit now. Returns `true` at most once between two answers to
    /// a barrier.
    pub fn asks_for_commit(
        &mut self,
        has_calls: bool,
        is_under_pressure: impl FnOnce() -> bool,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        let asks = match self.phase {
            _ if self.has_asked_for_commit => false,
            Phase::Working if self.give_up_at.is_none() => is_under_pressure(),
            Phase::Working | Phase::SatOut { .. } => !has_calls || self.gives_up(now()),
            Phase::AtBarrier { .. } | Phase::Sealed { .. } | Phase::Stopped => false,
        };
        self.has_asked_for_commit |= asks;
        asks
    }

    fn gives_up(&self, now: Instant) -> bool {
        self.give_up_at.is_some_and(|at| at <= now)
    }

    /// Enters `AtBarrier`. A task that has already stopped taking input gets no more time for its calls,
    /// so calls that delayed one commit do not delay the next. The committer sends no barrier while the
    /// task has a batch in flight.
    pub fn meet_barrier(&mut self, now: Instant) {
        let patience = if self.takes_input() { CALL_PATIENCE } else { Duration::ZERO };
        let since = if let Phase::SatOut { since } = self.phase { since } else { now };
        self.phase = Phase::AtBarrier { since, deadline: now + patience, releases: 0 };
    }

    /// Counts one more slice released from the record caches. Returns `false` beyond `MOST_RELEASES`.
    pub fn may_release_a_slice(&mut self) -> bool {
        let Phase::AtBarrier { releases, .. } = &mut self.phase else { return false };
        *releases += 1;
        *releases <= MOST_RELEASES
    }

    /// Enters `Sealed`, and returns whether the batch is the task's last.
    pub fn seal(&mut self, batch: B, now: Instant) -> bool {
        if let Phase::AtBarrier { since, .. } = self.phase {
            self.next_early_wait = now + (now - since) * WORK_PER_WAIT;
        }
        (self.phase, self.has_asked_for_commit) =
            (Phase::Sealed { batch, is_last: self.is_finishing() }, false);
        self.is_finishing()
    }

    /// Decides what a task does at a barrier when its calls keep it from sealing.
    pub fn has_calls_left(&mut self, now: Instant) -> WithCalls {
        let gives_up = self.gives_up(now);
        let Phase::AtBarrier { since, deadline, releases } = &mut self.phase else {
            return WithCalls::Waits;
        };
        *releases = 0;
        if now < *deadline {
            return WithCalls::Waits;
        }
        self.phase = if gives_up { Phase::Stopped } else { Phase::SatOut { since: *since } };
        self.has_asked_for_commit = false;
        if gives_up { WithCalls::GivesUp } else { WithCalls::SitsOut }
    }

    /// Notes that the commit has succeeded. Returns the batch that was in flight, if there was one.
    pub fn committed(&mut self) -> Option<B> {
        match std::mem::replace(&mut self.phase, Phase::Working) {
            Phase::Sealed { batch, is_last } => {
                self.phase = if is_last { Phase::Stopped } else { Phase::Working };
                Some(batch)
            }
            other => {
                self.phase = other;
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOMENT: Duration = Duration::from_millis(1);

    fn asks(state: &mut CommitState<u8>, has_calls: bool, now: Instant) -> bool {
        state.asks_for_commit(has_calls, || true, || now)
    }

    #[test]
    fn a_task_works_on_while_its_batch_is_committed() {
        let now = Instant::now();
        let mut state = CommitState::new(now);
        assert_eq!([(); 2].map(|()| asks(&mut state, false, now)), [true, false]);
        state.meet_barrier(now);
        assert!(!state.takes_input());
        assert!(!state.seal(7, now) && state.takes_input() && !asks(&mut state, false, now));
        assert_eq!([state.committed(), state.committed()], [Some(7), None]);
        assert!(asks(&mut state, false, now));
    }

    #[test]
    fn slow_calls_hold_up_one_commit_and_not_the_next() {
        let (start, late) = (Instant::now(), |start| start + CALL_PATIENCE);
        let mut state = CommitState::new(start);
        state.meet_barrier(start);
        assert_eq!(state.alarm(true), Some(late(start)));
        assert_eq!(
            [start, late(start)].map(|now| state.has_calls_left(now)),
            [WithCalls::Waits, WithCalls::SitsOut]
        );
        state.meet_barrier(late(start));
        assert_eq!(state.has_calls_left(late(start)), WithCalls::SitsOut);
        assert!(!state.takes_input());
        assert_eq!(
            [true, false].map(|has_calls| asks(&mut state, has_calls, late(start))),
            [false, true]
        );

        state.meet_barrier(late(start));
        state.seal(1, late(start));
        let rested = late(start) + CALL_PATIENCE * WORK_PER_WAIT;
        assert_eq!(
            [rested - MOMENT, rested].map(|now| state.may_wait_for_early_commit(now)),
            [false, true]
        );
    }

    #[test]
    fn a_task_stops_after_a_commit_that_was_sealed_once_it_was_finishing() {
        let now = Instant::now();
        let mut state = CommitState::new(now);
        state.meet_barrier(now);
        state.seal(1, now);
        state.finish(now + CALL_PATIENCE);
        assert!(state.committed().is_some() && !state.is_stopped() && !state.takes_input());
        state.meet_barrier(now);
        assert!(state.seal(2, now) && state.committed().is_some() && state.is_stopped());
    }

    #[test]
    fn a_finishing_task_sleeps_through_a_commit_that_outlasts_its_time_for_calls() {
        let now = Instant::now();
        let mut state = CommitState::new(now);
        state.meet_barrier(now);
        state.seal(1, now);
        state.finish(now);
        assert_eq!((asks(&mut state, true, now), state.alarm(true)), (false, None));
        state.committed();
        assert_eq!(state.alarm(true), Some(now));
        assert_eq!((asks(&mut state, true, now), state.alarm(true)), (true, None));
    }

    #[test]
    fn a_finishing_task_gives_up_calls_that_do_not_end() {
        let (now, later) = (Instant::now(), |now| now + MOMENT);
        let mut state = CommitState::new(now);
        state.finish(later(now));
        assert_eq!(state.alarm(true), Some(later(now)));
        assert_eq!([now, later(now)].map(|now| asks(&mut state, true, now)), [false, true]);
        state.meet_barrier(later(now));
        assert_eq!(
            (state.has_calls_left(later(now)), state.is_stopped()),
            (WithCalls::GivesUp, true)
        );
    }
}
