//! The work that a task does for event time between its records. The clocks themselves are in `flow::time`.
//!
//! Everything that acts on time reads an [`EventClock`]: the highest timestamp that has reached it, but no
//! later than its node's watermark. A task that takes its records in the order of their source partitions
//! needs no watermark, and behaves as in Kafka Streams. Any other task has to learn how far the writers of
//! its inputs have got, or a fast writer would make a slow writer's records late.
//!
//! These modules use the following words:
//!
//! - A *watermark* is the event time that every input is known to have reached. A task's time is *held*
//!   while a watermark limits it.
//! - A *writer* is a task that writes a repartition topic, through a *timed sink*. An input is
//!   *interleaved* if several tasks write it, or write a topic upstream of it.
//! - A *look* is the runtime's check, at the broker, of partitions' end offsets and of the writers'
//!   commits. It yields one [`InputLook`] for each input, which `task::upstream` keeps.
//! - An input is *complete* for a moment once the task has read from it everything that stems from the
//!   records which the application's source topics held at that moment.
//! - A *hold* is the earliest timestamp that still waits in a buffer upstream. Time must not pass it.
//! - A *sighting* notes the task's input offsets and the highest timestamp that it had seen by then.
//!
//! | Module | Its job |
//! |---|---|
//! | [`order`] | Which input is next, and whether its record is in order |
//! | [`watermarks`] | Carries the inputs' watermarks from node to node |
//! | [`report`] | What a task commits about time, for its next run and for its readers |
//! | [`floors`] | Keeps the times that its keys had in their old tasks, after a rescale |
//! | [`punctuate`] | Punctuators, and the sweep for expired keys |
//! | [`timers`] | When keyed timers are due |
//! | [`old_version`] | What changes while a version without watermarks is in the group |

mod floors;
mod old_version;
mod order;
mod punctuate;
mod report;
mod timers;
mod watermarks;

use millbeck_core::{Timestamp, TopicPartition};
use millbeck_stores::Now;

pub use self::report::{TimeReport, WriterProgress, with_more_memos};
use super::Task;
use super::input::Input;
use super::upstream::InputLook;
use crate::flow::Failure;
use crate::flow::time::clock::EventClock;
use crate::punctuation::Clock;

/// How soon a task needs a *look*: the runtime's check, at the broker, of how far the writers of the task's
/// inputs have got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LookWanted {
    /// Nothing waits for a look.
    #[default]
    No,
    /// The task's event time is waiting for a look.
    Soon,
    /// The task's next record is waiting for a look.
    Now,
}

/// Where a task's time stands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TimeStatus {
    /// The task's stream time.
    pub time: Option<Timestamp>,
    /// The input partition that holds stream time back, if any does.
    pub held_by: Option<TopicPartition>,
}

impl Task {
    /// Sets the wall clock, runs the punctuators that are due, and sweeps a little for expired keys.
    pub fn advance_to(&mut self, now: Timestamp) -> Result<(), Failure> {
        self.set_wall_clock(now);
        self.env.serde_retry.take_if(|due| *due <= now);
        self.env.caught_up = !self.has_calls() && self.inputs.iter().all(Input::is_caught_up);
        if self.env.time.all_clocks().any(|clock| clock.next_date().is_some_and(|it| it <= now)) {
            self.env.hold_time();
        }
        // With no looks, the wall clock alone tells how long the input has been idle.
        self.env.time.due |= !self.env.settings.has_looks && self.env.time.has_idle_clock();
        self.run(|task| {
            task.punctuate(Clock::Stream)?;
            task.punctuate(Clock::Wall)?;
            task.sweep().map(drop)
        })
    }

    pub(super) fn set_wall_clock(&mut self, now: Timestamp) {
        self.env.now = now;
        let present = self.env.present();
        self.env.state.stores.iter_mut().for_each(|store| store.bounds_mut().present = present);
    }

    /// When, with no new input and no look, the task next has something to do.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let sweeps = self.env.state.stores.iter().map(|store| store.next_sweep());
        let clocks = self.env.time.all_clocks().flat_map(|clock| {
            [clock.next_date(), clock.idle_from().filter(|&from| from > self.env.now)]
        });
        let own =
            [self.env.timetable.next_due(Clock::Wall), self.idle_deadline, self.env.serde_retry];
        sweeps.chain(clocks).chain(own).chain([self.next_wall_clock_timer()]).flatten().min()
    }

    /// The task's stream time and wall clock.
    pub fn clocks(&self) -> Now {
        self.env.clocks()
    }

    /// Whether the task may ever want a look. The answer is valid only after `init`.
    pub fn uses_looks(&self) -> bool {
        self.env.time.follows_looks || self.env.time.has_idle_clock()
    }

    /// How soon the task needs the next look.
    pub fn look_wanted(&self) -> LookWanted {
        let time = &self.env.time;
        let is_idle = |clock: &EventClock| clock.idle_from().is_some_and(|it| it <= self.env.now);
        let in_flux = time.follows_looks && self.inputs.iter().any(|it| it.upstream.is_in_flux());
        if time.blocked {
            LookWanted::Now
        } else if time.held || in_flux || time.all_clocks().any(is_idle) {
            LookWanted::Soon
        } else {
            LookWanted::No
        }
    }

    /// Takes what a look has found: one finding for each input, in their order.
    pub fn take_look(&mut self, look: &[InputLook]) {
        for (input, found) in self.inputs.iter_mut().zip(look) {
            let position = input.position().offset;
            input.upstream.take(found.clone(), position);
        }
        self.note_sighting();
        self.env.time.due = true;
    }

    /// The task's stream time, and the input that holds it back.
    pub fn time_status(&self) -> TimeStatus {
        let inputs = self.inputs.iter().zip(&self.env.partitions);
        let backlog = inputs.filter(|(input, _)| !input.is_caught_up());
        let slowest = backlog.min_by_key(|(input, _)| input.position().partition_time);
        let held_by = self.held_by().or(slowest.map(|(_, partition)| partition));
        TimeStatus { time: self.env.time.stream.time(), held_by: held_by.cloned() }
    }
}
