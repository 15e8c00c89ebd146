//! One layered byte store, over redb or memory.
//!
//! ```text
//! open epoch -> sealed (commit in flight) -> committed -> being checkpointed -> redb
//! ```
//!
//! A write enters on the left and a read looks from left to right, so only committed data reaches
//! the disk. The changelog is the write-ahead log: a checkpoint records how much of it a file holds.
//!
//! This crate is internal to Millbeck. Applications depend on `millbeck`.

mod base;
mod changes;
mod directory;
mod file;
mod layer;
mod scan;
mod state;
mod store;

pub use changes::{PendingChange, Stamp};
pub use directory::StateDirectory;
pub use file::{Checkpoint, Mark, Saved, TaskFile};
pub use layer::Blob;
pub use scan::{KeyRange, Scan};
pub use state::{Backlog, Load, TaskState};
pub use store::{ByteStore, StoreSpec, View};
