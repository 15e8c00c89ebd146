//! Millbeck's own Kafka client for records. It reads and writes record batches whole, where librdkafka makes
//! a message of each record.
//!
//! It has three clients: a [`Fetcher`], a [`Producer`], and a [`Lookup`] for offsets. None of them joins a
//! group or administers topics. Each runs on a [`Host`], which gives it tasks and sockets, so that a
//! simulation can run the very same code.
//!
//! Applications depend on `millbeck`, which re-exports nothing of this crate. Each module imports only those
//! that this list has before it:
//!
//! | Module | Its job |
//! |---|---|
//! | `error` | What went wrong, and whether another try is safe |
//! | `settings` | The settings that all three clients have |
//! | `tls` | OpenSSL's settings and handshake |
//! | `host` | A client's thread and sockets |
//! | `records` | The format of record batches, and their compression |
//! | `connection` | Requests and responses on one socket: versions, login, quotas and timeouts |
//! | `cluster` | Which broker leads a partition or coordinates a group, and the connections to each |
//! | `lookup` | Where partitions begin and end, and what a group has committed |
//! | `fetch` | Reading partitions within a memory allowance |
//! | `produce` | Writing records once and in order, and committing them with offsets |
//! | `fuzz` | The fuzz targets |

mod cluster;
mod connection;
mod error;
mod fetch;
#[cfg(feature = "harness")]
pub mod fuzz;
mod host;
mod lookup;
mod produce;
pub mod records;
mod settings;
mod tls;

pub use error::{Error, ErrorKind, Result};
pub use fetch::{Feed, FetchSettings, Fetcher};
pub use host::{Host, Stream, Thread};
pub use lookup::{Committed, Lookup};
pub use produce::{GroupMember, ProduceSettings, Producer};
pub use settings::{Address, Isolation, Login, ScramHash, Settings, TokenSource};
pub use tls::Tls;

/// Locks a mutex whose data stays valid if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
