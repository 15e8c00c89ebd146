//! Carries the inputs' watermarks through a task's nodes. A *watermark* is the event time that every input is
//! known to have reached.
//!
//! A watermark must not overtake the records that came before it. So a node passes a watermark on only when
//! it has forwarded the results that the watermark makes due, its record cache is empty, and the async calls
//! that were in flight have ended.
//!
//! - The task's time is *held* while a watermark limits it.
//! - A *hold* is the earliest timestamp that waits in a buffer upstream. Time must not pass it.
//! - A *look* is the runtime's check, at the broker, of how far the inputs' writers have got.
//! - An input is *complete* for a moment once the task has read from it all that stems from the records which
//!   the source topics held then.
//! - A *sighting* notes the task's input offsets and the highest timestamp seen by then. It is *cleared* once
//!   an input is complete for it, so that a silent writer does not stop time.
//! - A *mark* is a watermark on its way between nodes, with the last sighting that all inputs have cleared.

use millbeck_core::{Timestamp, TopicPartition, push_sample};

use crate::flow::pipeline::{Entry, Job};
use crate::flow::time::clock::Silence;
use crate::flow::time::marks::{Mark, Sighting};
use crate::flow::{Env, Halted};
use crate::plan::Conduct;
use crate::punctuation::{Call, Clock, Punctuator};
use crate::task::Task;
use crate::task::input::Input;

const MOST_SIGHTINGS: usize = 32;

impl Task {
    fn positions(&self) -> Vec<i64> {
        self.inputs.iter().map(|input| input.position().offset).collect()
    }

    /// Finds the nodes that close windows or fire timers downstream of a buffer or a record cache. It must run after the
    /// processors' `init`, in which they declare what they buffer.
    pub(in crate::task) fn find_nodes_behind_buffers(&mut self) {
        let mut is_behind = Vec::new();
        for (place, node) in self.graph.nodes.iter().enumerate() {
            let delays =
                |&it: &usize| is_behind[it] || self.steps[it].holds_results(&self.env.state);
            is_behind.push(node.timing.parents.iter().any(delays));
            let mut timers = self.env.timetable.timer_stores.iter();
            let has_timers = timers.any(|it| it.node == place && it.clock == Clock::Stream);
            if is_behind[place] && (has_timers || node.timing.conduct == Conduct::ClosesWindows) {
                self.env.time.behind_buffers.push(place);
                self.env.time.nodes[place].watermark = Timestamp::MIN;
                node.own_stores().for_each(|store| self.env.hold_expiry(store));
            }
        }
    }

    /// Adds a sighting of the present offsets, in place of the last one if the offsets have not moved.
    pub(super) fn note_sighting(&mut self) {
        let (positions, time) = (self.positions(), &mut self.env.time);
        let seen_by_nodes = time.nodes.iter().map(|node| node.seen).collect();
        if time.sightings.back().is_some_and(|last| last.positions == positions) {
            time.sightings.pop_back();
        }
        let sighting = Sighting { positions, seen: time.stream.seen(), seen_by_nodes };
        push_sample(&mut time.sightings, sighting, MOST_SIGHTINGS, Sighting::place);
    }

    /// Whether the watermarks have to be carried downstream before the next record.
    #[inline]
    pub(in crate::task) fn is_time_due(&mut self) -> bool {
        for input in &mut self.inputs {
            let position = input.position().offset;
            self.env.time.due |= input.upstream.reach(position);
        }
        self.env.time.due
    }

    /// As `is_time_due`, for the point in a commit at which the record caches are empty. A watermark that
    /// was waiting for a cache is then due too.
    pub(in crate::task) fn is_time_due_at_commit(&mut self) -> bool {
        (self.is_time_due() || self.env.time.behind_cache)
            && !(self.has_calls() || self.is_unfinished())
    }

    /// Holds time back if the input's next record is out of order, and lets time follow the records again
    /// once they are in order. Returns `false` if the watermarks have to be carried before that record is
    /// processed.
    #[inline]
    pub(in crate::task) fn admit(&mut self, input: usize) -> bool {
        if !self.env.time.follows_looks || self.env.time.is_beside_old_version {
            return true;
        }
        match (self.is_in_order(input), self.env.time.held) {
            (false, false) => self.env.withdraw_watermarks(),
            (true, true) if self.is_settled() => {
                self.env.time.due = true;
                return false;
            }
            _ => {}
        }
        true
    }

    /// Whether every input's watermark has reached all that the task has seen.
    fn is_settled(&self) -> bool {
        let Some(seen) = self.env.time.stream.seen() else { return true };
        self.inputs.iter().all(|input| {
            let upstream = &input.upstream;
            input.watermark(self.env.present()) >= seen
                && !(self.env.time.retimed
                    && upstream.interleaved
                    && upstream.complete_at_all(&self.positions()).is_none())
        })
    }

    /// The source partition that holds the task's time behind the highest timestamp that the task has seen.
    pub(super) fn held_by(&self) -> Option<&TopicPartition> {
        let inputs = self.inputs.iter().zip(&self.env.partitions);
        let held = inputs.filter(|_| self.env.time.stream.is_held());
        let (input, own) = held.min_by_key(|(input, _)| input.watermark(self.env.present()))?;
        Some(input.upstream.reached.held_by.as_ref().unwrap_or(own))
    }

