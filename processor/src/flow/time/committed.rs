//! Starts a clock from what was committed for it. Times are committed as *memos*: named numbers in the
//! metadata of the task's offsets. `task::time::report` writes them, and `docs/formats.md` lists them.
//!
//! A *clock* is an operator's or a sink's event time. A *watermark* is the event time that every input is
//! known to have reached.

use std::time::Duration;

use anyhow::Result;
use millbeck_core::{CLOCK_TOLERANCE, Timestamp};

use super::clock::EventClock;
use super::{NodeClock, OperatorClock};
use crate::flow::Env;
use crate::memos::names::{Kind, short_name};

impl Env {
    /// Whether a time is so far ahead of the wall clock that it must come from a record with a wrong
    /// timestamp.
    #[inline]
    pub fn is_misdated(&self, time: Timestamp) -> bool {
        time > self.present() + CLOCK_TOLERANCE
    }

    /// The time in the memo `name`, unless it is missing, `MIN`, or far ahead of the wall clock.
    pub fn committed_time(&self, name: &str) -> Option<Timestamp> {
        let time = self.memos.found(name).map(Timestamp::from_millis);
        time.filter(|&time| time > Timestamp::MIN && !self.is_misdated(time))
    }

    /// Gives `node` a clock that is committed as the memo `name`, and starts it from what was committed.
    /// Fails if there is no room for the memo.
    pub fn add_clock(
        &mut self,
        node: usize,
        name: &str,
        idle: Option<Duration>,
    ) -> Result<OperatorClock> {
        let (memo, time) = (self.memos.claim(name)?, self.committed_time(name));
        let seen = time.max(self.committed_time(&short_name(Kind::Seen, name)));
        let mut clock = EventClock::resume(time, seen, idle, self.now);
        clock.was_misdated = time.is_none() && self.memos.get(memo).is_some();
        let by_node = &mut self.time.nodes[node].seen;
        *by_node = seen.map_or(*by_node, |seen| seen.max(*by_node));
        self.time.clocks.push(NodeClock { node, name: name.into(), memo, clock });
        Ok(OperatorClock(self.time.clocks.len() - 1))
    }
}
