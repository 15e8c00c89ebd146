//! [`Context`], through which a processor reaches its task, and the callbacks that it registers there.
//!
//! A *memo* is a named number that is committed with the task's offsets. A *watermark* is the event time that
//! every input is known to have reached. A *commit batch* is the work between two commits, and is *sealed*
//! when its commit begins.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use millbeck_core::{
    Codec, DropReason, Error, ErrorKind, Record, Serde, TaskId, Timestamp, catch_panic,
};
use millbeck_stores::{PendingChange, Stamp};

use super::branch::Branch;
use super::{PROCESSOR_FAILED, Processor};
use crate::access::{Access, Change, NotAttached, RowKind, StoreKind, UndecodableRow};
use crate::flow::Flow;
use crate::flow::graph::MAIN_PORT;
use crate::flow::time::OperatorClock;
use crate::memos::Memo;
use crate::origin::Origin;
use crate::plan::{Id, StorePlace};
use crate::punctuation::{Call, Clock, Every, Punctuator};

/// Lets a processor forward records, open its stores, schedule punctuators and read the time. The task
/// lends a context to the processor for the length of one call.
///
/// ```
/// use millbeck::{Context, Processor, Record, Result};
/// # use millbeck::{TestDriver, Timestamp, Topic, Topology, serdes::Utf8};
///
/// /// Replaces each value with the place from which the record was read.
/// struct Locate;
///
/// impl Processor for Locate {
///     type In = Record<String, String>;
///     type Out = Record<String, String>;
///
///     fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
///         let place = ctx.origin().map(|origin| format!("{}@{}", origin.topic, origin.offset));
///         ctx.forward(record.with_value(place.unwrap_or_default()))
///     }
/// }
/// # let mut builder = Topology::builder();
/// # let orders = builder.source("orders", Utf8, Utf8);
/// # let places = builder.processor("locate", orders).build(|| Locate);
/// # builder.sink("places", places, Utf8, Utf8);
/// # let mut driver = TestDriver::new(&builder.build()?)?;
///
/// let order = Record::new("alice".into(), "tea".into(), Timestamp::EPOCH);
/// driver.pipe(&Topic::new("orders", Utf8, Utf8), order)?;
/// assert_eq!(driver.read(&Topic::new("places", Utf8, Utf8))?[0].value, "orders@0");
/// # millbeck::Result::<()>::Ok(())
/// ```
pub struct Context<'a, P> {
    /// The node's view of its task, and of the nodes downstream.
    flow: Flow<'a>,
    hooks: &'a mut Hooks<P>,
    /// The timestamp, headers and origin that store writes inherit from the current record or punctuation.
    stamp: &'a Stamp,
}

