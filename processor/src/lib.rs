//! Processors, topologies, and the task that runs them. Nothing here knows Kafka, and only the timeouts of calls know tokio.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.

mod asynchronous;
mod context;
mod driver;
mod policy;
mod processor;
mod punctuation;
pub mod store;
pub mod task;
pub mod topology;

pub use asynchronous::{Async, AsyncContext, AsyncProcessor, Calls, Keyed};
pub use context::{Context, Origin};
pub use driver::{TestDriver, TestDriverBuilder};
pub use policy::{ErrorPolicy, Reaction};
pub use processor::Processor;
pub use punctuation::{Every, Punctuator};
pub use task::Memo;
