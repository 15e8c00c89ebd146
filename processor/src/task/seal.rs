//! Prepares a task's commits.
//!
//! A *commit batch* is a task's work between two commits. To *seal* a commit batch is to end it: the task
//! empties its record caches, and hands over its output, changelog records and input positions, which must
//! commit together.
//!
//! A store is *watched* if a processor has an `on_change` callback for it. A *memo* is a named number that is
//! committed in the offsets' metadata. The *pipeline* holds the async calls in flight and what waits behind
//! them.

use std::mem;

use millbeck_core::{Error, ErrorKind, TopicPartition};
use millbeck_stores::Logged;

use super::Task;
use super::input::{Input, Position};
use crate::flow::{Failure, Halted};
use crate::memos::Remembered;
use crate::output::TopicOutput;

/// An `on_change` callback that writes to a watched store causes another round of callbacks. After this
/// many rounds, the task assumes an endless loop and fails.
const MAX_CHANGE_ROUNDS: usize = 1000;

fn endless_changes() -> Error {
    Error::new(ErrorKind::Processing, "store changes keep causing further changes")
        .advise("Do not write to a store from its own `on_change` callback every time")
}

/// A sealed commit batch. Its contents must commit together with all output that was taken from the task
/// before.
pub struct CommitBatch {
    /// The output that had not been taken.
    pub output: Vec<TopicOutput>,
    /// The records for each changelog.
    pub changelogs: Vec<(TopicPartition, Logged)>,
    /// The position of every input, whether or not it has moved.
    pub positions: Vec<(TopicPartition, Position)>,
    /// The memos, which go into the metadata of each committed offset.
    pub memos: Remembered,
}

impl Task {
    /// The size of the output that has not been taken.
    #[inline]
    pub fn output_bytes(&self) -> usize {
        self.env.output.bytes()
    }

    /// Takes the output that the open commit batch has produced so far.
    pub fn take_output(&mut self) -> Vec<TopicOutput> {
        self.env.output.take()
    }

    /// Whether a processor has asked for a commit since the last seal.
    pub fn commit_requested(&self) -> bool {
        self.env.commit_requested
    }

    /// Whether the task writes a repartition topic whose readers' stream time waits for this task's
    /// commits.
    pub fn has_timed_readers(&self) -> bool {
        !self.graph.timing.feeds.is_empty()
    }

    /// Whether a commit now would make a record cache release results. Only the commit interval should
    /// cause that, or the cache would merge fewer updates than the user expects.
    pub fn has_cached_results(&self) -> bool {
        let mut nodes = self.graph.nodes.iter().zip(&self.steps);
        nodes.any(|(node, step)| {
            node.children().next().is_some() && step.is_caching(&self.env.state)
        })
    }

    /// Empties the record caches and ends the commit batch; the next begins at once. The stores must be told
    /// of the commit before the next seal.
    ///
    /// Returns `None` while the pipeline has async calls, because the input positions are already past
    /// those calls' records.
    pub fn seal(&mut self) -> Result<Option<CommitBatch>, Failure> {
        if !self.has_calls() {
            self.release_caches(usize::MAX)?;
        }
        if self.has_calls() {
            return Ok(None);
        }
        self.env.commit_requested = false;
        self.note_ticks();
        let time_memos = self.run(Self::report_time)?;
        let mut changelogs = Vec::new();
        for (store, plan) in self.env.state.stores.iter_mut().zip(&self.graph.stores) {
            let logged = Logged { after_others: plan.logged_last, ..store.seal() };
            let changelog = store.spec().changelog().filter(|_| !logged.is_empty());
            changelogs.extend(changelog.map(|changelog| (changelog.clone(), logged)));
        }
        let positions =
            self.env.partitions.iter().cloned().zip(self.inputs.iter().map(Input::position));
        let positions = positions.collect();
        let memos = self.env.memos.remembered(time_memos, self.time_hints());
        Ok(Some(CommitBatch { positions, memos, output: self.env.output.take(), changelogs }))
    }

    /// Runs `on_change` callbacks until no store has changes left. Record caches are emptied only when
    /// `committing`, and only as far as `release_allowance` permits.
    #[inline]
    pub(super) fn deliver_changes(&mut self, committing: bool) -> Result<(), Halted> {
        let mut rounds = 0;
        while let Some(store) =
            self.env.state.stores.iter().position(|store| store.has_changes(committing))
            && !(committing && self.env.release_allowance == 0)
        {
            rounds += 1;
            self.deliver_round(committing, (rounds > MAX_CHANGE_ROUNDS).then_some(store))?;
        }
        Ok(())
    }

    /// Lets each node run its `on_change` callbacks once. `endless` is a store whose changes never cease: the
    /// task fails at the first node that uses it.
    fn deliver_round(&mut self, committing: bool, endless: Option<usize>) -> Result<(), Halted> {
        for node in 0..self.steps.len() {
            let (step, mut flow) = self.enter(node);
            if flow.plan().own_stores().any(|own| Some(own) == endless) {
                return Err(flow.halt(endless_changes()));
            }
            step.deliver_changes(&mut flow, committing)?;
        }
        Ok(())
    }

    /// Makes the record caches release about `changes` changes, so that a long seal can be done in slices.
    /// Returns whether the caches are empty. Until they are, the task must be given no input and no new
    /// time.
    pub fn release_caches(&mut self, changes: usize) -> Result<bool, Failure> {
        self.run(|task| {
            task.env.stopwatch.start();
            // If the last slice spent its allowance, first deliver the changes that it left over.
            if mem::replace(&mut task.env.release_allowance, changes) == 0 {
                task.deliver_round(true, None)?;
            }
            task.deliver_changes(true)?;
            // Watermarks have waited for the caches to empty. Moving them on can produce results that fill
            // a cache further downstream, so repeat.
            while task.env.release_allowance > 0 {
                match task.take_deferred_before_commit() {
                    Some(call) => task.repeat(call)?,
                    None if task.is_time_due_at_commit() => task.carry_watermarks()?,
                    None => break,
                }
                task.deliver_changes(true)?;
            }
            Ok(task.env.release_allowance > 0)
        })
    }
}