millbeck_core::debug_by_name!(Context<'a, P>);

impl<'a, P: Processor> Context<'a, P> {
    pub(crate) fn new(flow: Flow<'a>, hooks: &'a mut Hooks<P>, stamp: &'a Stamp) -> Self {
        Self { flow, hooks, stamp }
    }

    pub(crate) fn flow(&mut self) -> &mut Flow<'a> {
        &mut self.flow
    }

    pub(crate) fn add_timer_hook(&mut self, hook: Arc<dyn TimerHook<P>>, punctuator: Punctuator) {
        self.hooks.timers.push((punctuator, hook));
    }

    /// Runs a timer's callback as if `clock` had only just reached `time`.
    pub(crate) fn as_of(
        &mut self,
        time: Timestamp,
        clock: Clock,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let env = &mut *self.flow.env;
        let stream_time = env.stream_time;
        env.stream_time = stream_time.max(Some(time).filter(|_| clock == Clock::Stream));
        env.provenance.timestamp = time;
        let done = catch_panic(|| work(self));
        self.flow.env.stream_time = stream_time;
        done
    }

    /// Passes a record to every child of the processor's node, in the order in which they were added, and
    /// returns once the record has gone all the way downstream.
    ///
    /// # Errors
    /// If a node downstream has failed, so that the task stops or the input record is skipped. Return the
    /// error with `?`: ignoring it does not undo the failure.
    #[inline(always)]
    pub fn forward(&mut self, record: P::Out) -> Result<()> {
        self.flow.forward(MAIN_PORT, record).map_err(|_| self.flow.halt_reason())
    }

    /// Passes a record to one chosen child: the one that was connected to `branch`.
    ///
    /// # Errors
    /// If `branch` belongs to another processor, and otherwise as [`forward`](Self::forward).
    pub fn forward_to<T: Send + 'static>(&mut self, branch: Branch<T>, record: T) -> Result<()> {
        ensure!(branch.node == self.flow.plan().id, "this branch belongs to another processor");
        self.flow.forward(branch.port, record).map_err(|_| self.flow.halt_reason())
    }

    /// Opens an attached store. The view borrows the context, so let it go before forwarding.
    #[inline]
    pub fn store<S: StoreKind>(&mut self, store: S) -> S::View<'_> {
        S::view(self.access(store.id()))
    }

    /// The attached stores, behind a type that does not name the processor.
    #[inline]
    #[doc(hidden)]
    pub fn stores(&mut self) -> Stores<'_> {
        Stores { flow: self.flow.reborrow(), stamp: self.stamp }
    }

    #[inline]
    pub(crate) fn access(&mut self, store: Id) -> Option<Access<'_>> {
        self.flow.access(store, self.stamp)
    }

    /// Registers `callback` to be called for each change to `store`, so that the processor can forward the
    /// change downstream.
    ///
    /// With the store's [cache](crate::store::StoreBuilder::with_cache) on, the call comes once per changed
    /// row, just before each commit, with the timestamp and headers of the row's last write. Otherwise it
    /// comes once per write, when the method that wrote has returned.
    ///
    /// A key that outlives its TTL is reported as a deletion. A window or session that outlives its
    /// retention is not reported.
    ///
    /// # Errors
    /// If the store is not attached to this processor, or already has an `on_change` callback. A store can
    /// have only one.
    pub fn on_change<S: RowKind>(
        &mut self,
        store: S,
        callback: OnChange<P, S::RowKey, S::Value>,
    ) -> Result<()> {
        let Some(StorePlace::Own(index)) = self.flow.plan().store_place(store.id()) else {
            bail!(NotAttached);
        };
        let plan = &self.flow.graph.stores[index];
        let codec: Codec<S::Key, S::Value> = plan.codec().context(NotAttached)?.clone();
        let (plan, name) = (plan.clone(), plan.name.clone());
        let first = self.flow.env.state.stores[index].watch();
        ensure!(first, "the store {:?} already has an `on_change` callback", plan.name);
        let watcher = move |processor: &mut P, ctx: &mut Context<'_, P>, change: PendingChange| {
            let decode = |value: Option<&[u8]>| {
                value.map(|bytes| codec.value.deserialize(bytes)).transpose()
            };
            // The current record wrote only the new value. If the old one does not decode, the store is at
            // fault, and the policy must not skip the record for that.
            let old = decode(change.old.as_deref());
            let old = old.map_err(|cause| UndecodableRow::mark(cause, &name))?;
            let unreadable = || format!("what was written to the store {name:?} does not decode");
            let values =
                Change { new: decode(change.new.as_deref()).with_context(unreadable)?, old };
            let key = S::row_key(&*codec.key, &plan, &change.key).with_context(unreadable)?;
            let record = Record::new(key, values, change.stamp.timestamp);
            callback(processor, ctx, record.with_headers(change.stamp.headers))
        };
        self.hooks.watchers.push((index, Arc::new(watcher)));
        Ok(())
    }

    /// Schedules a punctuator: `callback` is called at regular times, between records, with the stream time
    /// or the wall-clock time of the call. Ticks that were missed are skipped. [`Every`] has an example.
    ///
    /// The callback captures nothing: it is handed the processor, which holds what it needs.
    ///
    /// # Errors
    /// If the interval is under a millisecond.
    pub fn schedule(
        &mut self,
        every: Every,
        callback: fn(&mut P, &mut Context<'_, P>, Timestamp) -> Result<()>,
    ) -> Result<Punctuator> {
        let env = &mut *self.flow.env;
        let punctuator = env.timetable.add(every, self.flow.node, env.now)?;
        self.hooks.punctuators.insert(punctuator, callback);
        Ok(punctuator)
    }

    /// Asks the task to call the running punctuator again, with the same time, before the next record or
    /// tick. Commits can come in between, so long work that is cut into slices this way stays within the
    /// memory budget and the transaction timeout. A restart forgets the request, and the punctuator then
    /// waits for its next tick.
    ///
    /// # Errors
    /// If no punctuator is running.
    pub fn call_again(&mut self) -> Result<()> {
        let call = self.hooks.running.context("only a punctuator can ask to be called again")?;
        self.flow.env.timetable.repeat(call);
        Ok(())
    }

    /// Schedules one call of `callback` before the task's next record, with the timestamp of the current
    /// call. A commit can come first, and a restart forgets the callback. If a deferred callback of this
    /// processor is still waiting, `callback` takes its place and its timestamp.
    pub fn defer(&mut self, callback: fn(&mut P, &mut Context<'_, P>, Timestamp) -> Result<()>) {
        let (punctuator, node) = (Punctuator::DEFERRED, self.flow.node);
        self.hooks.punctuators.insert(punctuator, callback);
        self.flow.env.timetable.put_off(Call { punctuator, node, time: self.stamp.timestamp });
    }

    /// Gives the handle to a [`Memo`]: a number that is committed with the task's offsets, and so needs no
    /// store or topic. The name outlives the process, and is shared by the task's processors. Call this in
    /// `init`.
    ///
    /// # Errors
    /// If the task's memos would no longer fit in the metadata of a committed offset. About 60 do,
    /// depending on the length of their names.
    pub fn memo(&mut self, name: &str) -> Result<Memo> {
        self.flow.env.memos.claim(name)
    }

    /// A memo's number, if it has ever been given one.
    #[inline]
    pub fn recall(&self, memo: Memo) -> Option<i64> {
        self.flow.env.memos.get(memo)
    }

    /// Sets a memo's number, which commits and rolls back with the task's other work.
    #[inline]
    pub fn remember(&mut self, memo: Memo, number: i64) {
        self.flow.env.memos.set(memo, Some(number));
    }

    /// Counts a record that the processor drops on purpose. The drop is logged when the task's count for
    /// this reason reaches 1, 2, 4, 8 and so on.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.flow.count_drop(reason);
    }

    /// Stops one of this processor's punctuators, which may be the one that is running.
    pub fn cancel(&mut self, punctuator: Punctuator) {
        if self.hooks.punctuators.remove(&punctuator).is_some() {
            self.flow.env.timetable.remove(punctuator);
        }
    }

    /// Asks for a commit soon, before the commit interval is over. It returns without waiting for the
    /// commit.
    pub fn request_commit(&mut self) {
        self.flow.env.commit_requested = true;
    }

    /// The input record that led to this call. `None` in `init` and downstream of a punctuator.
    pub fn origin(&self) -> Option<Origin<'_>> {
        let (input, offset) = self.flow.env.origin?;
        let from = &self.flow.env.partitions[input];
        Some(Origin { topic: &from.topic, partition: from.partition, offset })
    }

    /// The task that this processor instance belongs to.
    pub fn task(&self) -> TaskId {
        self.flow.env.task
    }

    /// The task's stream time: the highest timestamp that it has seen, also before a restart, but no later
    /// than the time that all its inputs have reached.
    ///
    /// So after a repartition, stream time can be earlier than the current record's timestamp, and is the
    /// epoch until it is known. It is `None` until the task's first record.
    ///
    /// After a savepoint has merged tasks, a record sees no earlier time than its key had reached in its old task.
    pub fn stream_time(&self) -> Option<Timestamp> {
        self.flow.env.told_stream_time()
    }

    /// Whether the task had processed every record that it knew to be on the broker, as of the last reading
    /// of the wall clock.
    pub fn is_caught_up(&self) -> bool {
        self.flow.env.caught_up
    }

    /// The wall-clock time. It is read about once a millisecond, and stands still during a call.
    pub fn wall_clock(&self) -> Timestamp {
        self.flow.env.now
    }
}

