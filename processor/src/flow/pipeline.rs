//! The *pipeline*: a task's async calls in flight, and the records and ticks that wait their turn behind
//! them.
//!
//! A node's *stage* counts the async nodes upstream of it (see `topology::stages`). Each stage after the
//! first has a queue, in the order of arrival. A call holds its place in the queue of the stage after its
//! node's. The task commits only when every queue is empty.
//!
//! A *call* is an async node's future for one record, and a *tick* is a due run of a stream-time punctuator.

use std::collections::hash_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use millbeck_core::Timestamp;
use millbeck_stores::TaskState;

use super::graph::SubTopology;
use super::{Flow, Halted, Provenance, Step};
use crate::access::Tools;

/// When this many calls wait for one key, the task takes no more input. The calls of a key run one after
/// another, and a commit has to wait for all of them.
const LONGEST_LINE: usize = 8;
/// The pipeline holds this many entries for each call that may be in flight, and at least `LEAST_HELD`.
/// That is how much can wait behind a slow call.
const HELD_PER_CALL: usize = 16;
const LEAST_HELD: usize = 1024;

/// What a task lends to its async calls while it polls them, so that they can use its stores.
pub(crate) struct Loan {
    /// The task's stores. They are here only while the task polls its calls.
    pub state: Option<TaskState>,
    pub tools: Tools,
    pub now: Timestamp,
}