    /// The hold upstream at which the task's time has come to rest. `None` if further looks can still move
    /// the time.
    pub(super) fn resting_hold(&self) -> Option<Timestamp> {
        let hold = self.inputs.iter().map(|input| input.upstream.hold()).min()?;
        let (goal, positions) = (self.env.time.stream.seen()?.min(hold), self.positions());
        let mut moments = self.inputs.iter().map(|it| it.upstream.complete_at_all(&positions));
        moments.all(|moment| moment.is_some_and(|it| it.limit >= goal)).then_some(hold)
    }

    /// Gives each input the timestamp of the last sighting that it is complete for. Returns the
    /// [`Sighting::place`] of the last sighting that all inputs are complete for, or -1 if there is none.
    fn clear_sightings(&mut self) -> i64 {
        self.note_sighting();
        let (sightings, mut cleared_by_all) = (&mut self.env.time.sightings, Some(usize::MAX));
        for upstream in self.inputs.iter_mut().map(|input| &mut input.upstream) {
            let is_past = |it: &Sighting| upstream.complete_at_all(&it.positions).is_some();
            let last = sightings.iter().rposition(is_past);
            upstream.cleared = upstream.cleared.max(last.and_then(|last| sightings[last].seen));
            cleared_by_all = cleared_by_all.min(last);
        }
        let Some(last) = cleared_by_all.filter(|&last| last < sightings.len()) else { return -1 };
        sightings.drain(..last);
        sightings[0].place()
    }

    /// How long all inputs are known to have been idle, if any clock advances when idle. Only the inputs
    /// for which `counts` is true contribute their limits and holds, or a buffer in a loop would wait for
    /// itself.
    fn silence(&self, counts: impl Fn(&Input) -> bool) -> Option<Silence> {
        // A result that a buffer has just released into an async call has yet to reach the nodes
        // downstream, so they are not idle.
        if !self.env.time.has_idle_clock() || self.has_calls() {
            return None;
        }
        let mut silence = Silence { until: self.env.now, limit: self.env.present() };
        if !self.env.settings.has_looks {
            return self.inputs.iter().all(|input| input.is_caught_up()).then_some(silence);
        }
        for input in &self.inputs {
            let look = &input.upstream.reached;
            let complete = look.complete.as_ref()?;
            silence.until = silence.until.min(complete.at);
            if counts(input) {
                silence.limit = silence.limit.min(complete.limit).min(look.hold);
            }
        }
        Some(silence)
    }

    /// Advances every clock as far as the inputs allow, from the sources down. If a node defers work, this
    /// stops at that node, and the watermarks stay due.
    pub(in crate::task) fn carry_watermarks(&mut self) -> Result<(), Halted> {
        let (graph, present) = (self.graph.clone(), self.env.present());
        let time = &mut self.env.time;
        let clocks = time.clocks.iter_mut().map(|it| &mut it.clock);
        clocks.chain([&mut time.stream]).for_each(|clock| clock.catch_up_with(present));
        let sighting = self.clear_sightings();
        let may_hold = !self.env.time.is_beside_old_version;
        self.env.time.held = self.env.time.held && may_hold && !self.is_settled();
        (self.env.time.due, self.env.time.behind_cache) = (false, false);

        let held = self.env.time.held;
        let marks = Vec::from_iter(self.inputs.iter().map(|input| {
            let mark = Mark { time: input.watermark(present), sighting };
            (input.source, if held { mark } else { Mark::ALL })
        }));
        for (node, plan) in graph.nodes.iter().enumerate().filter(|it| it.1.timing.needs_watermark)
        {
            let own = marks.iter().filter(|it| it.0 == node).map(|it| it.1);
            let parents = plan.timing.parents.iter().map(|&it| self.env.time.nodes[it].passed);
            let mark = own.chain(parents).fold(Mark::ALL, Mark::min);
            let reaches_node = |input: &Input| {
                plan.timing.sources.iter().any(|&source| graph.sources[source].node == input.source)
            };
            self.carry_through(node, mark, self.silence(reaches_node))?;
            if self.is_unfinished() {
                self.env.time.due = true;
                return Ok(());
            }
        }

        let lowest = marks.iter().fold(Mark::ALL, |all, it| all.min(it.1));
        let silence = self.silence(|_| true);
        self.env.time.stream.advance(lowest.time, silence);
        self.env.stream_time = self.env.time.stream.time();
        self.bound_stores();
        self.punctuate(Clock::Stream)
    }

