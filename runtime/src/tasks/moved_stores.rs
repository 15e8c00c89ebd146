//! Lets operators' memos follow their stores, when a new topology puts a store in another sub-topology. That
//! happens when a repartition is added, removed or renamed before the store.
//!
//! A *memo* is a named number in the metadata of a task's input offsets, such as how far final results have
//! been emitted. A moved store has other inputs, so its task *inherits* the memos from the old ones. Without
//! them it would emit results a second time.
//!
//! A task also commits a memo with the id of each of its changelogs, and that *label* shows whose memos to
//! inherit. The old inputs may still be read, by a task whose commits replace their memos. That task therefore
//! *carries* a copy of them, until the store's new task has committed.
//!
//! A store can move back to inputs that still have its memos from long ago. So its moves are counted, in one
//! more memo, and the memos with the highest count hold.

use std::sync::Arc;

use millbeck_core::partitioner::hash_key;
use millbeck_core::{TaskId, TopicPartition};
use millbeck_processor::task::Remembered;
use millbeck_processor::task::memo_names::{CARRIED, Scope};
use tokio::sync::OnceCell;

use crate::cluster::{CommittedOffset, Result, offsets};
use crate::group::losses::topics::{ID_MEMO, id_memo};
use crate::topics::{AppContext, Topics};

/// The prefix of the memo that counts a store's moves. The hash of its changelog's name follows.
const MOVES: &str = "~m";

/// The name of the memo that counts the moves of the store with this changelog.
pub(crate) fn moves_memo(changelog: &str) -> Arc<str> {
    format!("{MOVES}{:08x}", hash_key(changelog.as_bytes())).into()
}

type Memo = (Arc<str>, i64);

fn of_operators(memos: &[Memo]) -> Remembered {
    memos.iter().filter(|(name, _)| Scope::of(name) == Scope::Operator).cloned().collect()
}

/// The carried memos among `memos`, under their own names.
fn carried_in(memos: &[Memo]) -> Remembered {
    memos.iter().filter_map(|(name, it)| Some((name.strip_prefix(CARRIED)?.into(), *it))).collect()
}

fn memos_of(committed: Vec<Option<CommittedOffset>>) -> Vec<Remembered> {
    committed.iter().flatten().map(offsets::memos).collect()
}

/// A store with a changelog, as memos show it.
struct Store {
    label: Memo,
    /// The name of the memo that counts its moves.
    moves: Arc<str>,
}

impl Store {
    fn all_of((app, topics): (&AppContext, &Topics), sub_topology: u32) -> Vec<Self> {
        let store = |changelog: String| {
            Some(Self { label: id_memo(topics, &changelog)?, moves: moves_memo(&changelog) })
        };
        let plans = app.topology.sub_topologies()[sub_topology as usize].stores.iter();
        plans.filter_map(|plan| store(plan.changelog_topic(app.config.application_id())?)).collect()
    }

    /// How often the store had moved when `memos` were committed. `None` if their task did not have it.
    fn moves_in(&self, memos: &[Memo]) -> Option<i64> {
        let counts = memos.iter().filter(|(name, _)| *name == self.moves).map(|&(_, count)| count);
        memos.contains(&self.label).then(|| counts.max().unwrap_or(0))
    }

    /// The store's latest memos and the count of its moves, unless those are the task's `own`. They may be in
    /// the `others` that were committed for other inputs, or be carried in its own after a rollback.
    fn later_than(&self, own: &[Memo], others: &[Remembered]) -> Option<(i64, Remembered)> {
        let sets = others.iter().flat_map(|memos| [of_operators(memos), carried_in(memos)]);
        let mut sets = Vec::from_iter(sets.chain([carried_in(own)]));
        let latest = sets.iter().filter_map(|set| self.moves_in(set)).max()?;
        sets.retain(|set| self.moves_in(set) == Some(latest));
        (Some(latest) > self.moves_in(own)).then(|| (latest, sets.concat()))
    }
}

