//! The fixed descriptions of a topology's stores, topics and async nodes, which all its tasks share.
//!
//! This is data that needs no running task. The compiled graph of nodes is in `flow::graph` instead,
//! because each node carries the code that creates its processor.

mod calls;
mod store;
mod timing;
mod topics;

use std::sync::atomic::{AtomicU64, Ordering};

pub use self::calls::Calls;
pub use self::store::{Backing, StorePlan, WindowGrid};
pub(crate) use self::store::{StorePlace, unhashed_tail, without_paths};
pub(crate) use self::timing::{Conduct, NodeTiming};
pub use self::timing::{TimedSink, Timing};
pub use self::topics::{
    Destination, OffsetReset, Subscription, changelog_topic, repartition_topic,
};

/// Identifies a node or a store. It is unique in the process, so a handle from another topology is
/// detected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u64);

impl Id {
    pub(crate) fn fresh() -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Ordering::Relaxed))
    }
}
