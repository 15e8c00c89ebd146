//! State stores: how they are declared, and their typed faces.

mod builder;
mod key_value;

use std::any::Any;
use std::cell::{OnceCell, RefCell};

use millbeck_core::Error;
use millbeck_stores::{ByteStore, Stamp};

pub use self::builder::{Store, StoreBuilder, StorePlan};
pub use self::key_value::{Change, Cursor, Entries, KeyValue, KeyValueStore};
use crate::task::flow::Env;
use crate::topology::Id;

pub(crate) const NOT_ATTACHED: &str =
    "the store is not attached to this processor: use the handle that its own `attach` returned";

/// A kind of store, and the handle by which a processor opens one. Only Millbeck implements this.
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

/// What a typed face borrows from its task.
pub struct Access<'a> {
    bytes: &'a mut ByteStore,
    codec: &'a (dyn Any + Send + Sync),
    stamp: &'a Stamp,
    buffers: &'a RefCell<[Vec<u8>; 2]>,
    storage_fault: &'a OnceCell<Error>,
    max_record_bytes: usize,
}

impl<'a> Access<'a> {
    #[inline]
    pub(crate) fn new(
        plan: &'a StorePlan,
        index: usize,
        env: &'a mut Env,
        stamp: &'a Stamp,
    ) -> Self {
        Self {
            bytes: &mut env.state.stores[index],
            codec: &*plan.codec,
            stamp,
            buffers: &env.buffers,
            storage_fault: &env.storage_fault,
            max_record_bytes: env.settings.max_record_bytes,
        }
    }

    /// Fails the task for good, whatever the processor does with the error.
    #[cold]
    fn fault(&self, error: Error) -> anyhow::Error {
        self.storage_fault.get_or_init(|| error).clone().into()
    }
}
