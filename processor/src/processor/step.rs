//! The adapter that runs a [`Processor`] as a node of a task.
//!
//! A task calls each node through the trait `Step`, and hands it a `Flow`: its view of the task and of the
//! nodes downstream. A *watcher* is an `on_change` callback. A *savepoint* is a state to which the task goes
//! back if the error policy skips a failed callback.

use anyhow::{Context as _, Result};
use millbeck_core::{AnyRecord, Error, ErrorKind, Timestamp, catch_panic};
use millbeck_stores::{Released, Stamp, TaskState};

use super::context::{Context, Hooks};
use super::{PROCESSOR_FAILED, Processor};
use crate::flow::{Flow, Halted, Parcel, Step};
use crate::origin::Origin;
use crate::plan::Conduct;
use crate::punctuation::Call;
use crate::wrapper::{CallKind, ProcessorCall, Wrapper};

/// A user's processor as a node of a task.
pub(crate) struct ProcessorStep<P> {
    processor: P,
    /// The callbacks that the processor has registered.
    hooks: Hooks<P>,
    initialized: bool,
    /// Changes that were taken from a record cache but not yet delivered, with the index of their watcher.
    releasing: Option<(usize, Released)>,
}

impl<P: Processor> ProcessorStep<P> {
    pub fn new(processor: P) -> Self {
        let (punctuators, running, watchers, earliest_held, timers) = Default::default();
        let hooks = Hooks { punctuators, running, watchers, earliest_held, timers };
        Self { processor, hooks, initialized: false, releasing: None }
    }

    /// Runs one of the processor's methods or callbacks, and puts its error or panic to the error policy.
    /// `kind` is `None` for a call that the user's wrapper is not to see.
    #[inline(always)]
    fn call(
        &mut self,
        flow: &mut Flow<'_>,
        kind: Option<CallKind>,
        stamp: &Stamp,
        code: impl FnOnce(&mut P, &mut Context<'_, P>) -> Result<()>,
    ) -> Result<(), Halted> {
        if flow.plan().timing.conduct == Conduct::Unknown {
            flow.env.provenance.timestamp = stamp.timestamp;
        }
        let undoes = flow.env.undoes_callbacks();
        if undoes {
            flow.env.set_savepoint();
        }
        let outcome = match kind.filter(|_| flow.env.settings.wrapper.is_some()) {
            None => self.run(flow, stamp, code),
            Some(kind) => {
                wrapped(flow, kind, stamp.timestamp, Box::new(|flow| self.run(flow, stamp, code)))
            }
        };
        if undoes {
            flow.env.end_savepoint(outcome.is_err());
        }
        flow.settle(outcome, ErrorKind::Processing, PROCESSOR_FAILED)
    }

    #[inline(always)]
    fn run(
        &mut self,
        flow: &mut Flow<'_>,
        stamp: &Stamp,
        code: impl FnOnce(&mut P, &mut Context<'_, P>) -> Result<()>,
    ) -> Result<()> {
        let mut ctx = Context::new(flow.reborrow(), &mut self.hooks, stamp);
        catch_panic(|| code(&mut self.processor, &mut ctx))
    }

    /// Delivers `changes` to the watcher at `index`.
    ///
    /// A record cache can release very many changes at once. With `sliced`, delivery stops when the task's
    /// `release_allowance` is spent, and the rest waits in `releasing`.
    fn hand_on(
        &mut self,
        flow: &mut Flow<'_>,
        index: usize,
        mut changes: Released,
        sliced: bool,
    ) -> Result<(), Halted> {
        let (watcher, outer) = (self.hooks.watchers[index].1.clone(), flow.env.origin);
        while !(sliced && flow.env.release_allowance == 0)
            && let Some(change) = changes.next()
        {
            flow.env.release_allowance -= usize::from(sliced);
            flow.env.origin = change.stamp.origin;
            if sliced {
                flow.env.sample_held_up();
                flow.note_cached_key(self.hooks.watchers[index].0, &change.key);
            }
            let stamp = change.stamp.clone();
            self.call(flow, Some(CallKind::StoreChange), &stamp, |processor, ctx| {
                watcher(processor, ctx, change)
            })
            .inspect_err(|_| flow.env.origin = outer)?;
        }
        flow.env.origin = outer;
        flow.env.tools.floors.key_hash.take_if(|_| sliced);
        if !changes.is_empty() {
            self.releasing = Some((index, changes));
        }
        Ok(())
    }

    /// Delivers the changes that this processor has just made before its sibling nodes run, so that the
    /// order stays depth first.
    #[inline]
    fn deliver_own_changes(&mut self, flow: &mut Flow<'_>) -> Result<(), Halted> {
        if !self.hooks.watchers.is_empty() {
            self.deliver_changes(flow, false)?;
        }
        Ok(())
    }
}

/// A processor's call that has yet to be made.
type Run<'a> = Box<dyn FnOnce(&mut Flow<'_>) -> Result<()> + 'a>;

/// Hands a processor's call to the user's wrapper. A panic in the wrapper counts as the processor's.
#[cold]
fn wrapped(flow: &mut Flow<'_>, kind: CallKind, timestamp: Timestamp, run: Run<'_>) -> Result<()> {
    let Some(Wrapper(wrapper)) = flow.env.settings.wrapper.clone() else { return run(flow) };
    let (node, task) = (&*flow.plan().name, flow.env.task);
    let input = flow.env.origin.map(|(input, offset)| (flow.env.partitions[input].clone(), offset));
    let origin = input.as_ref().map(|(at, offset)| Origin {
        topic: &at.topic,
        partition: at.partition,
        offset: *offset,
    });
    let (mut waiting, mut outcome) = (Some(run), None);
    let run = &mut || {
        outcome = waiting.take().map(|run| run(flow));
        matches!(outcome, Some(Ok(())))
    };
    catch_panic(|| Ok(wrapper(ProcessorCall { node, task, kind, timestamp, origin, run })))
        .map(drop)?;
    outcome.context("the processor wrapper has not run the call")?
}

impl<P: Processor> Step for ProcessorStep<P> {
    fn init(&mut self, flow: &mut Flow<'_>) -> Result<(), Halted> {
        let stamp = flow.stamp(flow.env.stream_time.unwrap_or(flow.env.now));
        let mut ctx = Context::new(flow.reborrow(), &mut self.hooks, &stamp);
        if let Err(cause) = catch_panic(|| self.processor.init(&mut ctx)) {
            let error = Error::new(ErrorKind::Processing, "a processor's init failed");
            return Err(flow.halt(error.caused_by(cause)));
        }
        self.initialized = true;
        flow.check()
    }