/// For the operators of the DSL; not part of the stable API.
#[doc(hidden)]
impl<P: Processor> Context<'_, P> {
    /// Gives the operator an event-time clock of its own, which only the records that it
    /// [observes](Self::observe) move. The clock's time is committed under `name`. With `idle`, the clock
    /// advances with the wall clock once no record has come for that long.
    pub fn clock(&mut self, name: &str, idle: Option<Duration>) -> Result<OperatorClock> {
        self.flow.add_clock(name, idle)
    }

    /// Shows a clock a record's timestamp, and gives the clock's time.
    #[inline]
    pub fn observe(&mut self, clock: OperatorClock, timestamp: Timestamp) -> Timestamp {
        self.flow.observe(clock, timestamp);
        self.time_of(clock)
    }

    /// A clock's time, which is `Timestamp::MIN` until it is known.
    #[inline]
    pub fn time_of(&self, clock: OperatorClock) -> Timestamp {
        self.flow.clock(clock).time().unwrap_or(Timestamp::MIN)
    }

    /// The time by which a record with this key is late. That is the clock's, unless the key had reached a later one
    /// in its old task, before a rescale.
    #[inline]
    pub fn time_for_key<K: Send + 'static>(
        &self,
        clock: OperatorClock,
        serde: &dyn Serde<Item = K>,
        key: &K,
    ) -> Result<Timestamp> {
        let (time, floors) = (self.time_of(clock), &self.flow.env.tools.floors);
        if floors.is_empty() {
            return Ok(time);
        }
        Ok(floors.operator_time(clock.0, serde, key)?.map_or(time, |floor| floor.max(time)))
    }

    /// A clock's time as of the last commit batch that was sealed. Under at-least-once, a replay after a crash
    /// can go back to this time although later writes have been logged. So only what has expired by this time
    /// is safe to delete.
    pub fn sealed_time_of(&self, OperatorClock(index): OperatorClock) -> Timestamp {
        let env = &*self.flow.env;
        let sealed = env.memos.get(env.time.clocks[index].memo).map(Timestamp::from_millis);
        sealed.min(env.time.clocks[index].clock.time()).unwrap_or(Timestamp::MIN)
    }

    /// Whether a watermark holds a clock behind a timestamp that the clock has observed.
    #[inline]
    pub fn is_held(&self, clock: OperatorClock) -> bool {
        self.flow.clock(clock).is_held()
    }

    /// Whether a clock's committed time was so far ahead of the wall clock that it has started afresh.
    pub fn was_misdated(&self, clock: OperatorClock) -> bool {
        self.flow.clock(clock).was_misdated
    }

    /// Whether a committed time is so far ahead of the wall clock that it must come from a record with a
    /// wrong timestamp.
    pub fn is_misdated(&self, time: Timestamp) -> bool {
        self.flow.env.is_misdated(time)
    }

    /// A memo that is never committed. Unlike a processor's field, it is rolled back when a record is
    /// skipped.
    pub fn unnamed_memo(&mut self) -> Memo {
        self.flow.env.memos.claim_unnamed()
    }

    /// Takes a memo's number away, so that it is no longer committed.
    pub fn forget(&mut self, memo: Memo) {
        self.flow.env.memos.set(memo, None);
    }

    /// The bytes of the task's output and writes that wait for a commit.
    #[inline]
    pub fn uncommitted_bytes(&self) -> usize {
        let stores = self.flow.env.state.stores.iter().map(|store| store.backlog().open.bytes);
        self.flow.env.output.bytes() + stores.sum::<usize>()
    }

    /// Whether the current record is in the sample whose keys are checked for correct partitioning.
    #[inline]
    pub fn is_sampled(&self) -> bool {
        self.flow.env.tools.sample.is_some()
    }

    /// Stops the application, whatever the error policy.
    pub fn refuse(&mut self, error: Error) -> anyhow::Error {
        self.flow.fail(error);
        self.flow.halt_reason()
    }

    /// Stops rows from expiring in the operator's stores until its deferred work is done.
    pub fn hold_expiry(&mut self) {
        self.flow.plan().own_stores().for_each(|store| self.flow.env.hold_expiry(store));
    }

    /// Declares that the operator buffers results until they are due in event time.
    ///
    /// `release` forwards the results that are due. It is called when one of the operator's clocks has
    /// moved without a record. It can [`defer`](Self::defer) itself to work in slices. `init` should then
    /// defer it too, since the task may have committed and stopped between two slices.
    ///
    /// `earliest_held` gives a lower bound on the timestamps of the buffered results. Time downstream is
    /// held back to that bound.
    pub fn buffer_by_time(&mut self, release: PunctuatorFn<P>, earliest_held: HeldFn<P>) {
        self.hooks.punctuators.insert(Punctuator::TIME_PASSED, release);
        self.hooks.earliest_held = Some(earliest_held);
    }

    /// Runs work that is not the input record's own, such as forwarding a buffered result. If the work
    /// fails and the policy skips the error, only this work is undone, and the outcome is `None`.
    pub fn apart<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.apart_as(ErrorKind::Processing, PROCESSOR_FAILED, work)
    }

    /// As `apart`, with the kind and the message under which an error is reported.
    pub(crate) fn apart_as<T>(
        &mut self,
        kind: ErrorKind,
        what: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let flow = self.flow();
        flow.check().map_err(|_| flow.halt_reason())?;
        let (undo, undoes) = (&mut flow.env.undo, flow.env.settings.error_policy.undoes());
        let outer = (undo.is_in_record, undo.is_blameless);
        (undo.is_in_record, undo.is_blameless) = (false, true);
        if undoes {
            flow.env.set_savepoint();
        }
        let key_hash = flow.env.tools.floors.key_hash.take();
        let (outcome, flow) = (catch_panic(|| work(self)), self.flow());
        flow.env.tools.floors.key_hash = key_hash;
        if undoes {
            flow.env.end_savepoint(outcome.is_err());
        }
        let settled = match outcome {
            Ok(done) => flow.check().map(|()| Some(done)),
            Err(cause) => flow.settle(Err(cause), kind, what).map(|()| None),
        };
        (flow.env.undo.is_in_record, flow.env.undo.is_blameless) = outer;
        settled.map_err(|_| flow.halt_reason())
    }

    /// Puts the error in `outcome`, if any, to the error policy. If the policy skips it during an input
    /// record, that record is undone as usual. Any other work continues with `None`, and is not undone.
    #[inline]
    pub fn or_none<T>(&mut self, outcome: Result<Option<T>>) -> Result<Option<T>> {
        outcome.or_else(|cause| {
            let flow = self.flow();
            let settled = flow.settle(Err(cause), ErrorKind::Processing, PROCESSOR_FAILED);
            settled.map(|()| None).map_err(|_| flow.halt_reason())
        })
    }
}

