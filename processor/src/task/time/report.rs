//! What a task commits about time, as memos in its offsets' metadata. `docs/formats.md` lists them.
//!
//! - A *memo* is a named number in that metadata. `short_name` makes a name from a `Kind` and a hash.
//! - A *watermark* is the event time that an input or a writer is known to have reached. Time is *held* while
//!   a watermark limits it. A *future watermark* applies once its input is read up to a given offset.
//! - A *hold* is the earliest timestamp that waits in a buffer. Time downstream must not pass it.
//! - A *timed sink*, or *feed*, writes a repartition topic whose reader depends on time.
//! - A task *follows looks* if it needs the runtime's checks of how far its inputs' writers have got.

use std::sync::Arc;

use anyhow::Result;
use millbeck_core::{Error, ErrorKind, Timestamp, TopicPartition};
use millbeck_stores::View;

use crate::flow::time::clock::EventClock;
use crate::flow::time::marks::NodeTime;
use crate::flow::time::{NodeClock, OperatorClock};
use crate::flow::{Env, Failure, Halted};
use crate::memos::names::{HELD_BY, Kind, STREAM_TIME, Scope, short_name};
use crate::memos::{Remembered, as_many_as_fit, highest};
use crate::punctuation::Clock;
use crate::task::Task;

/// A memo that is present while time has yet to catch up with the records: see [`TimeReport::waits`].
const WAITS: &str = "millbeck.waits";
/// A memo that is present once a user's processor has changed a timestamp.
const RETIMED: &str = "millbeck.retimed";

/// How far one task's output to one repartition topic has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriterProgress {
    /// A record that this writer sends later, and that is behind this time by more than a grace period, was
    /// already late in its source partition. `MIN` if nothing is known, as when the writer is Kafka
    /// Streams.
    pub watermark: Timestamp,
    /// The earliest timestamp that waits in one of the writer's buffers, or `MAX`.
    pub hold: Timestamp,
    /// How many records the writer has written, if it counts them.
    pub written: Option<i64>,
}

/// The memos that a task has committed, read from outside.
pub struct TimeReport(pub Remembered);

impl TimeReport {
    fn time(&self, name: &str) -> Option<Timestamp> {
        highest(&self.0, name).map(Timestamp::from_millis)
    }

    /// The task's progress in writing a repartition topic, which is named without the prefix
    /// `<application.id>-`.
    pub fn progress(&self, topic: &str) -> WriterProgress {
        WriterProgress {
            watermark: self.time(&short_name(Kind::Watermark, topic)).unwrap_or(Timestamp::MIN),
            hold: self.time(&short_name(Kind::Hold, topic)).unwrap_or(Timestamp::MAX),
            written: highest(&self.0, &short_name(Kind::Written, topic)),
        }
    }

    /// The task's stream time, which is `MIN` if it has none yet. `None` means that stream time is simply
    /// the highest partition time.
    pub fn stream_time(&self) -> Option<Timestamp> {
        self.time(STREAM_TIME)
    }

    /// The time from which this store's retention counts back. `None` means that it is simply the latest
    /// time that was written to the store.
    pub fn store_time(&self, store: &str) -> Option<Timestamp> {
        self.time(&short_name(Kind::StoreTime, store))
    }

    /// What the task's time is waiting for. `None` if the time has caught up with the task's records, and
    /// `MIN` while it can still advance by itself. Any other value is the timestamp in a buffer upstream at
    /// which the time has come to rest.
    pub fn waits(&self) -> Option<Timestamp> {
        self.time(WAITS)
    }

    /// The source partition that holds the task's time back.
    pub fn held_by(&self) -> Option<TopicPartition> {
        self.0.iter().find_map(|(name, number)| {
            Some(TopicPartition::new(name.strip_prefix(HELD_BY)?, (*number).try_into().ok()?))
        })
    }
}

/// The start of the names of an input's future watermarks. It depends on the hash `writers`, so that they are
/// not found once the input has other writers.
fn future_watermark_prefix(input: &TopicPartition, writers: u32) -> String {
    short_name(Kind::FutureWatermark, &format!("{} {writers}", input.topic)) + " "
}

/// The `memos` of a commit batch with `more`, as far as there is room. The task's hints, on which no result
/// depends, are the first to give way.
pub fn with_more_memos(memos: &Remembered, more: Remembered) -> Remembered {
    let is_hint = |(name, _): &(Arc<str>, i64)| Scope::of(name) == Scope::Hint;
    let (hints, needed): (Vec<_>, Vec<_>) = memos.iter().cloned().partition(is_hint);
    as_many_as_fit(needed.into_iter().chain(more).chain(hints))
}

