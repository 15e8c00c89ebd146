//! Millbeck's Processor API: processors, stores and topologies, the task that runs them, and the test
//! driver.
//!
//! Nothing in this crate talks to Kafka. The runtime hands each [`task::Task`] its records and the time,
//! and takes its output. Only async processors need tokio, for their timers.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.
//!
//! The modules are layers. Each imports only those that this list has before it, which `scripts/layers`
//! checks:
//!
//! | Module | Its job |
//! |---|---|
//! | `policy` | What to do about a record that fails |
//! | `punctuation` | When punctuators run |
//! | `origin` | Where a record was read |
//! | `wrapper` | The hook around every call of a processor |
//! | `memos` | Named numbers that a task commits with its offsets |
//! | `output` | What a task's sinks have written, until the runtime takes it |
//! | `database` | The trait for a system that takes committed results exactly once |
//! | `plan` | The fixed descriptions of a topology's stores, topics and async nodes |
//! | `floors` | The times that a task's keys had reached before a rescale |
//! | `placement` | Checking that equal keys reach the same task |
//! | `settings` | What a task is told of the configuration |
//! | `access` | How a node opens a store |
//! | `flow` | The compiled graph, and one record's way through it: forwarding, clocks, failure and undo |
//! | `processor` | The `Processor` trait and its `Context` |
//! | `store` | Declaring stores, and their typed views |
//! | `asynchronous` | Processors that can `.await` |
//! | `topology` | The builder, its sources and sinks, and compiling them into sub-topologies |
//! | `task` | One partition of a sub-topology: its inputs, its watermarks and its commits |
//! | `driver` | The test driver |

mod access;
mod asynchronous;
pub mod database;
mod driver;
mod floors;
mod flow;
mod memos;
mod origin;
mod output;
mod placement;
mod plan;
mod policy;
mod processor;
mod punctuation;
mod settings;
pub mod store;
pub mod task;
pub mod topology;
mod wrapper;

pub use asynchronous::{Async, AsyncContext, AsyncProcessor, Keyed};
pub use driver::{TestDriver, TestDriverBuilder};
pub use memos::Memo;
pub use origin::Origin;
pub use plan::Calls;
pub use policy::{ErrorPolicy, Reaction};
pub use processor::{Context, FnProcessor, Processor, Slice};
pub use punctuation::{Clock, Every, Punctuator};
pub use wrapper::{CallKind, CallOutcome, ProcessorCall, Wrapper};
