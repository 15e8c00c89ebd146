//! The parts of the runtime that Millbeck's deterministic simulation and its fuzz targets use.
//!
//! In a simulation the in-memory cluster (`World`) and each instance (`Process`) have a tokio runtime with
//! a paused clock, and one thread runs each of them for a [`TICK`] in turn. A process that gets no tick is
//! frozen, and one that is dropped has crashed. Every delay, every loss and tokio's own random choices come
//! from the seed.
//!
//! Records and offsets take the real batch path, to the simulated brokers in `broker`. The group and administration,
//! which are librdkafka's in a real instance, go through `client` and `member`.

mod broker;
mod client;
mod host;
mod member;
mod network;
mod process;
mod world;

pub use millbeck_core::TopicPartition;

pub use self::host::DiskFault;
pub use self::network::Weather;
pub use self::process::Process;
pub use self::world::{START, TICK, World};
pub use crate::clients::memory::losses::Loss;
pub use crate::cluster::offsets::fuzz_offset_metadata;
pub use crate::config::fuzz::fuzz_properties;
pub use crate::group::fuzz::fuzz_control_records;
pub use crate::query::fuzz::fuzz_query;
pub use crate::savepoint::fuzz::fuzz_savepoint;

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
