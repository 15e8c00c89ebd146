//! Streams and tables. They make a logical graph, which is optimized and then lowered to a topology
//! of processors that a user could have written.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.

mod aggregate;
mod asynchronous;
mod builder;
mod data;
mod deduplicate;
mod graph;
mod join;
mod lowering;
mod materialized;
mod optimizer;
mod process;
mod step;
mod stream;
mod table;
mod wire;

pub use aggregate::{
    Cogrouped, FixedWindows, Grouped, SessionWindows, SlidingWindows, TimeWindows, WindowKind,
    WindowedCogrouped, WindowedStream,
};
pub use builder::StreamsBuilder;
pub use data::{Data, HasSerde, Known, Unknown};
pub use join::{GlobalTable, JoinWindows, Joined};
pub use materialized::Materialized;
pub use process::FixedKey;
pub use stream::{Split, Stream};
pub use table::{Buffer, GroupedTable, Table};
#[cfg(feature = "harness")]
pub use wire::fuzz::fuzz_formats;
pub use wire::{List, SessionWindowed, TimeWindowed};