/// What a task's takeover adds to the memos of its inputs.
#[derive(Default)]
pub(crate) struct MovedMemos {
    /// Those that its operators find as if they had committed them here.
    pub inherited: Remembered,
    /// Those that each of its commits must have: the carried ones, and the counts of moves.
    pub constant: Remembered,
}

/// Finds moved stores' memos for the tasks of one instance.
#[derive(Default)]
pub(crate) struct MovedStores {
    /// The partitions that had offsets when this instance first asked. An earlier topology can have read no
    /// others, though this one may not read them all.
    earlier_inputs: OnceCell<Vec<TopicPartition>>,
}

impl MovedStores {
    /// `own` are the memos of the task's inputs.
    pub async fn memos_for(
        &self,
        (app, topics): (&AppContext, &Topics),
        task: TaskId,
        own: &[Memo],
    ) -> Result<MovedMemos> {
        let mut moved = MovedMemos::default();
        let stores = Store::all_of((app, topics), task.sub_topology);
        let mut others = Vec::new();
        let partitions = if stores.is_empty() {
            Vec::new()
        } else {
            self.other_inputs((app, topics), task).await?
        };
        if !partitions.is_empty() {
            others = memos_of(app.cluster.committed_so_far(partitions.clone()).await?);
            // Only after a move is it worth waiting for the open transactions of other tasks.
            if stores.iter().any(|store| store.later_than(own, &others).is_some()) {
                others = memos_of(app.cluster.committed(partitions).await?);
            }
        }
        for store in stores {
            let later = store.later_than(own, &others);
            let moves =
                later.as_ref().map(|(moves, _)| moves.saturating_add(1)).or(store.moves_in(own));
            moved
                .constant
                .extend(moves.filter(|&moves| moves > 0).map(|moves| (store.moves, moves)));
            moved.inherited.extend(later.into_iter().flat_map(|(_, memos)| memos));
        }
        moved.constant.extend(to_carry((app, topics), task, own).await?);
        Ok(moved)
    }

    /// The partitions with the task's number that it does not read, and that an earlier topology may have.
    async fn other_inputs(
        &self,
        (app, topics): (&AppContext, &Topics),
        task: TaskId,
    ) -> Result<Vec<TopicPartition>> {
        let list = || async {
            let offsets = app.cluster.offsets_of(app.config.application_id()).await;
            offsets.map(|offsets| Vec::from_iter(offsets.into_keys()))
        };
        let own = Vec::from_iter(topics.plan.inputs_of(task).map(|(_, at)| at));
        let all = self.earlier_inputs.get_or_try_init(list).await?.iter();
        Ok(all.filter(|at| at.partition == task.partition && !own.contains(at)).cloned().collect())
    }
}

/// The memos that `task` must carry for the stores that have left it.
async fn to_carry(
    (app, topics): (&AppContext, &Topics),
    task: TaskId,
    own: &[Memo],
) -> Result<Remembered> {
    let (sets, mut carried) = ([of_operators(own), carried_in(own)], Remembered::new());
    let others =
        (0..app.topology.sub_topologies().len() as u32).filter(|&it| it != task.sub_topology);
    for sub_topology in others {
        for store in Store::all_of((app, topics), sub_topology) {
            let Some(set) = sets.iter().find(|set| set.contains(&store.label)) else { continue };
            let heir = TaskId::new(sub_topology, task.partition);
            let inputs = Vec::from_iter(topics.plan.inputs_of(heir).map(|(_, at)| at));
            if inputs.is_empty() {
                continue;
            }
            let committed = memos_of(app.cluster.committed(inputs).await?).concat();
            if store.moves_in(&committed) <= store.moves_in(set) {
                // With the label of a store that has stayed, the copy would later pass for that store's memos.
                let copy =
                    set.iter().filter(|memo| **memo == store.label || !memo.0.starts_with(ID_MEMO));
                carried.extend(copy.map(|(name, it)| (format!("{CARRIED}{name}").into(), *it)));
            }
        }
    }
    // Each input has a copy of every memo, and several stores may have left.
    carried.sort();
    carried.dedup();
    Ok(carried)
}
