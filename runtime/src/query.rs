//! Reading a running application's stores from outside its tasks.

use dashmap::DashMap;
use millbeck_core::partitioner::partition_for_key;
use millbeck_core::{Error, ErrorKind, TaskId};
use millbeck_processor::store::{KeyValue, Store};
use millbeck_stores::{Now, TaskState, View};
use tokio::sync::{mpsc, oneshot, watch};

use crate::cluster::Result;
use crate::instance::Instance;

const WAITING_QUERIES: usize = 64;

/// A read that a task's actor runs between two records.
pub(crate) type Query = Box<dyn FnOnce(&TaskState, Now) + Send>;

/// The tasks that are restored and running here.
#[derive(Default)]
pub(crate) struct Registry {
    tasks: DashMap<TaskId, mpsc::Sender<Query>>,
    changes: watch::Sender<()>,
}

impl Registry {
    /// The task counts as live until the receiver is dropped.
    pub fn register(&self, task: TaskId) -> mpsc::Receiver<Query> {
        let (queries, receiver) = mpsc::channel(WAITING_QUERIES);
        self.tasks.insert(task, queries);
        self.changes.send_replace(());
        receiver
    }

    pub fn unregister(&self, task: TaskId) {
        self.tasks.remove(&task);
        self.changes.send_replace(());
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn live_tasks(&self) -> Vec<TaskId> {
        let mut tasks: Vec<TaskId> = self
            .tasks
            .iter()
            .filter(|entry| !entry.is_closed())
            .map(|entry| *entry.key())
            .collect();
        tasks.sort_unstable();
        tasks
    }

    /// `None` if the task is not live.
    async fn ask<T: Send + 'static>(
        &self,
        task: TaskId,
        read: impl FnOnce(&TaskState, Now) -> T + Send + 'static,
    ) -> Option<T> {
        let queries = self.tasks.get(&task)?.clone();
        let (reply, answer) = oneshot::channel();
        queries.send(Box::new(move |state, now| drop(reply.send(read(state, now))))).await.ok()?;
        answer.await.ok()
    }
}

pub(crate) async fn get<K: Send + 'static, V: Send + 'static>(
    instance: &Instance,
    store: &Store<KeyValue<K, V>>,
    key: &K,
) -> Result<Option<V>> {
    let name = store.name();
    let found = instance.topology.sub_topologies().iter().enumerate().find_map(|(sub, plan)| {
        let index = plan.stores.iter().position(|other| *other.name == *name)?;
        let store =
            Some(&plan.stores[index]).filter(|found| found.layout == store.plan().layout)?;
        Some((sub, index, store.codec::<K, V>()?))
    });
    let (sub, index, codec) = found.ok_or_else(|| {
        Error::new(ErrorKind::Topology, format!("this application has no store {name:?}"))
    })?;
    let bad_key = |cause| {
        Error::new(ErrorKind::Produce, format!("cannot encode a key of the store {name:?}"))
            .caused_by(cause)
    };
    let Some(key) = codec.encode_key(key, &mut Vec::new()).map_err(bad_key)?.map(<[u8]>::to_vec)
    else {
        return Ok(None);
    };

    // A processor may store any key, so the partition that the key hashes to is only the likeliest.
    let partitions = instance.layout().task_count(sub);
    let likeliest = partition_for_key(&key, partitions);
    let mut not_live = None;
    for partition in (likeliest..partitions).chain(0..likeliest) {
        let (task, key) = (TaskId::new(sub as u32, partition), key.clone());
        let read = move |state: &TaskState, now| {
            state.stores[index].get(View::Committed, &key, now, <[u8]>::to_vec)
        };
        match instance.registry.ask(task, read).await.transpose()? {
            Some(Some(value)) => {
                let bad_value = |cause| {
                    Error::new(
                        ErrorKind::Decode,
                        format!("a value in the store {name:?} does not decode"),
                    )
                    .caused_by(cause)
                };
                return codec.value.deserialize(&value).map(Some).map_err(bad_value);
            }
            Some(None) => {}
            None => not_live = not_live.or(Some(task)),
        }
    }
    not_live.map_or(Ok(None), |task| {
        let error = Error::new(
            ErrorKind::Unavailable,
            format!("a part of the store {name:?} is not ready on this instance"),
        );
        Err(error.in_task(task).advise("It is loading, or another instance has it. Try again"))
    })
}