fn no_room(cause: anyhow::Error) -> Error {
    let error = Error::new(ErrorKind::Topology, "the task's times do not fit in its offsets");
    error
        .caused_by(cause)
        .advise("Shorten the names of its stores and memos, or split it with a repartition")
}

impl Task {
    /// Restores the task's clocks from the committed memos. It must run before the processors' `init`.
    pub(in crate::task) fn resume_time(&mut self) -> Result<(), Failure> {
        let (graph, env) = (&self.graph, &mut self.env);
        let sources = Vec::from_iter(self.inputs.iter().map(|input| input.source));
        let source_of = |node| graph.sources.iter().position(|it| it.node == node).unwrap_or(0);
        for (input, partition) in self.inputs.iter_mut().zip(&env.partitions) {
            input.forget_partition_time_if(|time| env.is_misdated(time));
            let prefix = future_watermark_prefix(partition, self.writers);
            let future = env.memos.found_under(&prefix).filter_map(|(offset, millis)| {
                Some((offset.parse().ok()?, Timestamp::from_millis(millis)))
            });
            input.upstream.inherit(future.filter(|&(_, time)| !env.is_misdated(time)).collect());
            let source = source_of(input.source);
            let is_table =
                |&it: &usize| graph.timing.tables[source].contains(&source_of(sources[it]));
            input.upstream.tables = (0..sources.len()).filter(is_table).collect();
            input.upstream.awaited = !graph.timing.loops_back[source];
        }
        let interleaved = self.inputs.iter().any(|input| input.upstream.interleaved);
        let held = env.settings.has_looks && graph.timing.can_be_held(sources.len(), interleaved);
        (env.time.follows_looks, env.time.held, env.time.due) = (held, held, held);
        env.time.nodes = vec![NodeTime::new(held); graph.nodes.len()];
        env.time.retimed = env.memos.found(RETIMED).is_some();

        let seen = self.inputs.iter().filter_map(|input| input.position().partition_time).max();
        let was_held = held && env.memos.found(STREAM_TIME).is_some();
        let time = env.committed_time(STREAM_TIME).max(seen.filter(|_| !was_held));
        let idle = env.settings.idle_advance.filter(|_| graph.timing.minds_time);
        env.time.stream = EventClock::resume(time, seen, idle, env.now);
        (env.stream_time, env.time.has_records) = (time, seen.is_some());
        for sink in &graph.timing.feeds {
            let name = short_name(Kind::Watermark, &sink.name);
            env.add_clock(sink.node, &name, None).map_err(no_room)?;
            let written = env.memos.found(&short_name(Kind::Written, &sink.name));
            env.time.written.push(written.unwrap_or(0));
        }
        // Work that was deferred before the restart may still need rows that are older than the task's
        // time.
        let is_held_back = |name: &str| env.memos.found(&short_name(Kind::StoreTime, name));
        if graph.stores.iter().any(|store| is_held_back(&store.name).is_some()) {
            (0..graph.stores.len()).for_each(|store| env.hold_expiry(store));
        } else {
            self.bound_stores();
        }
        Ok(())
    }

    /// Fails unless the memos that [`report_time`](Self::report_time) cannot do without will fit.
    pub(in crate::task) fn reserve_time_memos(&self) -> Result<(), Failure> {
        let time = &self.env.time;
        let stores = self.graph.stores.iter().filter(|it| it.layout.retention().is_some());
        let store_times = stores.filter(|it| time.follows_looks || it.commits_time).count();
        let held_clocks = if time.follows_looks { time.clocks.len() } else { 0 };
        let short = 2 * time.written.len() + store_times + held_clocks;
        let name = short_name(Kind::Seen, "");
        let own = [STREAM_TIME, WAITS, RETIMED].into_iter().filter(|_| time.follows_looks);
        let floors = self.floor_memos();
        let names = own.chain(std::iter::repeat_n(&*name, short));
        let names = names.chain(floors.iter().map(|(name, _)| &**name));
        Ok(self.env.memos.check_room(names).map_err(|cause| no_room(cause).in_task(self.id()))?)
    }

