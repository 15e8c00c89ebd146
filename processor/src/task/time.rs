//! What the clocks make a task do: punctuate, and sweep for expired keys.

use millbeck_core::Timestamp;
use millbeck_stores::Now;

use super::flow::{Env, Halted};
use super::input::Input;
use super::{Failure, Task};
use crate::punctuation::{Call, Clock};

impl Task {
    /// Sets the wall clock, runs the punctuators that are due, and sweeps a little for expired keys.
    pub fn advance_to(&mut self, now: Timestamp) -> Result<(), Failure> {
        self.env.now = now;
        self.env.serde_retry.take_if(|due| *due <= now);
        self.env.caught_up = !self.has_calls() && self.inputs.iter().all(Input::is_caught_up);
        self.run(|task| {
            task.punctuate(Clock::Stream)?;
            task.punctuate(Clock::Wall)?;
            task.sweep().map(drop)
        })
    }

    /// When, with no new input, the task next has something to do.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let sweeps = self.env.state.stores.iter().map(|store| store.next_sweep());
        let own =
            [self.env.timetable.next_due(Clock::Wall), self.idle_deadline, self.env.serde_retry];
        sweeps.chain(own).flatten().min()
    }

    /// The task's stream time and wall clock.
    pub fn clocks(&self) -> Now {
        self.env.clocks()
    }

    /// Whether a call has been put off until before the next record.
    pub fn is_unfinished(&self) -> bool {
        self.env.timetable.has_repeats()
    }

    /// Skips the stream-time ticks that an earlier run has dealt with. If no memo is left for that,
    /// the last tick comes again, as it does in Java.
    pub(super) fn resume_ticks(&mut self) {
        let Env { timetable, memos, .. } = &mut self.env;
        self.ticked =
            timetable.next_due(Clock::Stream).and_then(|_| memos.claim("millbeck.ticked").ok());
        if let Some(ticked) = self.ticked.and_then(|memo| memos.get(memo)) {
            timetable.take_due(Clock::Stream, Timestamp::from_millis(ticked));
        }
    }

    pub(super) fn note_ticks(&mut self) {
        let Env { timetable, memos, stream_time, .. } = &mut self.env;
        if let (Some(memo), Some(now)) = (self.ticked, *stream_time)
            && !timetable.has_repeats()
            && timetable.next_due(Clock::Stream).is_none_or(|due| due > now)
        {
            memos.set(memo, now.as_millis());
        }
    }

    pub(super) fn repeat(&mut self, call: Call) -> Result<(), Halted> {
        self.call(call)?;
        self.env.timetable.skip_missed(call.punctuator, self.env.now);
        self.punctuate(Clock::Stream)
    }

    #[inline]
    pub(super) fn punctuate(&mut self, clock: Clock) -> Result<(), Halted> {
        let time = if clock == Clock::Stream { self.env.stream_time } else { Some(self.env.now) };
        let (Some(time), Some(due)) = (time, self.env.timetable.next_due(clock)) else {
            return Ok(());
        };
        if due <= time && !self.env.timetable.has_repeats() {
            for call in self.env.timetable.take_due(clock, time) {
                if clock == Clock::Stream && self.hold_tick(call) {
                    continue;
                }
                if self.env.timetable.has_repeats() {
                    self.env.timetable.put_off(call);
                } else {
                    self.call(call)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn call(&mut self, call: Call) -> Result<(), Halted> {
        self.env.forget_record();
        let punctuate = |task: &mut Self| {
            let (step, mut flow) = task.enter(call.node);
            step.punctuate(&mut flow, call)?;
            task.deliver_changes(false)
        };
        if self.graph.nodes[call.node].exit_stage() > 0 {
            self.held_back(punctuate)
        } else {
            punctuate(self)
        }
    }

    /// One slice for each store that is due, and tells whether any was.
    pub(super) fn sweep(&mut self) -> Result<bool, Halted> {
        let (now, mut swept) = (self.held_back(|task| task.env.clocks()), false);
        for store in &mut self.env.state.stores {
            swept |= store.sweep(now).map_err(|error| {
                self.env.failure = Some(error.in_task(self.env.task).into());
                Halted
            })?;
        }
        self.env.forget_record();
        self.deliver_changes(false)?;
        Ok(swept)
    }
}
