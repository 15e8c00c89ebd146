//! Decides when a task's keyed timers are due. `store::timers` fires them.
//!
//! A timer is a row of a store with a due time. The store's `timers_from` is a lower bound on those times, so
//! finding that none is due takes no scan. Firing is queued as a punctuator `Call`, which runs before the
//! next record.

use millbeck_core::Timestamp;

use crate::punctuation::{Call, Clock, TimerStore};
use crate::task::Task;

impl Task {
    #[inline]
    pub(in crate::task) fn has_timers(&self) -> bool {
        !self.env.timetable.timer_stores.is_empty()
    }

    /// Queues the firing of the timers that `input`'s next record would make due, so that the record cannot
    /// cancel a timer that it has missed. Returns whether there are any.
    pub(in crate::task) fn queue_timers_before(&mut self, input: usize) -> bool {
        let moves_time = |&next: &Timestamp| !self.env.time.held && next <= self.env.present();
        let next = self.inputs[input].head_timestamp().filter(moves_time);
        self.queue_timers(Clock::Stream, self.env.stream_time.max(next))
    }

    /// Queues the firing of the timers that are due when `clock` shows `time`. Returns whether there are any.
    pub(in crate::task) fn queue_timers(&mut self, clock: Clock, time: Option<Timestamp>) -> bool {
        let mut any = false;
        for index in 0..self.env.timetable.timer_stores.len() {
            let TimerStore { store, clock: own, node, punctuator } =
                self.env.timetable.timer_stores[index];
            let time = match clock {
                _ if own != clock => None,
                Clock::Stream => self.stream_time_at(node, time),
                Clock::Wall => time,
            };
            // `MAX` stands for a store with no timers.
            let from = self.env.state.stores[store].timers_from();
            let mut due = time.filter(|&time| from <= time && from < Timestamp::MAX);
            if own == clock && self.env.tools.overdue_timers.has_any(store) {
                // The call's time is the timestamp of its writes, so it must be valid even if the task has none yet.
                due = time.max(Some(Timestamp::EPOCH));
            }
            if let Some(time) = due {
                self.env.timetable.put_off(Call { punctuator, node, time });
                any = true;
            }
        }
        any
    }

    /// How far stream time has got at a node. It lags behind the task's `time` while earlier records are in
    /// async calls or buffers upstream. It is unknown while the buffers have yet to be asked what they hold,
    /// and while calls are in flight that may have come from a buffer.
    fn stream_time_at(&self, node: usize, time: Option<Timestamp>) -> Option<Timestamp> {
        let env = &self.env;
        let in_flight = env.pipeline.oldest_time().filter(|_| self.graph.nodes[node].stage > 0);
        if (env.time.due || in_flight.is_some()) && env.time.behind_buffers.contains(&node) {
            return None;
        }
        Some(in_flight.unwrap_or(time)?.min(env.time.nodes[node].watermark))
    }

    /// The wall-clock time before which no timer on that clock is due.
    pub(super) fn next_wall_clock_timer(&self) -> Option<Timestamp> {
        let stores = self.env.timetable.timer_stores.iter().filter(|it| it.clock == Clock::Wall);
        let earliest = stores.map(|it| self.env.state.stores[it.store].timers_from()).min();
        earliest.filter(|&due| due < Timestamp::MAX).map(|due| due.max(Timestamp::EPOCH))
    }
}