    /// Puts the clocks' times into their memos, and gives the other memos. The record caches must be empty.
    pub(in crate::task) fn report_time(&mut self) -> Result<Remembered, Halted> {
        let mut memos = self.report_output()?;
        memos.extend(self.report_floors());
        let mut add = |name: String, time: Timestamp| memos.push((name.into(), time.as_millis()));
        let Env { time, memos: claimed, state, .. } = &mut self.env;
        for NodeClock { name, memo, clock, .. } in &time.clocks {
            clock.time().into_iter().for_each(|time| claimed.set(*memo, Some(time.as_millis())));
            if let Some(seen) = clock.seen().filter(|_| clock.is_held()) {
                add(short_name(Kind::Seen, name), seen);
            }
        }
        if time.follows_looks || time.stream.goes_on_when_idle() {
            add(STREAM_TIME.into(), time.stream.time().unwrap_or(Timestamp::MIN));
        }
        if time.retimed {
            add(RETIMED.into(), Timestamp::from_millis(1));
        }
        let stores = state.stores.iter().zip(&self.graph.stores);
        let timed = stores.filter(|(_, plan)| plan.layout.retention().is_some());
        for (store, _) in timed
            .filter(|(store, plan)| time.follows_looks || plan.commits_time || store.is_held_back())
        {
            add(short_name(Kind::StoreTime, &store.spec().name), store.time(View::Latest));
        }
        let time = &self.env.time;
        let has_work = time.due || time.behind_cache || self.is_unfinished();
        if time.follows_looks && (time.held || has_work) {
            add(WAITS.into(), self.resting_hold().filter(|_| !has_work).unwrap_or(Timestamp::MIN));
        }
        Ok(memos)
    }

    /// The memos on which no result depends: what holds time back, and the inputs' future watermarks.
    pub(in crate::task) fn time_hints(&self) -> Remembered {
        let held_by = self.held_by().map(|at| (format!("{HELD_BY}{}", at.topic), at.partition));
        let mut memos = Vec::from_iter(held_by.map(|(name, it)| (name.into(), it.into())));
        for (input, partition) in self.inputs.iter().zip(&self.env.partitions) {
            for (offset, watermark) in input.upstream.future_watermarks() {
                let name = format!("{}{offset}", future_watermark_prefix(partition, self.writers));
                memos.push((name.into(), watermark.as_millis()));
            }
        }
        memos
    }

    /// The memos that the readers of the task's repartition topics need besides the sinks' clocks: each
    /// timed sink's record count and hold.
    fn report_output(&mut self) -> Result<Remembered, Halted> {
        let (graph, mut memos) = (self.graph.clone(), Remembered::new());
        if graph.timing.feeds.is_empty() {
            return Ok(memos);
        }
        for node in (0..graph.nodes.len()).filter(|&it| graph.nodes[it].timing.needs_watermark) {
            self.note_hold(node)?;
        }
        let (stream, timetable) = (&self.env.time.stream, &self.env.timetable);
        let (stream_time, has_loop) = (stream.time(), graph.timing.has_loop());
        // A tick that has yet to run will forward records with its own time, so it counts as a hold. The
        // exception is a sub-topology that feeds itself, where the tick would wait for its own hold.
        let owes_ticks = timetable.next_due(Clock::Stream).is_some()
            && (stream.is_held() || timetable.has_repeats())
            && !has_loop;
        let ticks = if owes_ticks { stream_time.unwrap_or(Timestamp::MIN) } else { Timestamp::MAX };
        for (feed, sink) in graph.timing.feeds.iter().enumerate() {
            let (written, behind_user) =
                (self.env.time.written[feed], graph.nodes[sink.node].timing.behind_user);
            // A writer whose filters have dropped everything has got as far as its input.
            if let Some(time) = stream_time.filter(|_| written == 0 && !behind_user) {
                self.enter(sink.node).1.observe(OperatorClock(feed), time);
            }
            let buffered = self.env.time.nodes[sink.node].hold;
            let hold = if behind_user { buffered.min(ticks) } else { buffered };
            let name = |kind| Arc::from(short_name(kind, &sink.name));
            memos.push((name(Kind::Written), written));
            memos.extend((hold < Timestamp::MAX).then(|| (name(Kind::Hold), hold.as_millis())));
        }
        Ok(memos)
    }
}

#[test]
fn hints_that_fill_the_metadata_give_way_to_more_memos() {
    let prefix = future_watermark_prefix(&TopicPartition::new("orders", 0), 1);
    let hints = (0..500).map(|offset| (format!("{prefix}{offset}").into(), offset));
    let (needed, more) = (("needed".into(), 1), ("a name longer than that of any hint".into(), 2));
    let full = as_many_as_fit(std::iter::once(needed.clone()).chain(hints));
    let all = with_more_memos(&full, vec![more.clone()]);
    assert_eq!(all[..2], [needed, more]);
    assert!(all.len() <= full.len() && all[2..] == full[1..all.len() - 1]);
}