/// What is done at a node when an entry's turn comes.
pub(crate) type Delivery =
    Box<dyn FnOnce(&mut dyn Step, &mut Flow<'_>) -> Result<(), Halted> + Send>;

/// The input record and stream time at which an entry was made. They are restored when it is delivered.
pub(crate) struct Scene {
    pub origin: Option<(usize, i64)>,
    pub stream_time: Option<Timestamp>,
    /// The hash of the record's key, if the task needs that to find the key's time before a rescale.
    pub key_hash: Option<u32>,
    pub provenance: Provenance,
}

/// What an entry is waiting to do.
pub(crate) enum Job {
    /// An async call. `key` is the hash of its record's key, or `None` if calls of one key may overlap.
    /// `future` is taken when the call starts, and `result` is set when it ends.
    Call {
        key: Option<u64>,
        future: Option<BoxFuture<'static, Delivery>>,
        result: Option<Delivery>,
    },
    /// A record or a watermark that must not overtake the calls before it.
    Record(Delivery),
    Tick(Delivery),
}

/// One place in a stage's queue.
pub(crate) struct Entry {
    pub node: usize,
    /// The stage in which the entry is delivered. It may have to wait in the queues of earlier stages
    /// first.
    pub stage: usize,
    pub scene: Scene,
    pub job: Job,
}

impl Entry {
    fn is_ready(&self) -> bool {
        !matches!(self.job, Job::Call { result: None, .. })
    }
}

/// Identifies an entry: the stage of its queue, and its sequence number.
type Ticket = (usize, u64);

/// Decides when each call of one async node may start: at most `limit` at once, and one for each key.
#[derive(Default)]
struct Gate {
    limit: usize,
    running: usize,
    /// The calls that can start as soon as fewer than `limit` are running.
    ready: BTreeSet<Ticket>,
    /// For the hash of each key that has a call, the later calls that wait for that one.
    lines: HashMap<u64, VecDeque<Ticket>>,
    /// The number of calls in all `lines`.
    lined_up: usize,
    /// The number of `lines` that have reached `LONGEST_LINE`.
    long_lines: usize,
}

impl Gate {
    /// Registers a new call. It is ready to start unless an earlier call has its key.
    fn admit(&mut self, key: Option<u64>, ticket: Ticket) {
        match key.map(|key| self.lines.entry(key)) {
            Some(Slot::Occupied(mut line)) => {
                line.get_mut().push_back(ticket);
                self.lined_up += 1;
                self.long_lines += usize::from(line.get().len() == LONGEST_LINE);
                return;
            }
            Some(Slot::Vacant(line)) => drop(line.insert(VecDeque::new())),
            None => {}
        }
        self.ready.insert(ticket);
    }

    /// Makes the next call that waits for this key ready, or frees the key if none waits.
    fn pass_key_on(&mut self, key: Option<u64>) {
        let Some(Slot::Occupied(mut line)) = key.map(|key| self.lines.entry(key)) else { return };
        self.long_lines -= usize::from(line.get().len() == LONGEST_LINE);
        match line.get_mut().pop_front() {
            Some(next) => {
                self.lined_up -= 1;
                self.ready.insert(next);
            }
            None => drop(line.remove()),
        }
    }

    fn has_room(&self) -> bool {
        self.running + self.ready.len() < self.limit
            && self.lined_up < self.limit
            && self.long_lines == 0
    }
}

/// The queues and the running calls of one task.
pub(crate) struct Pipeline {
    pub graph: Arc<SubTopology>,
    pub loan: Arc<Mutex<Loan>>,
    /// The queue of each stage, by sequence number. The queue of stage 0 stays empty.
    queues: Vec<BTreeMap<u64, Entry>>,
    /// The gate of each async node, by the node's index.
    gates: BTreeMap<usize, Gate>,
    running: FuturesUnordered<BoxFuture<'static, (Ticket, Delivery)>>,
    /// Calls that have ended, and whose results may overtake the entries before them.
    unordered: VecDeque<Ticket>,
    /// The sequence number of the latest entry.
    issued: u64,
    /// The number of entries at which the task stops taking input.
    capacity: usize,
    /// The number of entries in all queues.
    held: usize,
    held_bytes: usize,
    /// The number of entries that may start calls, or may write a store which an earlier stage reads. The
    /// task takes no input while there are any.
    fences: usize,
    /// Whether a call's writes are taken back if its result is skipped.
    undoes: bool,
}

impl Pipeline {
    pub fn new(graph: Arc<SubTopology>, loan: Loan, undoes: bool) -> Self {
        let limits =
            graph.nodes.iter().enumerate().filter_map(|(at, it)| Some((at, it.calls?.limit)));
        let capacity = limits.clone().fold(0, |sum: usize, (_, limit)| sum.saturating_add(limit));
        Self {
            loan: Arc::new(Mutex::new(loan)),
            queues: (0..=graph.stages).map(|_| BTreeMap::new()).collect(),
            gates: limits.map(|(node, limit)| (node, Gate { limit, ..Gate::default() })).collect(),
            running: FuturesUnordered::new(),
            unordered: VecDeque::new(),
            issued: 0,
            capacity: capacity.saturating_mul(HELD_PER_CALL).max(LEAST_HELD),
            held: 0,
            held_bytes: 0,
            fences: 0,
            undoes,
            graph,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// The size of the input records that the entries came from.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether the task may take another input record.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.is_empty()
            || (self.held < self.capacity
                && self.fences == 0
                && self.gates.values().all(Gate::has_room))
    }

    /// Whether a node can start another call. This is always true of a node that is not async.
    pub fn has_room_at(&self, node: usize) -> bool {
        self.gates.get(&node).is_none_or(Gate::has_room)
    }

    /// The stream time of the oldest entry, which may itself be `None`. The outer `None` means that there
    /// is no entry.
    pub fn oldest_time(&self) -> Option<Option<Timestamp>> {
        self.queues.iter().filter_map(|it| Some(it.first_key_value()?.1.scene.stream_time)).min()
    }

    /// The first stage after `from`, up to and including `to`, whose queue is not empty.
    pub fn obstacle(&self, from: usize, to: usize) -> Option<usize> {
        (from + 1..=to).find(|&stage| !self.queues[stage].is_empty())
    }

    /// Whether the entry counts in `fences`.
    fn is_fence(&self, entry: &Entry) -> bool {
        match entry.job {
            Job::Call { .. } => false,
            Job::Tick(_) if self.gates.contains_key(&entry.node) => true,
            Job::Record(_) | Job::Tick(_) => self.graph.shares_across_stages,
        }
    }

    pub fn push(&mut self, stage: usize, entry: Entry) {
        self.issued += 1;
        self.held += 1;
        self.held_bytes += entry.scene.provenance.bytes;
        self.fences += usize::from(self.is_fence(&entry));
        if let (Job::Call { key, .. }, Some(gate)) = (&entry.job, self.gates.get_mut(&entry.node)) {
            gate.admit(*key, (stage, self.issued));
        }
        self.queues[stage].insert(self.issued, entry);
    }

    /// The number of the latest entry.
    pub fn issued(&self) -> u64 {
        self.issued
    }

    /// Makes every entry after the one with this number do nothing when its turn comes, to undo a skipped
    /// record. None of those entries has been polled yet.
    pub fn cancel_after(&mut self, number: u64) {
        let nothing = || -> Delivery { Box::new(|_, _| Ok(())) };
        for (_, entry) in self.queues.iter_mut().flat_map(|queue| queue.range_mut(number + 1..)) {
            match &mut entry.job {
                Job::Call { future, .. } => *future = Some(Box::pin(std::future::ready(nothing()))),
                Job::Record(delivery) | Job::Tick(delivery) => *delivery = nothing(),
            }
        }
    }

    /// Starts and polls calls, until all that may run are waiting.
    pub fn poll(&mut self, cx: &mut Context<'_>) {
        loop {
            for gate in self.gates.values_mut() {
                while gate.running < gate.limit
                    && let Some(ticket @ (stage, number)) = gate.ready.pop_first()
                    && let Some(Entry { job: Job::Call { future, .. }, .. }) =
                        self.queues[stage].get_mut(&number)
                    && let Some(future) = future.take()
                {
                    gate.running += 1;
                    self.running.push(Box::pin(future.map(move |result| (ticket, result))));
                }
            }
            let Poll::Ready(Some((ticket, delivery))) = self.running.poll_next_unpin(cx) else {
                return;
            };
            if let Some(Entry { node, job: Job::Call { key, result, .. }, .. }) =
                self.queues[ticket.0].get_mut(&ticket.1)
                && let Some(gate) = self.gates.get_mut(node)
            {
                *result = Some(delivery);
                gate.running -= 1;
                // Start the key's next call now, unless it must first see what delivering this result
                // writes or undoes. In that case `take_due` starts it.
                let has_stores = self.graph.nodes[*node].own_stores().next().is_some();
                if !(self.graph.shares_across_stages || self.undoes && has_stores) {
                    gate.pass_key_on(key.take());
                }
                if self.graph.nodes[*node].calls.is_some_and(|calls| !calls.in_order) {
                    self.unordered.push_back(ticket);
                }
            }
        }
    }

    /// The next entry to deliver: a result that may overtake, or else a queue's ready head, later stages
    /// first.
    fn due(&self) -> Option<Ticket> {
        let heads = self.queues.iter().enumerate().rev().filter_map(|(stage, queue)| {
            queue.first_key_value().filter(|(_, entry)| entry.is_ready()).map(|it| (stage, *it.0))
        });
        self.unordered.front().copied().into_iter().chain(heads).next()
    }

    pub fn has_due(&self) -> bool {
        self.due().is_some()
    }

    /// Takes an entry whose turn has come, and that has no further queue to wait in. Gives its node, stage,
    /// scene and delivery, and whether it is a tick.
    pub fn take_due(&mut self) -> Option<(usize, usize, Scene, Delivery, bool)> {
        loop {
            let (stage, number) = self.due()?;
            self.unordered.pop_front();
            let entry = self.queues[stage].remove(&number)?;
            self.held -= 1;
            self.held_bytes -= entry.scene.provenance.bytes;
            self.fences -= usize::from(self.is_fence(&entry));
            if let Some(next) = self.obstacle(stage, entry.stage) {
                self.push(next, entry);
                continue;
            }
            let is_tick = matches!(entry.job, Job::Tick(_));
            let delivery = match entry.job {
                Job::Call { key, result, .. } => {
                    self.gates.get_mut(&entry.node)?.pass_key_on(key);
                    result?
                }
                Job::Record(delivery) | Job::Tick(delivery) => delivery,
            };
            return Some((entry.node, entry.stage, entry.scene, delivery, is_tick));
        }
    }
}