    fn accept(&mut self, flow: &mut Flow<'_>, mut parcel: Parcel<'_>) -> Result<(), Halted> {
        let record: &P::In = parcel.peek();
        flow.note_arrival(record.timestamp());
        let mut stamp = flow.stamp(record.timestamp());
        if !flow.plan().stores.is_empty() {
            stamp.headers = record.headers().clone();
            if flow.env.tools.sample.is_some() {
                flow.note_changed_key(record);
            }
        }
        self.call(flow, Some(CallKind::Record), &stamp, |processor, ctx| {
            processor.process(ctx, parcel.open())
        })?;
        self.deliver_own_changes(flow)
    }

    fn punctuate(&mut self, flow: &mut Flow<'_>, call: Call) -> Result<(), Halted> {
        let callback = self.hooks.punctuators.get(&call.punctuator).copied();
        let timers = self.hooks.timers.iter().find(|it| it.0 == call.punctuator);
        let timers = timers.map(|(_, hook)| hook.clone());
        if callback.is_none() && timers.is_none() {
            return Ok(());
        }
        self.hooks.running = Some(call);
        self.call(flow, Some(CallKind::Punctuation), &flow.stamp(call.time), |processor, ctx| {
            callback.map_or(Ok(()), |callback| callback(processor, ctx, call.time))?;
            timers.map_or(Ok(()), |timers| timers.fire_due(processor, ctx, call.time))
        })?;
        self.hooks.running = None;
        self.deliver_own_changes(flow)
    }

    fn deliver_changes(&mut self, flow: &mut Flow<'_>, committing: bool) -> Result<(), Halted> {
        if committing && let Some((index, rest)) = self.releasing.take() {
            self.hand_on(flow, index, rest, true)?;
        }
        for index in 0..self.hooks.watchers.len() {
            let store = &mut flow.env.state.stores[self.hooks.watchers[index].0];
            let sliced = committing && store.spec().cached;
            if store.has_changes(committing) && !(sliced && flow.env.release_allowance == 0) {
                let changes = store.take_changes();
                self.hand_on(flow, index, changes, sliced)?;
            }
        }
        Ok(())
    }

    fn is_caching(&self, state: &TaskState) -> bool {
        let mut stores = self.hooks.watchers.iter().map(|&(store, _)| &state.stores[store]);
        self.releasing.is_some() || stores.any(|store| store.has_changes(true))
    }

    fn holds_results(&self, state: &TaskState) -> bool {
        let mut stores = self.hooks.watchers.iter().map(|&(store, _)| &state.stores[store]);
        self.hooks.earliest_held.is_some()
            || self.hooks.timers.iter().any(|it| it.1.holds_stream_time())
            || stores.any(|store| store.spec().cached)
    }

    fn earliest_held(&mut self, flow: &mut Flow<'_>) -> Result<Option<Timestamp>, Halted> {
        let timers = self.hooks.timers.iter().filter(|it| it.1.holds_stream_time());
        let (timers, callback) =
            (Vec::from_iter(timers.map(|it| it.1.clone())), self.hooks.earliest_held);
        if callback.is_none() && timers.is_empty() {
            return Ok(None);
        }
        // If the callback fails and the policy skips the error, the buffer's contents are unknown. `MIN`
        // then keeps time from passing them.
        let mut earliest = Some(Timestamp::MIN);
        self.call(flow, None, &flow.stamp(flow.env.now), |processor, ctx| {
            let mut found = callback.map_or(Ok(None), |callback| callback(processor, ctx))?;
            for timers in timers {
                found = found.into_iter().chain(timers.earliest_due(ctx)?).min();
            }
            earliest = found;
            Ok(())
        })?;
        Ok(earliest)
    }

    fn close(&mut self) -> Result<()> {
        if self.initialized { self.processor.close() } else { Ok(()) }
    }
}
