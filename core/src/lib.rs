//! Records, serdes, errors and partitioning: the vocabulary of Millbeck's other crates.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.

mod backoff;
mod batch;
mod debug;
mod drops;
mod error;
mod fetched;
mod headers;
mod key;
mod names;
mod optimization;
pub mod partitioner;
mod privacy;
mod record;
mod samples;
pub mod serdes;
mod time;
mod topic;
mod versioned;

pub use backoff::Backoff;
pub use batch::{Batch, RawRecord};
pub use drops::{DropReason, Drops};
pub use error::{Error, ErrorKind, StreamsError, catch_panic};
pub use fetched::{Fetched, LogPosition};
pub use headers::Headers;
pub use key::AsKey;
pub use names::{TaskId, TopicPartition, check_name};
pub use optimization::Optimization;
pub use privacy::{Causes, serde_message_without_data};
pub use record::{AnyRecord, Record};
pub use samples::push_sample;
pub use serdes::{Codec, Serde};
pub use time::{CLOCK_TOLERANCE, Timestamp};
pub use topic::Topic;
pub use versioned::{OtherFormat, read_versioned};
