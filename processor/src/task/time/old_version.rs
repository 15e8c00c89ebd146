//! Keeps a task's commits fit for an old version of Millbeck, which can take the task over at any moment of
//! a rolling upgrade.
//!
//! An *old version* is one without watermarks. It expires a store's rows by the highest timestamp written,
//! and takes it that all results up to that timestamp were emitted before the commit. So it would lose the
//! final results of windows that a watermark or the wall clock was still keeping open, and the rest of any
//! work that was being done in slices.
//!
//! While such a version is in the group, the task therefore keeps time as that version does:
//!
//! - No watermark holds time back, and nor does a buffer upstream.
//! - A timestamp that is ahead of the wall clock by no more than `CLOCK_TOLERANCE` moves time at once.
//! - The built-in operators finish their deferred work before a commit.

use crate::plan::Conduct;
use crate::punctuation::{Call, Punctuator};
use crate::task::Task;

impl Task {
    /// Tells the task whether an instance of a version without watermarks is in the group.
    #[inline]
    pub fn set_beside_old_version(&mut self, is_beside: bool) {
        let time = &mut self.env.time;
        time.due |= std::mem::replace(&mut time.is_beside_old_version, is_beside) != is_beside;
    }

    /// Takes the next deferred callback that has to run before the task can commit.
    pub(in crate::task) fn take_deferred_before_commit(&mut self) -> Option<Call> {
        let must_finish = self.env.time.is_beside_old_version && !self.has_calls();
        // A user's processor could always be interrupted by a commit, and may count on that.
        let is_deferred = |call: &Call| {
            call.punctuator == Punctuator::DEFERRED
                && self.graph.nodes[call.node].timing.conduct != Conduct::Unknown
        };
        must_finish.then(|| self.env.timetable.take_repeat_if(is_deferred))?
    }
}