/// A processor's attached stores, for code that does not know which processor it runs in.
pub struct Stores<'a> {
    flow: Flow<'a>,
    stamp: &'a Stamp,
}

impl Stores<'_> {
    /// As [`Context::store`].
    #[inline]
    pub fn open<S: StoreKind>(&mut self, store: S) -> S::View<'_> {
        S::view(self.flow.access(store.id(), self.stamp))
    }
}

type OnChange<P, K, V> = fn(&mut P, &mut Context<'_, P>, Record<K, Change<V>>) -> Result<()>;
pub(crate) type PunctuatorFn<P> = fn(&mut P, &mut Context<'_, P>, Timestamp) -> Result<()>;
pub(crate) type HeldFn<P> = fn(&mut P, &mut Context<'_, P>) -> Result<Option<Timestamp>>;

/// A *watcher*: an `on_change` callback, wrapped in the code that decodes the change for it.
pub(crate) type WatcherFn<P> =
    Arc<dyn Fn(&mut P, &mut Context<'_, P>, PendingChange) -> Result<()> + Send + Sync>;

/// A store of timers with its `on_timer` callback, whose key and value types are erased.
pub(crate) trait TimerHook<P>: Send + Sync {
    /// Fires one slice of the timers that are due at `now`, and asks to be called again if there are more.
    fn fire_due(&self, processor: &mut P, ctx: &mut Context<'_, P>, now: Timestamp) -> Result<()>;
    /// Whether time downstream has to wait for the timers, since their due times are stream times.
    fn holds_stream_time(&self) -> bool;
    fn earliest_due(&self, ctx: &mut Context<'_, P>) -> Result<Option<Timestamp>>;
}

/// The callbacks that a processor has registered. They are kept outside the processor, so that each can be
/// called with a `&mut` to the processor.
pub(crate) struct Hooks<P> {
    pub punctuators: HashMap<Punctuator, PunctuatorFn<P>>,
    /// The punctuator call that is running now, if any.
    pub running: Option<Call>,
    /// The `on_change` callbacks, each with the index of its store in the task's state.
    pub watchers: Vec<(usize, WatcherFn<P>)>,
    /// Gives the earliest timestamp of the results that the processor holds back.
    pub earliest_held: Option<HeldFn<P>>,
    /// The stores of timers, each with the punctuator whose calls fire them.
    pub timers: Vec<(Punctuator, Arc<dyn TimerHook<P>>)>,
}
