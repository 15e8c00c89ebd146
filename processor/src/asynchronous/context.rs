//! `AsyncContext`, through which an async processor reaches its task. A *call* is one run of the processor,
//! for one record. What a call forwards is kept until the call has ended.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};

use anyhow::{Result, bail, ensure};
use millbeck_core::{AnyRecord, TaskId, Timestamp, TopicPartition};
use millbeck_stores::{Now, Stamp, TrackedWrites};

use super::AsyncProcessor;
use crate::access::{Access, StoreKind};
use crate::floors::Floors;
use crate::flow::graph::{MAIN_PORT, SubTopology};
use crate::flow::pipeline::Loan;
use crate::flow::undo::CallWrites;
use crate::flow::{Flow, Halted};
use crate::origin::Origin;
use crate::placement::Sample;
use crate::plan::{Calls, StorePlace};
use crate::processor::Branch;

/// Sends one record that a call has forwarded to the node's children.
type Forward = Box<dyn FnOnce(&mut Flow<'_>) -> Result<(), Halted> + Send>;

/// Lets one call of an [`AsyncProcessor`] forward records, open stores and retry.
pub struct AsyncContext<P> {
    /// The task's stores, which are here only while the task polls its calls.
    loan: Arc<Mutex<Loan>>,
    graph: Arc<SubTopology>,
    node: usize,
    task: TaskId,
    calls: Calls,
    /// The timestamp, headers and origin that the call's store writes inherit from its record.
    stamp: Stamp,
    origin: Option<(TopicPartition, i64)>,
    /// The task's clocks when the record came.
    clocks: Now,
    stream_time: Option<Timestamp>,
    /// The times that the task's keys had reached before a rescale.
    floors: Floors,
    forwarded: Mutex<Vec<Forward>>,
    /// `Some` if the call's record is in the sample whose keys are checked.
    sample: Option<Box<Sample>>,
    /// The call's writes, each with its store's index. They are tracked only if the policy may skip the
    /// call.
    writes: Option<Mutex<Vec<(usize, TrackedWrites)>>>,
    processor: PhantomData<fn(P)>,
}

millbeck_core::debug_by_name!(AsyncContext<P>);

impl<P: AsyncProcessor> AsyncContext<P> {
    pub(super) fn new(flow: &Flow<'_>, record: &P::In, calls: Calls) -> Self {
        let env = &*flow.env;
        Self {
            loan: env.pipeline.loan.clone(),
            graph: env.pipeline.graph.clone(),
            node: flow.node,
            task: env.task,
            calls,
            stamp: Stamp { headers: record.headers().clone(), ..flow.stamp(record.timestamp()) },
            origin: env.origin.map(|(input, offset)| (env.partitions[input].clone(), offset)),
            clocks: env.clocks(),
            stream_time: env.told_stream_time(),
            floors: env.tools.floors.clone(),
            forwarded: Mutex::default(),
            sample: env.tools.sample.clone(),
            writes: env.settings.error_policy.undoes().then(Mutex::default),
            processor: PhantomData,
        }
    }

    /// What the call has forwarded, and what it has written.
    pub(super) fn into_effects(self) -> (Vec<Forward>, CallWrites) {
        let writes = self.writes.map(|it| it.into_inner().unwrap_or_else(PoisonError::into_inner));
        let writes = CallWrites { stamp: self.stamp, by_store: writes.unwrap_or_default() };
        (self.forwarded.into_inner().unwrap_or_else(PoisonError::into_inner), writes)
    }

    /// Keeps a record for the node's output `port` until the call has ended.
    fn hold<T: Send + 'static>(&self, port: usize, record: T) {
        let mut forwarded = self.forwarded.lock().unwrap_or_else(PoisonError::into_inner);
        forwarded.push(Box::new(move |flow| flow.forward(port, record)));
    }

    /// Queues a record for every child of the processor's node. The children get it once the call has
    /// ended, and only if the call has succeeded.
    ///
    /// # Errors
    /// Never fails. An error downstream goes to the error policy after the call has ended.
    pub fn forward(&self, record: P::Out) -> Result<()> {
        self.hold(MAIN_PORT, record);
        Ok(())
    }

    /// As [`forward`](Self::forward), for one chosen child: the one that was connected to `branch`.
    ///
    /// # Errors
    /// If `branch` belongs to another processor.
    pub fn forward_to<T: Send + 'static>(&self, branch: Branch<T>, record: T) -> Result<()> {
        ensure!(
            branch.node == self.graph.nodes[self.node].id,
            "this branch belongs to another processor"
        );
        self.hold(branch.port, record);
        Ok(())
    }

    /// Opens an attached store and runs `work` on it. Nothing else touches the store while `work` runs.
    ///
    /// Across an await, other calls can change any key but that of this call's own record. A wall-clock
    /// punctuator or a TTL can change that key too.
    ///
    /// # Errors
    /// The error that `work` returns. It also fails inside another `work`, since a call can have only one
    /// store open at a time, and once the task has dropped the call.
    pub fn store<S: StoreKind, T>(
        &self,
        store: S,
        work: impl FnOnce(&mut S::View<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut loan = match self.loan.try_lock() {
            Ok(loan) => loan,
            Err(TryLockError::Poisoned(loan)) => loan.into_inner(),
            Err(TryLockError::WouldBlock) => bail!("a call can have only one store open at a time"),
        };
        let Loan { state: Some(state), tools, now } = &mut *loan else {
            bail!("the call has been dropped, so its stores are closed");
        };
        tools.sample.clone_from(&self.sample);
        tools.floors.clone_from(&self.floors);
        let now = Now { wall: *now, ..self.clocks };
        let place = self.graph.nodes[self.node].store_place(store.id());
        let tracked = match (place, &self.writes) {
            (Some(StorePlace::Own(index)), Some(writes)) => Some((index, writes)),
            _ => None,
        };
        tracked.inspect(|&(index, _)| state.stores[index].track_writes());
        let access = place.map(|place| {
            Access::new(self.graph.store(place), place, state, tools, now, &self.stamp)
        });
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut S::view(access))));
        if let Some((index, writes)) = tracked {
            let made = (index, state.stores[index].take_tracked());
            writes.lock().unwrap_or_else(PoisonError::into_inner).push(made);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs `attempt` until it succeeds, with the node's [`retries`](Calls::retries) and backoff. A
    /// whole call is never retried, because its writes would be made twice.
    ///
    /// # Errors
    /// The last attempt's error, once no retry is left. An attempt that outlasts the
    /// [`attempt_timeout`](Calls::attempt_timeout) counts as failed.
    pub async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        self.calls.retry(attempt).await
    }

    /// The input record that led to this call. `None` if a punctuator did.
    pub fn origin(&self) -> Option<Origin<'_>> {
        let (from, offset) = self.origin.as_ref()?;
        Some(Origin { topic: &from.topic, partition: from.partition, offset: *offset })
    }

    /// The task that the call runs in.
    pub fn task(&self) -> TaskId {
        self.task
    }

    /// The task's stream time when the record came. Later records do not move it.
    pub fn stream_time(&self) -> Option<Timestamp> {
        self.stream_time
    }
}
