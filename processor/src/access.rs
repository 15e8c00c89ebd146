//! How a node opens a store.
//!
//! A node keeps a *handle*, whose type is a [`StoreKind`]. The task turns the handle into an [`Access`],
//! which borrows the store's bytes. The kind wraps that in a typed *view*. The module `store` has the kinds
//! and their views.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::Result;
use millbeck_core::serdes::Pending;
use millbeck_core::{Error, ErrorKind, Serde};
use millbeck_stores::{ByteStore, Now, Stamp, TaskState};

use crate::floors::{Floors, OverdueTimers};
use crate::placement::Sample;
use crate::plan::{Id, StorePlace, StorePlan};

/// A kind of store, and the handle by which a processor opens one. Only Millbeck implements this.
#[diagnostic::on_unimplemented(note = "a processor opens a store by the handle that `attach` gave")]
pub trait StoreKind: Copy + Send + 'static {
    /// The open store.
    type View<'a>;

    #[doc(hidden)]
    fn handle(id: Id) -> Self;
    #[doc(hidden)]
    fn id(self) -> Id;
    #[doc(hidden)]
    fn view(access: Option<Access<'_>>) -> Self::View<'_>;
}

/// A kind of store that is a map from row keys to values, and so can be watched, cached and walked
/// with a cursor: every kind but the versioned one. Only Millbeck implements this.
pub trait RowKind: StoreKind {
    /// What the store's key serde encodes.
    type Key: Send + 'static;
    /// The key of a row: the record's key, with its window or session if it has one.
    type RowKey: Send + 'static;
    /// What the store's value serde encodes.
    type Value: Send + 'static;

    #[doc(hidden)]
    fn row_key(
        serde: &dyn Serde<Item = Self::Key>,
        plan: &StorePlan,
        bytes: &[u8],
    ) -> Result<Self::RowKey>;
}

/// A row's value after and before a change. `None` means that the row is absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change<V> {
    /// The value now.
    pub new: Option<V>,
    /// The value that the callback was last told of. A record cache hides the values in between.
    pub old: Option<V>,
}

/// An instance's global stores, which all its tasks read. The lock is never held across a processor's code.
#[derive(Clone, Default)]
pub struct GlobalState(Arc<RwLock<TaskState>>);

impl GlobalState {
    /// Shares the stores.
    pub fn new(state: TaskState) -> Self {
        Self(Arc::new(RwLock::new(state)))
    }

    /// The stores, to read.
    pub fn read(&self) -> RwLockReadGuard<'_, TaskState> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The stores, to write their topics' records into.
    pub fn write(&self) -> RwLockWriteGuard<'_, TaskState> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The store behind a view. For a global store this holds no lock guard, because a view with a destructor
/// would borrow its context to the end of its scope.
pub(crate) enum Held<'a> {
    Own(&'a mut ByteStore),
    Global(&'a GlobalState, usize),
}

/// What store views need from their task, besides the task's own stores.
pub(crate) struct Tools {
    globals: GlobalState,
    /// Reusable buffers for encoding a key and a value.
    pub buffers: RefCell<[Vec<u8>; 2]>,
    /// An error of a store that must fail the task. It is kept here so that the task fails even if the
    /// processor swallows the error.
    pub fault: OnceCell<Error>,
    /// `Some` if the current record is in the sample whose keys are checked: see `placement`.
    pub sample: Option<Box<Sample>>,
    /// The times that the task's keys had reached before a rescale.
    pub floors: Floors,
    pub overdue_timers: OverdueTimers,
    pub max_record_bytes: usize,
}

impl Tools {
    pub fn new(globals: GlobalState, max_record_bytes: usize) -> Self {
        let (buffers, fault, sample, floors, overdue_timers) = Default::default();
        Self { globals, buffers, fault, sample, floors, overdue_timers, max_record_bytes }
    }
}

/// What a store view borrows from its task.
pub struct Access<'a> {
    pub(crate) held: Held<'a>,
    pub(crate) plan: &'a StorePlan,
    pub(crate) now: Now,
    pub(crate) stamp: &'a Stamp,
    pub(crate) tools: &'a Tools,
}

impl<'a> Access<'a> {
    #[inline]
    pub(crate) fn new(
        plan: &'a StorePlan,
        place: StorePlace,
        state: &'a mut TaskState,
        tools: &'a Tools,
        now: Now,
        stamp: &'a Stamp,
    ) -> Self {
        let held = match place {
            StorePlace::Own(index) => Held::Own(&mut state.stores[index]),
            StorePlace::Global(index) => Held::Global(&tools.globals, index),
        };
        Self { held, plan, now, stamp, tools }
    }

    #[inline]
    pub(crate) fn read<T>(&self, read: impl FnOnce(&ByteStore) -> Result<T, Error>) -> Result<T> {
        let outcome = match &self.held {
            Held::Own(store) => read(store),
            Held::Global(globals, index) => read(&globals.read().stores[*index]),
        };
        outcome.map_err(|error| self.fault(error))
    }

    /// Records an error that fails the task, whatever the processor does with the copy that this returns.
    #[cold]
    pub(crate) fn fault(&self, error: Error) -> anyhow::Error {
        self.tools.fault.get_or_init(|| error).clone().into()
    }

    /// The error for a stored row that does not decode. If its serde is only not ready yet, this also records
    /// a fault, which restarts the task.
    #[cold]
    pub(crate) fn undecodable(&self, cause: anyhow::Error) -> anyhow::Error {
        let name = &self.plan.name;
        if Pending::is_behind(&cause) {
            let message = format!("cannot decode what the store {name:?} holds yet");
            return self.fault(Error::new(ErrorKind::Unavailable, message).caused_by(cause));
        }
        UndecodableRow::mark(cause, name)
    }

    /// If the current record is sampled, checks that `key` is partitioned like the store's other keys.
    #[inline]
    pub(crate) fn check_key<K: Send + 'static>(
        &self,
        serde: &dyn Serde<Item = K>,
        key: &[u8],
        is_written: bool,
    ) -> Result<()> {
        let Some(sample) = &self.tools.sample else { return Ok(()) };
        sample.check(self.plan, serde, key, is_written).map_err(|error| self.fault(error))
    }

    pub(crate) fn codec(&self) -> &'a dyn Any {
        &*self.plan.codec
    }
}

/// The error for a handle that is used by a node which has not attached its store. This is a mistake in the
/// topology, so no error policy may skip a record for it.
#[derive(Debug)]
pub(crate) struct NotAttached;

impl std::fmt::Display for NotAttached {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the store is not attached here, or is of another topology")
    }
}

/// Marks the error of a stored row that does not decode. The input record that read the row is not at
/// fault, so no error policy may skip the record for it.
#[derive(Debug)]
pub(crate) struct UndecodableRow(Arc<str>);

impl UndecodableRow {
    pub const ADVICE: &str = "If its type has changed, give it a `serdes::Migrations` from the old one, or a \
                              default for each new field. Or rename the store to start it empty";

    /// Adds the mark to `cause`, unless the serde is only `Pending`, in which case the row may be sound.
    pub fn mark(cause: anyhow::Error, store: &Arc<str>) -> anyhow::Error {
        if Pending::is_behind(&cause) { cause } else { cause.context(Self(store.clone())) }
    }
}

impl std::fmt::Display for UndecodableRow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "what the store {:?} holds does not decode with its serdes", self.0)
    }
}
