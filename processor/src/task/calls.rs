//! The methods with which a task drives its pipeline (see `flow::pipeline`). They poll the async
//! calls, and deliver the results, records and ticks that were waiting for those calls.
//!
//! A *call* is an async node's future for one record, but the type `Call` is one run of a punctuator. A
//! *tick* is such a run that has come due. The *pipeline* queues the calls and all that must not overtake
//! them. A node's *stage* counts the async nodes upstream of it.

use std::mem;
use std::sync::PoisonError;
use std::task::{Context, Poll};

use super::Task;
use crate::flow::pipeline::{Entry, Job};
use crate::flow::{Failure, Flow, Halted};
use crate::punctuation::{Call, Clock};

impl Task {
    /// Whether the task has an async node.
    pub fn makes_calls(&self) -> bool {
        self.graph.makes_calls()
    }

    /// Whether any async call is in flight, or anything in the pipeline has yet to be delivered.
    #[inline]
    pub fn has_calls(&self) -> bool {
        !self.env.pipeline.is_empty()
    }

    /// Whether the pipeline has room for more input.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.env.pipeline.has_room()
    }

    /// The size of the input records that wait in the pipeline.
    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.env.pipeline.bytes()
    }

    /// Polls the async calls, and lends them the task's stores meanwhile. It is ready when there is
    /// something to [`release`](Self::release).
    pub fn poll_calls(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.has_calls() {
            return Poll::Pending;
        }
        let (env, loan) =
            (&mut self.env, || self.loan.lock().unwrap_or_else(PoisonError::into_inner));
        {
            let mut loan = loan();
            (loan.state, loan.now) = (Some(mem::take(&mut env.state)), env.now);
        }
        let nodes = self.graph.nodes.iter().enumerate();
        let calling = nodes.filter_map(|(index, node)| node.calls.map(|_| index));
        env.stopwatch.share_among(calling, || env.pipeline.poll(cx));
        let mut loan = loan();
        env.state = loan.state.take().unwrap_or_default();
        env.tools.overdue_timers.append(&mut loan.tools.overdue_timers);
        if let Some(fault) = loan.tools.fault.take() {
            env.failure.get_or_insert(Failure::of_store(fault.in_task(env.task)));
        }
        if env.failure.is_some() || env.pipeline.has_due() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Delivers one result, record or tick whose turn in the pipeline has come, and takes no input. Returns
    /// whether there was any.
    pub fn release(&mut self) -> Result<bool, Failure> {
        self.run(Self::release_one)
    }

    /// The work of `release`. It runs at the stream time, and for the input record, with which the entry was
    /// queued.
    pub(super) fn release_one(&mut self) -> Result<bool, Halted> {
        if !self.env.pipeline.has_due() {
            return Ok(false);
        }
        self.queue_timers(Clock::Stream, self.env.stream_time);
        // Deferred callbacks run before a node's next record. For a node downstream of async calls, the
        // entry that is about to be released is that next record, so its callbacks go first.
        let (nodes, pipeline) = (&self.graph.nodes, &self.env.pipeline);
        let first = |call: &Call| nodes[call.node].stage > 0 && pipeline.has_room_at(call.node);
        if let Some(call) = self.env.timetable.take_repeat_if(first) {
            return self.repeat(call).map(|()| true);
        }
        let Some((node, stage, scene, delivery, is_tick)) = self.env.pipeline.take_due() else {
            return Ok(true);
        };
        let latest = mem::replace(&mut self.env.stream_time, scene.stream_time);
        (self.env.origin, self.env.provenance, self.env.stage) =
            (scene.origin, scene.provenance, stage);
        self.env.tools.floors.key_hash = scene.key_hash;
        let _span = self.env.provenance.span.clone().map(tracing::Span::entered);
        self.env.sample_held_up();
        let deliver = |task: &mut Self| {
            let (step, mut flow) = Flow::enter(&task.graph, node, &mut task.steps, &mut task.env);
            delivery(step, &mut flow).and_then(|()| task.deliver_changes(false))
        };
        let delivered =
            if is_tick { deliver(self) } else { self.as_one_record(node, deliver).map(drop) };
        self.env.note_buffers_changed();
        self.env.stream_time = latest;
        self.queue_timers(Clock::Stream, latest);
        delivered.map(|()| true)
    }

    /// Queues a stream-time tick behind the async calls upstream of it. Returns `false`, and queues
    /// nothing, if there are none to wait for.
    pub(super) fn hold_tick(&mut self, call: Call) -> bool {
        let stage = self.graph.nodes[call.node].exit_stage();
        let Some(queue) = self.env.pipeline.obstacle(0, stage) else { return false };
        self.env.forget_record();
        let job = Job::Tick(Box::new(move |step, flow| step.punctuate(flow, call)));
        self.env
            .pipeline
            .push(queue, Entry { node: call.node, stage, scene: self.env.scene(), job });
        true
    }

    /// Runs `work` at the stream time of the oldest call in flight.
    pub(super) fn held_back<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let latest = self.env.stream_time;
        self.env.stream_time = self.env.pipeline.oldest_time().unwrap_or(latest);
        let done = work(self);
        self.env.stream_time = latest;
        done
    }
}
