//! The commit protocol, as seen by the actor that runs one task. `commit_state` has the state machine.
//!
//! The *committer*, which owns the producer, starts a commit by sending each task a *barrier*. The task
//! *seals* its batch: it hands over its output, changed keys and offsets. A task that cannot seal yet *sits
//! out* that commit. When the commit succeeds, the actor makes the stores' sealed writes committed, and
//! advances each store's *mark*: the offset in its changelog or source topic that its data reflects.

use millbeck_core::{Timestamp, TopicPartition};
use millbeck_processor::task::{Failure, Position};
use millbeck_stores::{Log, TaskState};

use tokio::time::Instant;

use super::Actor;
use super::commit_state::WithCalls;
use crate::base::pace::Pace;
use crate::cluster::Ends;
use crate::commit::committer::ToCommitter;
use crate::observe::meters;
use crate::state::local_state;

/// How many rows a record cache releases, or a store marks as committed, before the actor may yield.
const SLICE_ROWS: usize = 2000;

/// What the actor needs of a sealed batch once that has been committed.
pub(super) struct Sealed {
    at: Timestamp,
    positions: Vec<(TopicPartition, Position)>,
    caught_up: Vec<TopicPartition>,
    unfinished: bool,
}

impl Actor {
    /// Asks for a commit or starts a checkpoint, if memory or a processor calls for one.
    pub(super) fn relieve_pressure(&mut self) {
        let is_under_pressure = || {
            self.task.commit_requested()
                || self.budget.wants_commit(self.task.state())
                || (self.holds_output && self.task.output_bytes() * 2 >= self.budget.output_bytes)
        };
        if self.commit.asks_for_commit(self.task.has_calls(), is_under_pressure, Instant::now) {
            self.outbox.push_back(ToCommitter::CommitWanted);
        }
        self.checkpoints.start_if_due(self.task.state_mut());
    }

    /// Makes `drain` wait if the task has deferred work, which offsets do not show. Returns whether it has
    /// any.
    pub(super) fn note_unfinished(&mut self) -> bool {
        if self.task.is_unfinished() {
            self.unfinished = Some(self.resources.context.unfinished.clone());
        }
        self.task.is_unfinished()
    }

    /// Makes the task's next commit its last. Async calls get a third of `close.timeout.ms` to end.
    pub(super) fn finish(&mut self) {
        self.commit.finish(Instant::now() + self.resources.context.app.config.close_timeout / 3);
    }

    pub(super) fn meet_barrier(&mut self, last: bool) {
        self.commit.meet_barrier(Instant::now());
        if last {
            self.finish();
        }
    }

    /// Joins an early commit, or sits it out. An early commit only tells the readers of a repartition
    /// topic how far event time has got. It must not make a record cache emit extra results, or keep
    /// input waiting for async calls much of the time.
    pub(super) fn meet_early_barrier(&mut self) {
        let is_too_soon =
            self.task.has_calls() && !self.commit.may_wait_for_early_commit(Instant::now());
        if self.task.has_cached_results() || is_too_soon {
            self.outbox.push_back(ToCommitter::Sealed { task: self.id, batch: None, last: false });
        } else {
            self.meet_barrier(false);
        }
    }

    /// At a barrier, takes the next step towards sealing the task's batch and handing it to the committer.
    pub(super) fn answer_barrier(&mut self) -> Result<(), Failure> {
        if !self.commit.is_at_barrier()
            || (!self.task.has_calls()
                && self.commit.may_release_a_slice()
                && !self.task.release_caches(SLICE_ROWS)?)
        {
            return Ok(());
        }
        let batch = self.task.seal()?;
        let last = match &batch {
            Some(batch) => {
                let sealed = Sealed {
                    at: self.resources.context.app.now(),
                    positions: batch.positions.clone(),
                    caught_up: self.task.caught_up_inputs().cloned().collect(),
                    unfinished: self.note_unfinished(),
                };
                self.commit.seal(sealed, Instant::now())
            }
            None => match self.commit.has_calls_left(Instant::now()) {
                WithCalls::Waits => return Ok(()),
                WithCalls::SitsOut => false,
                WithCalls::GivesUp => {
                    tracing::warn!(
                        "dropping calls that have not ended; their records will be processed again"
                    );
                    true
                }
            },
        };
        self.outbox.push_back(ToCommitter::Sealed { task: self.id, batch, last });
        Ok(())
    }

    /// Marks the stores' sealed rows as committed, a slice at a time, so as not to block the tokio
    /// worker.
    pub(super) async fn commit_in_turns(state: &mut TaskState, pace: &Pace) {
        for store in &mut state.stores {
            let mut more = true;
            while more {
                let turn = pace.turn().await;
                more = store.commit_rows(SLICE_ROWS);
                turn.end().await;
            }
        }
    }

    /// Applies a successful commit to the task. `ends` has the changelogs' new end offsets, or is `None` if
    /// the task had nothing new and was left out of the request to the broker.
    pub(super) fn committed(&mut self, ends: Option<&Ends>) {
        let Some(Sealed { at, positions, caught_up, unfinished }) = self.commit.committed() else {
            return;
        };
        for ((_, committed), (_, position)) in self.inputs.iter_mut().zip(&positions) {
            let moved = std::mem::replace(committed, position.offset) != position.offset;
            if let Some(newest) = position.partition_time.filter(|_| moved) {
                meters::note_latency(
                    self.resources.context.app.config.application_id(),
                    self.resources.context.app.now().since(newest),
                );
            }
        }
        self.unfinished.take_if(|_| !unfinished);
        for store in &mut self.task.state_mut().stores {
            store.commit();
            // Advance the store's mark only if the broker accepted a commit, which proves that no other
            // instance has written the changelog meanwhile.
            let Some(ends) = ends else { continue };
            let (position, current) = match &store.spec().log {
                Log::Changelog(changelog) => (ends.get(changelog).copied(), true),
                Log::Source(source) => {
                    let input = positions.iter().find(|(input, _)| input == source);
                    (input.map(|(_, position)| position.in_log()), caught_up.contains(source))
                }
                Log::None | Log::Global(_) => continue,
            };
            store.advance_mark(0, position, current.then_some(at));
        }
        if ends.is_some() {
            local_state::note(&self.resources.context.stores, self.id, self.task.state(), true);
        }
    }
}
