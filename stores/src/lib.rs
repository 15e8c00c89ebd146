//! Millbeck's state stores. Every kind is one store of bytes, which keeps its recent writes in *layers* in
//! memory, above a *base*: a redb file, a map in memory or a user's backend.
//!
//! ```text
//! open -> sealed (commit in flight) -> committed -> being checkpointed -> redb
//! ```
//!
//! A write enters the open layer, which is *sealed* when a commit begins. A read looks from left to right. A
//! *checkpoint* saves the committed layer to the base, so only committed data reaches the disk. The changelog
//! is the write-ahead log: a checkpoint records how much of it a file holds. Each kind of store is a
//! [`Layout`] of keys and values on that one mechanism.
//!
//! Each module imports only those above it in this table.
//!
//! | Module | Its job |
//! |---|---|
//! | `range` | Ranges of keys |
//! | `row` | Rows as a scan meets them |
//! | `layout` | How each kind of store arranges its keys and values |
//! | `selection` | Which keys and times a scan asks for |
//! | `layer` | Writes in memory: a hash map that can also be read in order |
//! | `changes` | The changes that a watching processor has yet to see: the record cache |
//! | `gaps` | Runs of deleted keys, which scans jump over |
//! | `backlog` | How much is not on disk yet |
//! | `mark` | Where saved data stands in its changelog |
//! | `checkpoint` | What a checkpoint writes |
//! | `backend` | The trait for a user's own storage |
//! | `spec` | How a store is to be kept |
//! | `snapshot` | Reading a store's tables in redb |
//! | `base` | What lies under the layers: redb, memory or a backend |
//! | `store` | The store itself: reads, writes, commits and its changelog's records |
//! | `state` | All the stores of one task |
//! | `private` | File permissions |
//! | `gate` | Faults for the simulation to inject into files |
//! | `directory` | The state directory and its lock |
//! | `merge` | Writing sorted rows into a redb table |
//! | `file` | A task's redb file |
//! | `storage` | A task's file and backends together |
//! | `inspect` | Reading a state directory for the command-line tool |
//!
//! This crate is internal to Millbeck. Applications depend on `millbeck`.

mod backend;
mod backlog;
mod base;
mod changes;
mod checkpoint;
mod directory;
mod file;
mod gaps;
mod gate;
pub mod inspect;
mod layer;
mod layout;
mod mark;
mod merge;
mod private;
mod range;
mod row;
mod selection;
mod snapshot;
mod spec;
mod state;
mod storage;
mod store;

pub use backend::{Backend, OpenBackend, StorePart, Update};
pub use backlog::{Backlog, Load};
pub use base::Saved;
pub use changes::{PendingChange, Released, Stamp};
pub use checkpoint::Checkpoint;
pub use directory::StateDirectory;
pub use file::FileOptions;
pub use gate::{Access, Gate};
pub use layer::WARM_RECORDS;
pub use layout::{Layout, Now, Shape, Slot, Ttl};
pub use mark::{Mark, Marks};
pub use range::{Blob, KeyRange};
pub use selection::Selection;
pub use spec::{Home, Log, StoreSpec};
pub use state::TaskState;
pub use storage::Storage;
pub use store::{ByteStore, Logged, Placement, RawVersion, Scan, TimeBounds, TrackedWrites, View};