    /// Applies a mark to one node: advances its clocks, lets it release results, and passes the mark on
    /// unless its record cache has to be emptied first.
    fn carry_through(
        &mut self,
        node: usize,
        mark: Mark,
        silence: Option<Silence>,
    ) -> Result<(), Halted> {
        let mark = self.behind_calls(node, mark);
        let (mut watermark, hold) = (self.watermark_of(node, mark), self.hold_before(node));
        let behind_buffers = &self.env.time.behind_buffers;
        let needs_holds = silence.is_some() || behind_buffers.last().is_some_and(|&it| node < it);
        if behind_buffers.contains(&node) && !self.env.time.is_beside_old_version {
            watermark = watermark.min(hold);
        }
        self.env.time.nodes[node].watermark = watermark;
        let silence = silence.map(|it| Silence { limit: it.limit.min(hold), ..it });
        let clocks = self.env.time.clocks.iter_mut().filter(|it| it.node == node);
        let moved = clocks
            .filter_map(|it| it.clock.advance(watermark, silence).then(|| it.clock.time())?);
        if let Some(time) = moved.max() {
            self.call(Call { punctuator: Punctuator::TIME_PASSED, node, time })?;
            if self.is_unfinished() {
                return Ok(());
            }
        }
        if needs_holds {
            self.note_hold(node)?;
        }
        let (is_caching, time) = (self.steps[node].is_caching(&self.env.state), &mut self.env.time);
        let own = &mut time.nodes[node];
        own.finished = watermark;
        if is_caching {
            time.behind_cache |= own.passed != mark || needs_holds;
            own.hold = Timestamp::MIN;
        } else {
            own.passed = mark;
        }
        Ok(())
    }

    /// Queues a mark behind the async calls upstream of the node, if there are any. Returns the last mark
    /// that has come through to the node.
    fn behind_calls(&mut self, node: usize, mark: Mark) -> Mark {
        let (nodes, env) = (&self.graph.nodes, &mut self.env);
        let stage = nodes[node].stage;
        let is_crossing = nodes[node].timing.parents.iter().any(|&it| nodes[it].stage < stage);
        let (times_held, own) = (env.time.times_held, &mut env.time.nodes[node]);
        let Some(queue) = env.pipeline.obstacle(0, stage).filter(|_| is_crossing) else {
            own.arrived = mark;
            return mark;
        };
        let arrived = own.arrived;
        if arrived != mark && !std::mem::replace(&mut own.expects_mark, true) {
            let job = Job::Record(Box::new(move |_, flow| {
                let time = &mut flow.env.time;
                if time.times_held == times_held {
                    (time.nodes[node].arrived, time.nodes[node].expects_mark) = (mark, false);
                }
                time.due = true;
                Ok(())
            }));
            env.forget_record();
            env.pipeline.push(queue, Entry { node, stage, scene: env.scene(), job });
        }
        arrived
    }

    /// The node's watermark for a mark. Downstream of a processor that changes timestamps, the inputs'
    /// times mean nothing. There a node advances only to the highest timestamp that it had itself seen at
    /// the mark's sighting.
    fn watermark_of(&self, node: usize, mark: Mark) -> Timestamp {
        let time = &self.env.time;
        if mark == Mark::ALL || !(time.retimed && self.graph.nodes[node].timing.behind_user) {
            return mark.time;
        }
        let is_reached = |it: &&Sighting| it.place() == mark.sighting && it.seen <= Some(mark.time);
        let sighting = time.sightings.front().filter(is_reached);
        sighting.map_or(time.nodes[node].watermark, |it| it.seen_by_nodes[node])
    }

    /// The earliest timestamp that waits in a buffer upstream of the node, or `MAX`.
    fn hold_before(&self, node: usize) -> Timestamp {
        let parents = self.graph.nodes[node].timing.parents.iter();
        parents.map(|&it| self.env.time.nodes[it].hold).min().unwrap_or(Timestamp::MAX)
    }

    /// Updates a node's hold from its own buffer and its parents' holds, which must have been updated
    /// first.
    pub(super) fn note_hold(&mut self, node: usize) -> Result<(), Halted> {
        let (step, mut flow) = self.enter(node);
        let own = step.earliest_held(&mut flow)?.unwrap_or(Timestamp::MAX);
        self.env.time.nodes[node].hold = own.min(self.hold_before(node));
        Ok(())
    }

    /// Lets each store expire as far as all the nodes that use it have got.
    pub(super) fn bound_stores(&mut self) {
        let Env { time, state, .. } = &mut self.env;
        for (index, store) in state.stores.iter_mut().enumerate() {
            let uses = |node: usize| self.graph.nodes[node].own_stores().any(|it| it == index);
            let users = (0..time.nodes.len()).filter(|&node| uses(node));
            let watermark = users.map(|node| time.nodes[node].finished).min();
            let watermark = watermark.unwrap_or(Timestamp::MAX);
            store.bounds_mut().watermark = watermark;
            // A window or version with a future timestamp must not take the store's time past that of the
            // records, or expire a window that its operator has yet to close.
            let clocks = time.clocks.iter().filter(|it| store.has_windows() && uses(it.node));
            let of_operator = clocks.map(|it| it.clock.time()).max();
            let is_unbounded = time.retimed && !store.has_slot_ahead();
            let of_task = if is_unbounded { Some(Timestamp::MAX) } else { time.stream.seen() };
            let limit = of_operator.unwrap_or(of_task).unwrap_or(Timestamp::MIN);
            store.advance_time(watermark.min(limit));
        }
    }
}
